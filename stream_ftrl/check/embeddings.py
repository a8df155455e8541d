"""Which fields hold arrays of measurements, and which of those are worth a dot product."""

from collections import defaultdict
from itertools import product
from typing import Any

from stream_ftrl.check.fields import Flat, Real, columns, named
from stream_ftrl.config.events import FeatureSettings

_VECTOR_WORDS = r"vec(tor)?s?|emb(ed(ding)?)?s?|factors|latent"
_ASKERS = r"user|visitor|viewer|member|customer|session|query|context|page"
_PLAIN = str.maketrans(".[=", "___", "]")
_SHORTEST, _SHORTEST_WHOLE, _MOST_PAIRS = 4, 8, 8


def number_arrays(rows: list[Flat]) -> dict[str, int]:
    """By path: an embedding's length, or 0 for other arrays whose numbers are no categories."""
    found = {}
    for path, values in columns(rows).items():
        arrays = [value for value in values if isinstance(value, list)]
        items = [item for array in arrays for item in array if item not in (None, "NaN")]
        if not items or not all(type(item) in (int, Real) for item in items):
            continue
        lengths, says_so = set(map(len, arrays)), named(path, _VECTOR_WORDS)
        length = lengths.pop() if len(lengths) == 1 and len(arrays) == len(values) else 0
        if _has_fractions(items) or (says_so and length) or _is_quantised(items, length):
            found[path] = length if says_so or length >= _SHORTEST else 0
    return found


def _has_fractions(items: list[Any]) -> bool:
    return any(isinstance(item, Real) and not item.is_integer() for item in items)


def _is_quantised(items: list[Any], length: int) -> bool:
    """Ids are not negative, but for a -1 that pads a list."""
    return length >= _SHORTEST_WHOLE and -128 <= min(items) < -1 and max(items) < 128


def dots(lengths: dict[str, int]) -> dict[str, FeatureSettings]:
    """Two of one length are a pair. Among more, those of who asks go with those of the rest."""
    alike = defaultdict(list)
    pairs: list[tuple[str, ...]] = []
    for name, length in sorted(lengths.items()):
        if length:
            alike[length].append(name)
    for names in alike.values():
        askers = [name for name in names if named(name.replace(".", "_"), _ASKERS)]
        others = [name for name in names if name not in askers]
        pairs += [(*askers, *others)] if len(names) == 2 else list(product(askers, others))
    return {
        "_dot_".join(pair).translate(_PLAIN): FeatureSettings(kind="dot", of=pair)
        for pair in pairs[:_MOST_PAIRS]
    }
