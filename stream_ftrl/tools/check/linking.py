"""Finds the id by which clicks name their impressions, its array of items, and the request's id.

An id is one or more pairs of fields, one of each side. It must tell impressions apart, and the
clicks must follow the impressions that they match. Names only settle ties.

A request's id is found from the impressions alone. It comes in one burst and never again. That of a
session or a user comes back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP
from stream_ftrl.join.zones import ZONE_STEP, zone_offset
from stream_ftrl.tools.check.fields import (
    Flat,
    TimeField,
    columns,
    columns_with_key,
    holds_times,
    id_text,
    item_rows,
    named,
    slate_paths,
    times_of,
    with_sole_elements,
    words,
)
from stream_ftrl.tools.check.personal import personal_fields

FieldPair: TypeAlias = tuple[str, str]
POSITION_WORDS = r"pos|position|rank|index|idx|slot"
REQUEST_WORDS = r"req|request\w*|auction\w*"
_ANCHORS, _PARTNERS, _MOST_PARTS, _MOST_CLICKS = 5, 30, 3, 1000
_ENOUGH_CLICKS = 30
_SKEW = 5 * SECOND  # by which a click may seem to come before its impression

_SLATE_WORDS = rf"{REQUEST_WORDS}|page(view|load)?|pv|slate|list|feed|search|response"
_LASTING_WORDS = r"user\w*|uid|anonymous|session\w*|sess|sid|visit(or)?|cookie|device|member"
_AT_ONCE, _SCROLLED = 2 * SECOND, 10 * MINUTE
_FEWEST_SLATES, _LARGEST, _NEARLY_ALL = 10, 200, 0.95


class Link(NamedTuple):
    each: str | None
    parts: tuple[FieldPair, ...]
    request: FieldPair | None
    matched: int
    promptness: float
    """The matched clicks, of which those that come late or too early count for less."""
    uniqueness: float


def timed(rows: list[Flat], field: TimeField) -> list[Flat]:
    """The rows that have a time, with it in the place of the record's timestamp."""
    times = times_of(rows, field).tolist()
    return [row | {TIMESTAMP: time} for row, time in zip(rows, times, strict=True) if time >= 0]


def unwrapped(rows: list[Flat]) -> list[Flat]:
    """A list that nearly always has one value, such as the clicked item, gives it at `[0]`."""
    rows = with_sole_elements(rows)
    sole = [
        path
        for path, values in columns(rows).items()
        if sum(type(value) is list and len(value) == 1 for value in values) > 0.95 * len(values)
    ]
    if not sole:
        return rows
    return [row | {f"{p}[0]": row[p][0] for p in sole if type(row.get(p)) is list} for row in rows]


def find_link(shown: list[Flat], clicked: list[Flat], given: set[str]) -> Link | None:
    """The rows are `timed`. Fields that the user has `given` as the id win a tie."""
    if not (shown and clicked):
        return None
    # Later clicks are of impressions beyond the sample, so only a wrong id could match them.
    end = max(row[TIMESTAMP] for row in shown)
    within = [row for row in clicked if row[TIMESTAMP] <= end]
    clicked = unwrapped(within if len(within) >= _ENOUGH_CLICKS else clicked)
    theirs = _id_values(clicked)
    links = [
        link
        for each in (None, *slate_paths(shown))
        for link in _links(unwrapped(item_rows(shown, each)), clicked, theirs, each)
    ]
    best = max((link.promptness for link in links), default=0)

    def merit(link: Link) -> tuple[float, ...]:
        return (
            link.each is not None,
            round(link.uniqueness * 20),
            -len(link.parts),
            sum(path in given for pair in link.parts for path in pair),
            sum(map(_likeness, link.parts)),
            link.promptness,
        )

    return max((link for link in links if link.promptness > 0.9 * best), key=merit, default=None)


def _id_values(rows: list[Flat]) -> dict[str, set[str]]:
    """The values of each field that could be part of an id."""
    fields = columns_with_key(rows)
    return {
        path: set(map(id_text, values))
        for path, values in fields.items()
        if len(values) > len(rows) / 2
        and type(values[0]) in (str, int)
        and (named(path, r"\w*id") or not holds_times(path, values, rows[0][TIMESTAMP]))
    }


