"""Which fields of the impressions make features, and of what kind."""

import re
from typing import Any

from stream_ftrl.check.fields import RECORD, Flat, ObjectArray, Real, columns, named, spell, words
from stream_ftrl.check.linking import POSITION_WORDS
from stream_ftrl.check.personal import is_keyed_by_person
from stream_ftrl.check.timing import holds_times
from stream_ftrl.config.events import (
    POSITION,
    WHOLE_EVENT,
    FeatureSettings,
    ImpressionSettings,
    prefix_of,
)
from stream_ftrl.events.faults import MAX_NUMBER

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
_PLACE_WORDS = rf"{POSITION_WORDS}|item|ad|list|feed|slate|result|display|shown|served|in|number"
_LABELS = (["click"], ["clicked"], ["is", "click"], ["is", "clicked"], ["was", "clicked"])
_FEW, _MOST = 12, 200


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
            is_place = feature.kind == "category" and _is_place(path, values)
            chosen[path] = feature.model_copy(update={"linear_only": is_place})
            if is_place and _is_position(path, values):
                chosen[path] = FeatureSettings(kind="position")
    place = f"{events.each}.{POSITION}"
    if any(
        f.kind == "position" and p != place and p.startswith(f"{events.each}.")
        for p, f in chosen.items()
    ):
        chosen.pop(place, None)  # the items say it themselves
    return {path.removeprefix(inner): feature for path, feature in list(chosen.items())[:_MOST]}


def is_id(path: str) -> bool:
    return named(path, _ID_WORDS)


def is_amount(path: str) -> bool:
    return named(path, _AMOUNTS)


def _is_place(path: str, values: list[Any]) -> bool:
    """An index that is no number is that of a search engine."""
    if named(path, "index|idx") and not any(spell(value).isdecimal() for value in values):
        return False
    return named(path, POSITION_WORDS)


def _is_position(path: str, values: list[Any]) -> bool:
    """Not a sales rank or a slot's name, which the ad server knows before it ranks."""
    if named(path, r"pos|position"):
        return True
    places = set(map(spell, values))
    from_the_top = all(map(str.isdecimal, places)) and not places.isdisjoint(("0", "1"))
    return from_the_top and all(re.fullmatch(_PLACE_WORDS, word) for word in words(path))


def _feature(path: str, values: list[Any], rows: list[Flat]) -> FeatureSettings | None:
    if any(isinstance(value, ObjectArray) for value in values):
        return None
    if words(path) in _LABELS:
        return None
    if is_id(path) and named(path.replace(".", "_") if words(path) == ["id"] else path, _OWNERS):
        return None
    if any(isinstance(value, list) for value in values):
        items = [spell(item) for v in values for item in (v if isinstance(v, list) else [v])]
        return FeatureSettings(kind="list") if len(set(items)) <= 0.8 * len(items) else None
    distinct = set(map(spell, values))
    if len(distinct) == 1 and len(values) > 0.98 * len(rows):
        return None
    if not is_id(path) and all(type(value) in (int, Real) for value in values):
        whole = all(isinstance(value, int) or value.is_integer() for value in values)
        if not whole or (is_amount(path) and len(distinct) > _FEW):
            return FeatureSettings(kind="number") if max(map(abs, values)) <= MAX_NUMBER else None
    if separator := _separator(values):
        return FeatureSettings(kind="list", separator=separator)
    # A slate repeats its context for each item, which must not pass for a value that recurs.
    uses = len({(row[RECORD], spell(row[path])) for row in rows if path in row})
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
