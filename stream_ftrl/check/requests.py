"""Finds the field that the impressions of one request share, from the impressions alone.

A request's id comes in one burst and never again. That of a session or a user comes back.
"""

from collections import defaultdict

import numpy as np

from stream_ftrl.check.fields import Flat, columns_with_key, named, spell
from stream_ftrl.check.linking import POSITION_WORDS, REQUEST_WORDS
from stream_ftrl.check.personal import personal_fields
from stream_ftrl.check.timing import holds_times
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP

_SLATE_WORDS = rf"{REQUEST_WORDS}|page(view|load)?|pv|slate|list|feed|search|response"
_LASTING_WORDS = r"user\w*|uid|anonymous|session\w*|sess|sid|visit(or)?|cookie|device|member"
_AT_ONCE, _SCROLLED = 2 * SECOND, 10 * MINUTE
_FEWEST_SLATES, _LARGEST, _NEARLY_ALL = 10, 200, 0.95


def find_request(rows: list[Flat], favourite: str | None) -> str | None:
    """`rows` are distinct impressions, each with its own time in the place of the timestamp."""
    rows = sorted(rows, key=lambda row: row[TIMESTAMP])
    fields = columns_with_key(rows)
    personal = personal_fields(rows)
    users = [path for path, what in personal.items() if what.is_id]
    places = [p for p in fields if named(p, POSITION_WORDS) and not p.endswith(POSITION)]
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
                groups[spell(row[path])].append(number)
        slates = [group for group in groups.values() if group[1:]]
        if not _are_bursts(slates, len(rows)):
            continue
        if not named(path, r"\w*id") and holds_times(path, values, rows[0][TIMESTAMP]):
            continue
        # A logger's batch is a burst too, but of many users.
        if any(_share(rows, slates, user, alike=True) < 0.5 for user in users):
            continue
        # Items that are logged as they scroll into view take longer, and need a second sign.
        ranked = any(_share(rows, slates, place, alike=False) > _NEARLY_ALL for place in places)
        spans = [rows[slate[-1]][TIMESTAMP] - rows[slate[0]][TIMESTAMP] for slate in slates]
        if np.quantile(spans, _NEARLY_ALL) <= (_SCROLLED if hinted or ranked else _AT_ONCE):
            merits[path] = (path == favourite, hinted, len(groups), path != KEY)
    return max(merits, key=merits.__getitem__, default=None)


def _are_bursts(slates: list[list[int]], rows: int) -> bool:
    """Judged by places in the log, since rounded times make everything seem simultaneous."""
    members = sum(map(len, slates))
    if len(slates) < _FEWEST_SLATES or not rows / 10 < members <= _LARGEST * len(slates):
        return False
    close = [slate[-1] - slate[0] <= max(rows / 10, len(slate)) for slate in slates]
    return bool(np.mean(close) > _NEARLY_ALL)


def _share(rows: list[Flat], slates: list[list[int]], path: str, alike: bool) -> float:
    """Of the slates in which a field is the same for all items, or differs for all."""
    counts = [len({spell(rows[number].get(path)) for number in slate}) for slate in slates]
    return float(np.mean(np.equal(counts, 1 if alike else list(map(len, slates)))))
