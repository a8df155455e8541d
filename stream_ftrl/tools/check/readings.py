"""Says from one field's values how it can be read as a feature, or why it is none."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.parse_errors import MAX_NUMBER
from stream_ftrl.tools.check.fields import Field, Fields, Objects
from stream_ftrl.tools.check.times import holds_times
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, mentions, words

CATEGORY = FeatureSettings()
_NUMBER = FeatureSettings(kind="number")
_FEW = 12  # whole numbers that are learnt as well one by one
_SEPARATORS = ",|;^"
_RARER_SEPARATORS = " #~+&"  # text has these for other reasons too
_SHORTEST_VECTOR = 4
_MOST_DOTS = 8


class Reading(NamedTuple):
    entry: FeatureSettings
    rival: FeatureSettings | None = None
    """Another entry that the values allow. It takes a trial to choose it."""


def read(field: Field, fields: Fields, labels: Bools) -> Reading | str:
    """Return how to read a field, or what it holds that makes it no feature."""
    if Objects in field.types:
        return "is an array of objects. If they are the shown items, set impressions.each"
    if field.packed:
        return "holds JSON as text. Have its producer write it as an object"
    if holds_times(field, fields.times[0]):
        return "holds times"
    if len(field.texts) < 2 and field.presence > 0.98 and field.is_scalar:
        return "has only one value"
    if means(field.name, Word.PROPENSITY):
        return "holds the chance of being shown, which is known only after scoring"
    if not field.is_scalar:
        return Reading(FeatureSettings(kind="list"))
    if cause := _follows_label(field, labels):
        return cause
    if field.is_numeric and not ends_with(field.name, Word.ID):
        return _numbers(field)
    separators = _SEPARATORS + _RARER_SEPARATORS * (not recurs(field, fields))
    for separator in separators if str in field.types else "":
        if _is_list(field.texts, separator):
            return Reading(FeatureSettings(kind="list", separator=separator), CATEGORY)
    return Reading(CATEGORY)


def recurs(field: Field, fields: Fields) -> bool:
    """Return whether values come again. A slate's repeats of its context do not count."""
    if not field.is_scalar:
        return len(field.texts) < 0.95 * len(field.elements)
    uses = np.unique((field.codes + fields.records)[field.codes != 0])
    return len(field.distinct) < 0.95 * len(uses)


def _follows_label(field: Field, labels: Bools) -> str | None:
    """Return what a field holds, if the label decides its values."""
    if labels.all() or not labels.any():
        return None
    if field.is_numeric and field.presence == 1 and min(field.values) > 0:
        values = np.array(field.values, float)
        if (
            not np.ptp(values[labels])
            and np.mean(values[~labels] > values[labels][0]) > 0.5
            and len(field.texts) <= _FEW
        ):
            return (
                "holds the weights of rows that were downsampled, it seems. Give it to `fit` as "
                "--weight, or predictions will be too high"
            )
    codes, counts = np.unique(field.codes[~labels], return_counts=True)
    is_set = ~np.isin(field.codes, (0, codes[counts.argmax()]))  # not blank, as 0 or absent is
    rate = labels[is_set].mean() if is_set.any() else 0
    if is_set.sum() * np.log(labels.mean()) > np.log(0.001) or counts.max() < 0.9 * counts.sum():
        return None
    is_named = ends_with(field.name, Word.OUTCOME) and rate > (1 + labels.mean()) / 2
    if rate > 0.99 or is_named:
        return f"gives the label away, as another outcome does: {rate:.0%} of the rows that have it set are clicked"
    return None


def _numbers(field: Field) -> Reading | str:
    """Read fractions as numbers. Whole numbers may be codes, unless they have a long tail."""
    if max(map(abs, field.values)) > MAX_NUMBER:
        return Reading(CATEGORY)
    if float in field.types:
        return Reading(_NUMBER)
    if len(field.texts) <= _FEW:
        return Reading(CATEGORY)
    values = np.array(field.values, float)
    if np.corrcoef(np.argsort(np.argsort(values)), np.arange(len(values)))[0, 1] > 0.99:
        return Reading(CATEGORY)  # it counts the rows, and as a number would only tell the time
    least, median, high = np.quantile(values, (0, 0.5, 0.99))
    if high - median > 4 * (median - least) or mentions(field.name, Word.AMOUNT):
        return Reading(_NUMBER, CATEGORY)
    return Reading(CATEGORY, _NUMBER)


def _is_list(texts: list[str], separator: str) -> bool:
    """Return whether many texts have several pieces, which are short and recur in other company."""
    if sum(separator in text for text in texts) < len(texts) / 3:
        return False
    pieces = [piece.strip() for text in texts for piece in text.split(separator)]
    return len(set(pieces)) < 0.6 * len(pieces) and max(map(len, pieces)) <= 40


def vector_length(field: Field) -> int | None:
    """Return an embedding's length, 0 for another array of measurements, or else None."""
    items = [] if field.is_scalar else field.elements
    if not items or not all(type(item) in (int, float) for item in items):
        return None
    lengths = {len(value) if isinstance(value, list) else 0 for value in field.values}
    length = lengths.pop() if len(lengths) == 1 else 0
    is_named = mentions(field.name, Word.VECTOR)
    # Ids are not negative, but for a -1 that pads a list.
    is_quantised = length >= 2 * _SHORTEST_VECTOR and -128 <= min(items) < -1 and max(items) < 128
    if float in map(type, items) or (is_named and length) or is_quantised:
        return length if is_named or length >= _SHORTEST_VECTOR else 0
    return None


def dots(lengths: dict[str, int]) -> dict[str, FeatureSettings]:
    """Pair two embeddings of one length. Among more, pair the context's with the rest."""
    pairs: list[tuple[str, ...]] = []
    for length in sorted(set(lengths.values()) - {0}):
        names = sorted(name for name in lengths if lengths[name] == length)
        owners = Word.USER, Word.SESSION, Word.PAGE, Word.CONTEXT
        of_context = [name for name in names if mentions(words(name), *owners)]
        others = [name for name in names if name not in of_context]
        pairs += [(*of_context, *others)] if len(names) == 2 else list(product(of_context, others))
    return {
        re.sub(r"[.[=]", "_", "_dot_".join(pair)).replace("]", ""): FeatureSettings(
            kind="dot", of=pair
        )
        for pair in pairs[:_MOST_DOTS]
    }