def _links(
    shown: list[Flat], clicked: list[Flat], theirs: dict[str, set[str]], each: str | None
) -> Iterator[Link]:
    ours = _id_values(shown) if shown else {}
    common = {(a, b): len(ours[a] & theirs[b]) for a in ours for b in theirs}
    pairs = [pair for pair in common if common[pair] and _may_pair(pair, theirs[pair[1]])]
    pairs.sort(key=lambda pair: (common[pair], _likeness(pair)), reverse=True)
    partners = [pair for pair in pairs if common[pair] > 1]
    partners.sort(
        key=lambda pair: (_is_of(each, pair[0]), common[pair] / len(theirs[pair[1]])), reverse=True
    )
    for anchor in [pair for pair in pairs if len(ours[pair[0]]) > len(shown) / 1000][:_ANCHORS]:
        hits = [row for row in clicked if id_text(row.get(anchor[1])) in ours[anchor[0]]]
        wanted = {id_text(row[anchor[1]]) for row in hits[:_MOST_CLICKS] if anchor[1] in row}
        near = [row for row in shown if id_text(row.get(anchor[0])) in wanted]
        link = _completed(near, hits[:_MOST_CLICKS], anchor, partners[:_PARTNERS], each)
        scale = max(len(hits) / _MOST_CLICKS, 1)
        needs_items = not each or any(_is_of(each, path) for path, _ in link.parts)
        if needs_items and link.uniqueness > 0.9 and link.promptness * scale > len(clicked) / 50:
            request = anchor if link.parts[1:] else _request(near, hits, anchor, pairs)
            matched, promptness = round(link.matched * scale), link.promptness * scale
            yield link._replace(request=request, matched=matched, promptness=promptness)


def _completed(
    shown: list[Flat],
    clicked: list[Flat],
    anchor: FieldPair,
    partners: list[FieldPair],
    each: str | None,
) -> Link:
    """Adds parts while they tell more impressions apart and lose hardly any click."""
    link = _measure(shown, clicked, (anchor,), each)
    while link.uniqueness < 0.98 and len(link.parts) < _MOST_PARTS:
        used = [{pair[side] for pair in link.parts} for side in (0, 1)]
        longer = [
            _measure(shown, clicked, (*link.parts, pair), each)
            for pair in partners
            if pair[0] not in used[0] and pair[1] not in used[1]
        ]
        better = [
            other
            for other in longer
            if other.matched > 0.9 * link.matched and other.uniqueness > link.uniqueness + 0.02
        ]
        if not better:
            break
        link = max(
            better, key=lambda o: (round(o.uniqueness * 20), o.matched, _likeness(o.parts[-1]))
        )
    return link


def _measure(
    shown: list[Flat], clicked: list[Flat], parts: tuple[FieldPair, ...], each: str | None
) -> Link:
    def id_of(row: Flat, side: int) -> tuple[str, ...]:
        return tuple(id_text(row.get(pair[side], f"absent from {side}")) for pair in parts)

    times = {id_of(row, 0): row[TIMESTAMP] for row in reversed(shown)}
    hits = [(id_, row[TIMESTAMP]) for row in clicked if (id_ := id_of(row, 1)) in times]
    delays = [time - times[id_] for id_, time in hits]
    if zone_offset(np.array(delays, np.int64)):  # the id is right, and `check` blames the times
        delays = [(delay + _SKEW) % ZONE_STEP - _SKEW for delay in delays]
    worth = sum(
        0 if delay < -_SKEW else 1 / (1 + math.log10(1 + abs(delay) / SECOND) / 5)
        for delay in delays
    )
    # A code that all clicks repeat may equal some serial id by chance.
    varied = len({id_ for id_, _ in hits}) > len(hits) / 4
    return Link(each, parts, None, len(hits), worth * varied, len(times) / max(len(shown), 1))


