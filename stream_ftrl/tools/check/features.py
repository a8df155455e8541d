"""Which fields of the impressions make features, and of what kind.

Also which arrays of measurements are worth a dot product, and which feature names the shown item.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any

from stream_ftrl.config.events import (
    POSITION,
    WHOLE_EVENT,
    FeatureSettings,
    ImpressionSettings,
    prefix_of,
)
from stream_ftrl.events.parse_errors import MAX_NUMBER
from stream_ftrl.tools.check.fields import (
    RECORD,
    Flat,
    ObjectArray,
    Real,
    canonical_text,
    columns,
    holds_times,
    named,
    words,
)
from stream_ftrl.tools.check.linking import POSITION_WORDS
from stream_ftrl.tools.check.personal import is_keyed_by_person

_ID_WORDS = r"id|uid|uuid|guid|userid|sessionid|token"
_OWNERS = r"user\w*|anonymous|session\w*|visitor|cookie|message|event|request|trace|view(er)?"
_PREDICTION = (
    r"\b(p ?(ctr|click)|(pred|predicted|expected|estimated) (ctr|click\w*)|prediction"
    r"|(click|ctr) (pred|prob\w*)|model score)\b"
)
_AMOUNTS = (
    r"count|num|total|price|cost|amount|cents|micros|age|score|duration|seconds|ms|msec|days"
    r"|length|views|visits|clicks|likes|followers|quantity|revenue|distance|floor|bid"
)
_RANK_WORDS = rf"{POSITION_WORDS}|item|ad|list|feed|slate|result|display|shown|served|in|number"
_LABELS = (["click"], ["clicked"], ["is", "click"], ["is", "clicked"], ["was", "clicked"])
_FEW, _MOST = 12, 200

_VECTOR_WORDS = r"vec(tor)?s?|emb(ed(ding)?)?s?|factors|latent"
_CONTEXT_WORDS = r"user|visitor|viewer|member|customer|session|query|context|page"
_PLAIN = str.maketrans(".[=", "___", "]")
_SHORTEST, _SHORTEST_WHOLE, _MOST_PAIRS = 4, 8, 8

# An ad is never the context. A product may be, and content often is: the ad stands beside it.
_ADS = r"(ad|advert|advertisement|creative|banner)s?( id)?|(creative|banner|cr)id|bid adid"
_GOODS = r"(item|product|sku|listing|offer|promotion|promo)s?( ?id)?"
_CONTENT = r"(post|article|video|story|content|doc|document|track|job)s?( ?id)?"
_PEOPLE = r"users?|userid|uid|viewer|visitor|customer|member|profile|device"
_OTHERS = (
    rf"{_PEOPLE}|session|page|site|app|publisher|referr?er|query|seed|anchor|source|current"
    r"|context|last|prev\w*|recent\w*|history|cart|basket"
)
_PLACEMENTS = r"imp|impression|tag(id)?|slot|placement|zone|unit|pos|position|rank|index"
_LEAST_GROUPS = 20


def features_path(rows: list[Flat], events: ImpressionSettings) -> str:
    """The configured object if the events have it, and it leaves no slate's items outside."""
    inner = f"{events.features}."
    present = sum(any(path.startswith(inner) for path in row) for row in rows) > len(rows) / 2
    each = f"{events.each}."
    holds_items = not events.each or each.startswith(inner) or inner.startswith(each)
    return events.features if present and holds_items else WHOLE_EVENT


def logged_predictions(rows: list[Flat]) -> list[str]:
    """The fields that hold what the ad server's own model said."""
    return [
        path
        for path, values in columns(rows).items()
        if re.search(_PREDICTION, " ".join(words(path)))
        and all(type(value) in (int, Real) and 0 <= value <= 1 for value in values)
        and any(0 < value < 1 for value in values)
    ]


def choose_features(
    rows: list[Flat], events: ImpressionSettings, around: int, unfit: set[str]
) -> dict[str, FeatureSettings]:
    """`rows` are impressions, one for each item, from `around` that time."""
    inner = prefix_of(events.features)
    # Of an id with several parts, the later ones name the item, which is worth learning.
    own = {events.id_parts[0], events.time, events.request_id, *unfit}
    chosen = {}
    for path, values in columns(rows).items():
        if not path.startswith(inner) or path in own or holds_times(path, values, around):
            continue
        if not is_keyed_by_person(path) and (feature := _feature(path, values, rows)):
            is_placement = feature.kind == "category" and _is_placement(path, values)
            chosen[path] = feature.model_copy(update={"linear_only": is_placement})
            if is_placement and _is_position(path, values):
                chosen[path] = FeatureSettings(kind="position")
    counted = f"{events.each}.{POSITION}"
    if any(
        f.kind == "position" and p != counted and p.startswith(f"{events.each}.")
        for p, f in chosen.items()
    ):
        chosen.pop(counted, None)  # the items say it themselves
    return {path.removeprefix(inner): feature for path, feature in list(chosen.items())[:_MOST]}


def is_id(path: str) -> bool:
    return named(path, _ID_WORDS)


def is_amount(path: str) -> bool:
    return named(path, _AMOUNTS)


def _is_placement(path: str, values: list[Any]) -> bool:
    """An index that is no number is that of a search engine."""
    if named(path, "index|idx") and not any(canonical_text(value).isdecimal() for value in values):
        return False
    return named(path, POSITION_WORDS)


def _is_position(path: str, values: list[Any]) -> bool:
    """Not a sales rank or a slot's name, which the ad server knows before it ranks."""
    if named(path, r"pos|position"):
        return True
    ranks = set(map(canonical_text, values))
    from_the_top = all(map(str.isdecimal, ranks)) and not ranks.isdisjoint(("0", "1"))
    return from_the_top and all(re.fullmatch(_RANK_WORDS, word) for word in words(path))


