"""Says from a field's values how it can be read as a feature, or why it is none."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.tools.check import roles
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
_WEIGHTS = (
    "seems to weigh rows that were downsampled. Give `fit` a --weight "
    "of how many rows each stands for, or predictions will be too high"
)


class Reading(NamedTuple):
    """An entry of `features` for a field."""

    entry: FeatureSettings
    rival: FeatureSettings | None = None
    """Another entry that the values allow. It takes a trial to choose it."""
    doubt: str | None = None


def read(field: Field, fields: Fields) -> Reading | str:
    """Return how to read one of the fields, or else why it is no feature."""
    if Objects in field.types:
        return "is an array of objects. If they are the shown items, set impressions.each"
    members = (other for path, other in fields.items() if path.startswith(f"{field.path}."))
    if any(field.presence + member.presence <= 1 for member in members):
        return "is an object in other events"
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
    if ends_with(field.name, Word.ID) and mentions(field.name, Word.SESSION):
        return "holds ids that are gone before they can be learnt"
    if _is_weight(field, fields.labels):
        return _WEIGHTS
    rate = _rate_when_set(field, fields.labels)
    is_often = rate > (1 + fields.labels.mean()) / 2
    if rate > 0.99 or (is_often and ends_with(field.name, Word.OUTCOME)):
        return f"gives the label away: {rate:.0%} of the rows with some values of it are clicked"
    doubt = f"has values that are {rate:.0%} clicked. Delete it if it is known only after the click"
    reading = _text(field) if field.numbers is None else _numbers(field, field.numbers)
    return reading._replace(doubt=doubt if is_often and rate > 0.8 else None)


def _is_weight(field: Field, labels: Bools) -> bool:
    """Return whether a field is one positive number if clicked, and mostly another if not."""
    if field.numbers is None or field.numbers.min() <= 0 or labels.all() or not labels.any():
        return False
    clicked, *others = set(field.codes[labels].tolist())
    return not others and bool(np.mean(field.codes[~labels] != clicked) > 0.5)


def _rate_when_set(field: Field, labels: Bools) -> float:
    """Return the click rate of the values that only a click may have set, or 0 if it is chance.

    Such values stand beside a blank that nearly all unclicked rows have, or a few usual ones.
    """
    codes, counts = np.unique(field.codes[~labels], return_counts=True)
    if not (len(codes) and labels.any()) or (
        len(codes) > _FEW and counts.max() < 0.9 * counts.sum()
    ):
        return 0
    is_set = ~np.isin(field.codes, (0, *codes[counts > 0.02 * counts.sum()]))
    return float(labels[is_set].mean()) if labels.mean() ** is_set.sum() < 0.001 else 0


def _numbers(field: Field, numbers: NDArray[np.float64]) -> Reading:
    """Read fractions as numbers. Whole numbers and text may be codes, unless they have a tail."""
    # A sample underrates an id: few of its values have been learnt yet.
    is_id = ends_with(field.name, Word.ID, Word.VERSION) or means(
        field.name, Word.USER, *roles.ITEMS
    )
    if float in field.types or is_id or len(field.texts) <= _FEW:
        return Reading(_NUMBER if float in field.types else CATEGORY)
    ranks = np.unique(numbers, return_inverse=True)[1]
    is_amount = mentions(field.name, Word.AMOUNT)
    if np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] > 0.5 and not is_amount:
        return Reading(CATEGORY)  # as a number, a serial id would only tell the time
    least, median, high = np.quantile(numbers, (0, 0.5, 0.99))
    has_tail = high - median > 4 * (median - least)
    return Reading(_NUMBER, CATEGORY) if has_tail or is_amount else Reading(CATEGORY, _NUMBER)


def _text(field: Field) -> Reading:
    """Read text as a category, or as a list if a character joins its pieces."""
    for separator in _SEPARATORS + _RARER_SEPARATORS:
        if _is_list(field.texts, separator):
            entry = FeatureSettings(kind="list", separator=separator)
            is_likely = separator in _SEPARATORS or len(field.texts) > 0.8 * len(field.values)
            return Reading(entry, CATEGORY) if is_likely else Reading(CATEGORY, entry)
    return Reading(CATEGORY)


def _is_list(texts: list[str], separator: str) -> bool:
    """Return whether many texts have several pieces, which are short and recur in other company."""
    if sum(separator in text for text in texts) < len(texts) / 3:
        return False
    pieces = [piece.strip() for text in texts for piece in text.split(separator)]
    # Each text would have a piece of its own, if it were an id with a prefix.
    most = 0.6 * len(pieces) if separator in _SEPARATORS else 0.9 * len(texts)
    return len(set(pieces)) < most and max(map(len, pieces)) <= 40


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