def _request(
    shown: list[Flat], clicked: list[Flat], id_: FieldPair, pairs: list[FieldPair]
) -> FieldPair | None:
    """A pair that is named as a request is, and agrees wherever the id does."""
    rows = {id_text(row.get(id_[0])): row for row in shown}
    joined = [(rows[key], row) for row in clicked if (key := id_text(row.get(id_[1]))) in rows]
    for a, b in pairs:
        if (a, b) != id_ and named(a, REQUEST_WORDS) and named(a, r"\w*id"):
            agree = [id_text(first.get(a)) == id_text(second.get(b)) for first, second in joined]
            if np.mean(agree) > 0.95:
                return a, b
    return None


def _may_pair(pair: FieldPair, clicked_values: set[str]) -> bool:
    """Any small number matches some position in a list, and those counted from 1 match wrongly."""
    by_position = pair[0].endswith(POSITION)
    return not by_position or (named(pair[1], POSITION_WORDS) and "0" in clicked_values)


def _is_of(each: str | None, path: str) -> bool:
    return bool(each) and (path == each or path.startswith(f"{each}."))


def _likeness(pair: FieldPair) -> int:
    """How much the names of a pair speak for it."""
    ours, theirs = (Counter(words(path.replace(".", "_"))) for path in pair)
    hints = {r"\w*id|sku": 2, r"imp|impression\w*|req|request\w*|auction\w*": 2}
    hints |= {r"user\w*|anonymous|session\w*|device|visitor": -3}
    hinted = sum(worth for hint, worth in hints.items() for path in pair if named(path, hint))
    return hinted + min((ours & theirs).total(), 2) - (KEY in pair)


def find_request(rows: list[Flat], favourite: str | None) -> str | None:
    """`rows` are distinct impressions, each with its own time in the place of the timestamp."""
    rows = sorted(rows, key=lambda row: row[TIMESTAMP])
    fields = columns_with_key(rows)
    personal = personal_fields(rows)
    users = [path for path, what in personal.items() if what.is_id]
    position_fields = [p for p in fields if named(p, POSITION_WORDS) and not p.endswith(POSITION)]
    merits = {}
    for path, values in fields.items():
        if len(values) <= len(rows) / 5 or not all(type(value) in (str, int) for value in values):
            continue
        hinted = named(path, _SLATE_WORDS) or path.endswith(("request.id", "page.id"))
        if path in personal or (named(path, _LASTING_WORDS) and not hinted):
            continue  # in a short sample, these too may come only once
        groups = defaultdict(list)
        for number, row in enumerate(rows):
            if row.get(path, "") != "":
                groups[id_text(row[path])].append(number)
        slates = [group for group in groups.values() if group[1:]]
        if not _are_bursts(slates, len(rows)):
            continue
        if not named(path, r"\w*id") and holds_times(path, values, rows[0][TIMESTAMP]):
            continue
        # A logger's batch is a burst too, but of many users.
        if any(_share_of_slates(rows, slates, user, same=True) < 0.5 for user in users):
            continue
        # Items that are logged as they scroll into view take longer, and need a second sign.
        ranked = any(
            _share_of_slates(rows, slates, position_field, same=False) > _NEARLY_ALL
            for position_field in position_fields
        )
        spans = [rows[slate[-1]][TIMESTAMP] - rows[slate[0]][TIMESTAMP] for slate in slates]
        if np.quantile(spans, _NEARLY_ALL) <= (_SCROLLED if hinted or ranked else _AT_ONCE):
            merits[path] = (path == favourite, hinted, len(groups), path != KEY)
    return max(merits, key=merits.__getitem__, default=None)


def _are_bursts(slates: list[list[int]], rows: int) -> bool:
    """Judged by order in the log, since rounded times make everything seem simultaneous."""
    members = sum(map(len, slates))
    if len(slates) < _FEWEST_SLATES or not rows / 10 < members <= _LARGEST * len(slates):
        return False
    close = [slate[-1] - slate[0] <= max(rows / 10, len(slate)) for slate in slates]
    return bool(np.mean(close) > _NEARLY_ALL)


def _share_of_slates(rows: list[Flat], slates: list[list[int]], path: str, same: bool) -> float:
    """Of the slates in which a field is the same for all items, or differs for all."""
    counts = [len({id_text(rows[number].get(path)) for number in slate}) for slate in slates]
    return float(np.mean(np.equal(counts, 1 if same else list(map(len, slates)))))
