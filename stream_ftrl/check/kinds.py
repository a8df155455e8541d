"""Which events of a source may be the impressions, and which the clicks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from stream_ftrl.batches import Side
from stream_ftrl.check.fields import Flat, columns, spell, words

_HINTS = (("impress", "view|show|display|serve|expos|seen|render"), ("click", r"tap|select"))
_TYPE_NAMES = r"(event )?(type|name|kind|action)|event|(event|detail|message) ?(type|name)|table"
_MOST_TYPES, _MOST_FIELDS, _MOST_TRIED = 300, 4, 6


class EventKind(NamedTuple):
    where: dict[str, Any]
    rows: list[Flat]
    hint: int = 0
    """How much its name suggests its side."""


def inserts(rows: list[Flat]) -> EventKind:
    """In a database's change log only a new row is an event. An update repeats its id."""
    for path, values in columns(rows).items():
        if words(path) == ["op"] and (seen := set(map(spell, values))) <= set("crudtm"):
            wanted = ["c", "r"] if "r" in seen else ["c"]
            kept = [row for row in rows if row.get(path) in wanted]
            return EventKind({path: wanted if wanted[1:] else "c"}, kept)
    return EventKind({}, rows)


def of_own_source(rows: list[Flat], side: Side) -> list[EventKind]:
    """A side's own source is taken whole, unless a type field names that side among others."""
    for path in _type_fields(rows):
        if _is_type_name(path) and ("." not in path or "event" in words(path)):
            kinds = _split(rows, path, side)
            if kinds[0].hint and not all(kind.hint == kinds[0].hint for kind in kinds):
                return [kind for kind in kinds if kind.hint]
    return [EventKind({}, rows)]


def of_shared_source(
    shown: list[Flat], clicked: list[Flat]
) -> Iterator[tuple[list[EventKind], list[EventKind]]]:
    """For each field that may be the type, the candidates of both sides. Likely ones come first."""
    splits = {path: _split(clicked, path, Side.CLICKS) for path in _type_fields(shown + clicked)}
    splits = {path: kinds for path, kinds in splits.items() if kinds}
    paths = sorted(splits, key=lambda p: (_is_type_name(p), splits[p][0].hint), reverse=True)
    # Where a type is called a click, no other type may stand in for it.
    telling = [path for path in paths if splits[path][0].hint]
    for path in (telling if any(map(_is_type_name, telling)) else paths)[:_MOST_FIELDS]:
        hinted = [kind for kind in splits[path] if kind.hint]
        yield _split(shown, path, Side.IMPRESSIONS), hinted or splits[path]


def _type_fields(rows: list[Flat]) -> list[str]:
    return [
        path
        for path, values in columns(rows).items()
        if len(values) > len(rows) / 5
        and all(type(value) in (str, int, bool) for value in values)
        and 1 < len(set(values)) <= min(_MOST_TYPES, len(values) / 2 + 1)
    ]


def _is_type_name(path: str) -> bool:
    return bool(re.fullmatch(_TYPE_NAMES, " ".join(words(path))))


def _split(rows: list[Flat], path: str, side: Side) -> list[EventKind]:
    groups = defaultdict(list)
    for row in rows:
        if path in row:
            groups[spell(row[path])].append(row)
    kinds = [EventKind({path: name}, group, _hint(name, side)) for name, group in groups.items()]
    return sorted(kinds, key=lambda kind: (kind.hint, len(kind.rows)), reverse=True)[:_MOST_TRIED]


def _hint(name: str, side: Side) -> int:
    (strong, weak), name = _HINTS[side], name.lower()
    if side is Side.IMPRESSIONS and re.search(r"click|(page|screen).?view", name):
        return 0
    return (
        2 if strong in name else int(bool(re.search(rf"(?<![a-z])({weak})|({weak})(ed)?$", name)))
    )
