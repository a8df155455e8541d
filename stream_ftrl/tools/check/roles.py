"""Finds the fields of the impressions that hold the request, the position and the item."""

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.events import KEY, POSITION, WHOLE_EVENT, ImpressionSettings
from stream_ftrl.tools.check.fields import Field, Fields, groups_of
from stream_ftrl.tools.check.personal import is_user_id
from stream_ftrl.tools.check.times import holds_times
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, mentions, words

PREDICTION = "the prediction of the model that this one would replace"
ITEMS = Word.AD, Word.GOODS, Word.CONTENT
NOT_THE_ITEM = Word.USER, Word.SESSION, Word.PAGE, Word.CONTEXT, Word.PAST
_AT_ONCE = 2 * SECOND
_SCROLLED = 10 * MINUTE  # items may be logged as they come into view
_FEWEST_GROUPS = 10
_LARGEST_SLATE = 200
_JUDGED = 500  # groups
_NEARLY_ALL = 0.95


def features_path(fields: Fields, events: ImpressionSettings) -> str:
    """Return the configured object if the events have it, and it leaves no slate's items out."""
    inner = f"{events.features}."
    each = f"{events.each}."
    is_present = any(path.startswith(inner) and fields[path].presence > 0.5 for path in fields)
    holds_items = not events.each or each.startswith(inner) or inner.startswith(each)
    return events.features if is_present and holds_items else WHOLE_EVENT


def is_prediction(field: Field) -> bool:
    """Return whether a field holds what the ad server's own model said."""
    is_named = mentions(field.name, Word.PREDICTION) and float in field.types
    return (
        is_named
        and field.numbers is not None
        and 0 <= min(field.numbers) <= max(field.numbers) <= 1
    )


def find_prediction(fields: Fields) -> str | None:
    """Return the path of the logged prediction, if there is one."""
    return next(
        (path for path, field in fields.items() if is_prediction(field) and path[0] != "$"), None
    )


def find_request(fields: Fields, favourite: str) -> str | None:
    """Return the field whose values come in one burst, and never again."""
    users = list(filter(is_user_id, fields.values()))
    merits = {}
    for field in (*fields.values(), fields.key):
        is_named = mentions(field.name, Word.REQUEST)
        # In a short sample, the ids of sessions and users come only once too.
        if mentions(field.name, Word.SESSION, Word.USER) and not is_named:
            continue
        if not field.types <= {str, int} or len(field.texts) < fields.size / _LARGEST_SLATE:
            continue
        slates = groups_of(field.codes)
        if len(slates) < _FEWEST_GROUPS or sum(map(len, slates)) < fields.size / 10:
            continue
        slates = slates[:_JUDGED]
        # This goes by the order of the log, since rounded times make everything simultaneous.
        is_close = [slate[-1] - slate[0] <= max(fields.size / 10, len(slate)) for slate in slates]
        if np.mean(is_close) < _NEARLY_ALL or holds_times(field, fields.times[0]):
            continue
        if any(variation(user, slates) > 0.5 for user in users):  # a logger's batch is a burst too
            continue
        span = np.quantile([np.ptp(fields.times[slate]) for slate in slates], _NEARLY_ALL)
        may_scroll = is_named or any(numbers_slates(other, slates) for other in fields.values())
        if span <= (_SCROLLED if may_scroll else _AT_ONCE):
            is_favourite = field.path == favourite and span <= _AT_ONCE
            merits[field.path] = is_favourite, is_named, len(field.texts), field.path != KEY
    return max(merits, key=merits.__getitem__, default=None)


def slates_of(fields: Fields, events: ImpressionSettings) -> list[Ints]:
    """Return the rows of each of the first slates, which share a record or a request."""
    request = fields.get(events.request_id or "", fields.request)
    return groups_of(fields.records + 1 if events.each else request.codes)[:_JUDGED]


def variation(field: Field, groups: list[Ints]) -> float:
    """Return the share of the groups in which a field varies, or NaN if they are too few."""
    varies = [np.ptp(field.codes[group]) != 0 for group in groups[:_JUDGED]]
    return float(np.mean(varies)) if len(varies) >= _FEWEST_GROUPS else np.nan


def numbers_slates(field: Field, slates: list[Ints]) -> bool:
    """Return whether a field counts the items of each slate, from 0 or 1."""
    if len(slates) < _FEWEST_GROUPS or len(field.texts) > _LARGEST_SLATE or not field.is_scalar:
        return False
    if not all(map(str.isdecimal, field.texts)) or (top := min(field.texts, key=int)) > "1":
        return False
    places = [[str(field.cells[row]) for row in slate] for slate in slates[:_JUDGED]]
    differ = np.mean([len(set(each)) == len(each) for each in places]) > _NEARLY_ALL
    return bool(differ and np.mean([top in each for each in places]) > 0.7)


def is_position(field: Field, slates: list[Ints]) -> bool:
    """Return whether a field holds where an item was shown, by the slates or by its name."""
    if field.path.endswith(POSITION) or numbers_slates(field, slates):
        return not ends_with(field.name, Word.ID)
    is_named = ends_with(field.name, Word.POSITION) and all(map(str.isdecimal, field.texts))
    # Scorers fill a position in, which would be wrong for a field that many events lack.
    is_possible = field.presence > _NEARLY_ALL and not variation(field, slates) < 0.1
    return is_possible and (is_named or means(field.name, Word.POSITION))


def find_item(
    categories: list[Field], fields: Fields, events: ImpressionSettings
) -> tuple[Field | None, bool]:
    """Return the category that names the shown item, and whether that is beyond doubt."""
    slates = slates_of(fields, events)
    users = [groups_of(field.codes) for field in fields.values() if is_user_id(field)]
    each = f"{events.each}." if events.each else ""
    own = [
        field
        for field in categories
        if f"{field.path}.".startswith(each)
        and len(field.texts) > 2  # `ad: true` marks a kind of item
        and not mentions(words(field.path.removeprefix(each)), *NOT_THE_ITEM)
        # A phone's advertising id is often called an ad id, but it stays with its user.
        and not any(variation(field, groups) < 0.1 for groups in (slates, *users))
    ]
    own.sort(key=lambda field: len(field.texts), reverse=True)  # the finest is new most often
    clicked = [
        f for f in own if each and f.path in events.id_parts and not mentions(f.name, Word.RANK)
    ]
    longest = max(map(len, slates), default=0)
    sure = [field for field in clicked if len(field.texts) > 2 * longest]
    sure += [field for field in own if means(field.name, Word.AD)]
    # An ad is never the context. A product may be, and content often is: the ad stands beside it.
    items = [field for field in own if means(field.name, Word.GOODS, Word.CONTENT)]
    goods = [field for field in items if means(field.name, Word.GOODS)]
    if len(slates) >= _FEWEST_GROUPS:
        sure += items
    elif len(goods) == 1:
        sure += goods
    return next(iter(sure or items), None), bool(sure)
