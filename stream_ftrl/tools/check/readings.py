"""Says from a field's values how it can be read as a feature, or why it is none."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.parse_errors import MAX_NUMBER
from stream_ftrl.tools.check import roles
from stream_ftrl.tools.check.fields import Field, Fields, Objects
from stream_ftrl.tools.check.personal import is_user_id
from stream_ftrl.tools.check.times import holds_times
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, mentions, words

CATEGORY = FeatureSettings()
_NUMBER = FeatureSettings(kind="number")
_FEW = 12  # whole numbers that are learnt as well one by one
_SEPARATORS = ",|;^"
_RARER_SEPARATORS = " #~+&"  # text has these for other reasons too
_SHORTEST_VECTOR = 4
_MOST_DOTS = 8
_WEIGHTS = (
    "seems to weigh rows that were downsampled. "
    "Give it to `fit` as --weight, or predictions will be too high"
)


class Reading(NamedTuple):
    entry: FeatureSettings
    rival: FeatureSettings | None = None
    """Another entry that the values allow. It takes a trial to choose it."""


def read(field: Field, fields: Fields) -> Reading | str:
    """Return how to read one of the fields, or else why it is no feature."""
    if Objects in field.types:
        return "is an array of objects. If they are the shown items, set impressions.each"
    if _vector_length(field) is not None:
        return "holds arrays of numbers with no clear partner"
    if field.packed:
        return "holds JSON as text. Have its producer write it as an object"
    if holds_times(field, fields.times[0]):
        return "holds times"
    if roles.is_prediction(field):
        return f"holds {roles.PREDICTION}"
    if means(field.name, Word.PROPENSITY):
        return "holds the chance of being shown, which is known only after scoring"
    if not field.is_scalar:
        return Reading(FeatureSettings(kind="list"))
    if len(field.texts) < 2 and field.presence > 0.98:
        return "has only one value"
    if why := _follows_label(field, fields):
        return why
    if field.is_numeric:
        return _numbers(field)
    for separator in _SEPARATORS + _RARER_SEPARATORS * (not _recurs(field, fields)):
        if _is_list(field.texts, separator):
            return Reading(FeatureSettings(kind="list", separator=separator), CATEGORY)
    return Reading(CATEGORY)


def why_never_seen_again(field: Field, entry: FeatureSettings, fields: Fields) -> str | None:
    """Return why a field's weights would be of no use, if its values do not come back."""
    if entry.kind == "number" or entry.separator or is_user_id(field):
        return None  # a sample may be too short for a user to come back
    if ends_with(field.name, Word.ID) and mentions(field.name, Word.SESSION):
        return "holds ids that are gone before they can be learnt"
    return None if _recurs(field, fields) else "has values that do not recur"


def _recurs(field: Field, fields: Fields) -> bool:
    """Return whether values come again. A slate's repeats of its context do not count."""
    uses = np.unique((field.codes + fields.records)[field.codes != 0])
    return len(field.texts) < 0.95 * (len(uses) if field.is_scalar else len(field.elements))


def _follows_label(field: Field, fields: Fields) -> str | None:
    """Return what a field is, if the label decides its values: weights, or another outcome."""
    labels = fields.labels
    if labels.all() or not labels.any():
        return None
    if field.is_numeric and field.presence == 1 and len(field.texts) <= _FEW:
        values = np.array(field.values, float)
        weight, *others = set(values[labels])
        if not others and values.min() == weight > 0 and np.mean(values[~labels] > weight) > 0.5:
            return _WEIGHTS
    codes, counts = np.unique(field.codes[~labels], return_counts=True)
    is_set = ~np.isin(field.codes, (0, codes[counts.argmax()]))  # not blank, as 0 or absent is
    if counts.max() < 0.9 * counts.sum() or labels.mean() ** is_set.sum() > 0.001:
        return None
    rate = labels[is_set].mean()
    if rate > 0.99 or (ends_with(field.name, Word.OUTCOME) and rate > (1 + labels.mean()) / 2):
        return f"gives the label away: {rate:.0%} of the rows that have it set are clicked"
    return None


def _numbers(field: Field) -> Reading:
    """Read fractions as numbers. Whole numbers may be codes, unless they have a long tail."""
    # A sample underrates an id: few of its values have been learnt yet.
    is_id = ends_with(field.name, Word.ID) or means(field.name, Word.USER, *roles.ITEMS)
    if max(map(abs, field.values)) > MAX_NUMBER:
        return Reading(CATEGORY)
    if float in field.types or is_id or len(field.texts) <= _FEW:
        return Reading(_NUMBER if float in field.types else CATEGORY)
    values = np.array(field.values, float)
    ranks = np.unique(values, return_inverse=True)[1]
    is_amount = mentions(field.name, Word.AMOUNT)
    if np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] > 0.5 and not is_amount:
        return Reading(CATEGORY)  # as a number, a serial id would only tell the time
    least, median, high = np.quantile(values, (0, 0.5, 0.99))
    has_tail = high - median > 4 * (median - least)
    return Reading(_NUMBER, CATEGORY) if has_tail or is_amount else Reading(CATEGORY, _NUMBER)


def _is_list(texts: list[str], separator: str) -> bool:
    """Return whether many texts have several pieces, which are short and recur in other company."""
    if sum(separator in text for text in texts) < len(texts) / 3:
        return False
    pieces = [piece.strip() for text in texts for piece in text.split(separator)]
    return len(set(pieces)) < 0.6 * len(pieces) and max(map(len, pieces)) <= 40


def _vector_length(field: Field) -> int | None:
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


def dots(fields: dict[str, Field]) -> dict[str, FeatureSettings]:
    """Pair two embeddings of one length. Among more, pair the context's with the rest."""
    lengths = {name: _vector_length(field) or 0 for name, field in sorted(fields.items())}
    pairs: list[tuple[str, ...]] = []
    for length in sorted(set(lengths.values()) - {0}):
        names = [name for name in lengths if lengths[name] == length]
        of_context = [name for name in names if mentions(words(name), *roles.NOT_THE_ITEM)]
        others = [name for name in names if name not in of_context]
        pairs += [(*of_context, *others)] if len(names) == 2 else list(product(of_context, others))
    named = {re.sub(r"[.[=]", "_", "_dot_".join(of)).replace("]", ""): of for of in pairs}
    return {name: FeatureSettings(kind="dot", of=named[name]) for name in list(named)[:_MOST_DOTS]}