def _feature(path: str, values: list[Any], rows: list[Flat]) -> FeatureSettings | None:
    if any(isinstance(value, ObjectArray) for value in values):
        return None
    if words(path) in _LABELS:
        return None
    if is_id(path) and named(path.replace(".", "_") if words(path) == ["id"] else path, _OWNERS):
        return None
    if any(isinstance(value, list) for value in values):
        items = [
            canonical_text(item) for v in values for item in (v if isinstance(v, list) else [v])
        ]
        return FeatureSettings(kind="list") if len(set(items)) <= 0.8 * len(items) else None
    distinct = set(map(canonical_text, values))
    if len(distinct) == 1 and len(values) > 0.98 * len(rows):
        return None
    if not is_id(path) and all(type(value) in (int, Real) for value in values):
        whole = all(isinstance(value, int) or value.is_integer() for value in values)
        if not whole or (is_amount(path) and len(distinct) > _FEW):
            return FeatureSettings(kind="number") if max(map(abs, values)) <= MAX_NUMBER else None
    if separator := _separator(values):
        return FeatureSettings(kind="list", separator=separator)
    # A slate repeats its context for each item, which must not pass for a value that recurs.
    uses = len({(row[RECORD], canonical_text(row[path])) for row in rows if path in row})
    return FeatureSettings() if len(distinct) <= (0.5 if is_id(path) else 0.8) * uses else None


def _separator(values: list[Any]) -> str | None:
    """That of a text whose pieces are short and recur in other company."""
    if not all(isinstance(value, str) for value in values):
        return None
    texts = set(values)
    for separator in ",|;":
        lists = [text.split(separator) for text in texts]
        pieces = {piece.strip() for each in lists for piece in each}
        several = sum(len(each) > 1 for each in lists) > len(lists) / 3
        if several and len(pieces) < len(texts) and all(len(piece) <= 40 for piece in pieces):
            return separator
    return None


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
    """Two of one length are a pair. Among more, those of the context go with those of the rest."""
    by_length = defaultdict(list)
    pairs: list[tuple[str, ...]] = []
    for name, length in sorted(lengths.items()):
        if length:
            by_length[length].append(name)
    for names in by_length.values():
        of_context = [name for name in names if named(name.replace(".", "_"), _CONTEXT_WORDS)]
        others = [name for name in names if name not in of_context]
        pairs += [(*of_context, *others)] if len(names) == 2 else list(product(of_context, others))
    return {
        "_dot_".join(pair).translate(_PLAIN): FeatureSettings(kind="dot", of=pair)
        for pair in pairs[:_MOST_PAIRS]
    }


def item_path(paths: Iterable[str], rows: list[Flat], events: ImpressionSettings) -> str | None:
    """Return the path that names the item that is shown, so that a draft can have it explored.

    It is one of the `paths`, which are categories of the impressions in `rows`. A wrong one would
    spend traffic on draws that teach nothing, so in doubt there is none.
    """
    each, request = events.each, RECORD if events.each else events.request_id
    values = {path: set(map(canonical_text, column)) for path, column in columns(rows).items()}
    people = [path for path in values if re.fullmatch(rf"({_PEOPLE})( id)?", _name(path))]
    varies = {
        path: _varies_within(request, path, rows)
        for path in paths
        if (not each or path == each or path.startswith(f"{each}."))
        and (path in events.id_parts or re.fullmatch(f"{_ADS}|{_GOODS}|{_CONTENT}", _name(path)))
        and not _mentions(path.removeprefix(each or ""), _OTHERS)
        and len(values[path]) > 2  # `ad: true` marks a kind of item
        # A phone's advertising id is often called an ad id.
        and all(_varies_within(person, path, rows) is not False for person in people)
    }
    own = [path for path in varies if varies[path] is not False]
    in_lists = [path for path in own if varies[path]]

    def called(pattern: str, among: list[str]) -> list[str]:
        return [path for path in among if re.fullmatch(pattern, _name(path))]

    # A click names its item by a part of the id, unless that part only numbers the slate's items.
    longest = max(Counter(row[RECORD] for row in rows).values(), default=0)
    clicked = [
        path
        for path in in_lists
        if each and path in events.id_parts and len(values[path]) > 2 * longest
        if not any(re.fullmatch(_PLACEMENTS, word) for word in _name(path).split())
    ]
    if len(clicked) == 1:
        return clicked[0]
    if found := called(_ADS, own) or called(f"{_GOODS}|{_CONTENT}", in_lists):
        return max(found, key=lambda path: len(values[path]))  # the finest is new most often
    goods = called(_GOODS, own)
    return goods[0] if len(goods) == 1 else None


def _name(path: str) -> str:
    """In words, with the object's name where the field's own says too little."""
    own = words(path)
    return " ".join(words(path.rpartition(".")[0]) + own if own in (["id"], ["adid"]) else own)


def _mentions(path: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for part in path.split(".") for word in words(part))


def _varies_within(group: str | None, path: str, rows: list[Flat]) -> bool | None:
    """Whether impressions that share `group` differ in `path`. None if too few share one."""
    groups = defaultdict(list)
    for row in rows:
        if group in row and path in row:
            groups[canonical_text(row[group])].append(canonical_text(row[path]))
    mixed = [len(set(values)) > 1 for values in groups.values() if len(values) > 1]
    return sum(mixed) > len(mixed) / 10 if len(mixed) >= _LEAST_GROUPS else None
