"""Finds the column for an event's path: by its name, in any case, or within another column."""

import re
from collections.abc import Collection
from typing import NamedTuple

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.cells import Cell
from stream_ftrl.tables.sql import literal, pointer
from stream_ftrl.tables.survey import unpack
from stream_ftrl.tables.table import SqlTable

_ELEMENT = re.compile(r"\[(\d+)\]|\.(\d+)(?=[.[]|$)|\[([^]=]+)=([^]]*)\]")


class Place(NamedTuple):
    name: str
    rest: str
    """What is left of the path, from its dot or bracket on."""


def place_among(table: SqlTable, names: Collection[str], path: str) -> Place | None:
    """The longest name that the path starts with. Only if none does is case ignored."""
    starts = starts_of(path)
    for start in starts:
        if start in names:
            return Place(start, path[len(start) :])
    for start in starts:
        alike = [name for name in names if name.lower() == start.lower()]
        if len(alike) > 1:
            raise SettingsError(
                f"{table.name} has no column {start!r}, and both {alike[0]!r} and {alike[1]!r} "
                "differ from it only in case. Rename the one that is meant."
            )
        if alike:
            return Place(alike[0], path[len(start) :])
    return None


def column_at(
    table: SqlTable, path: str, features: str, taken: Collection[str] = ()
) -> Place | None:
    """A feature's column may lack the path of the `features`. `taken` names match only exactly."""
    for own in dict.fromkeys((path, path.removeprefix(f"{features}."))):
        starts = starts_of(own)
        names = [n for n in table.columns if n not in taken or n in starts]
        if place := place_among(table, names, own):
            return place
    return None


def find(table: SqlTable, path: str, features: str, taken: Collection[str] = ()) -> str | None:
    """The name in `table.cells` of the value at a path. One within a column is added there."""
    if not (place := column_at(table, path, features, taken)):
        return None
    name, rest = place
    if not rest:
        return name
    unpack(table, [name])
    cell, keys, in_array = table.cell(name), [name], False
    while rest:
        if cell.type.startswith("MAP") or cell.type.endswith("]"):
            cell = Cell(f"({cell.category()})::JSON", "JSON")
        members = _members(table, cell, rest[1:]) if rest[0] == "." else {}
        if member := place_among(table, members, rest[1:]):
            cell, rest = members[member.name], member.rest
            keys += [] if in_array else [member.name]
        elif cell.type == "JSON" and (step := _ELEMENT.match(rest)):
            cell, rest, in_array = _element(cell, step), rest[step.end() :], True
        else:
            return None
    if in_array and not table.rows(f"SELECT 1 FROM source WHERE {cell.sql} IS NOT NULL LIMIT 1"):
        return None
    name += place.rest
    table.cells[name], table.nested[name] = cell, keys
    return name


def starts_of(path: str) -> list[str]:
    """The path and its parents, longest first."""
    return [path, *reversed([path[: step.start()] for step in re.finditer(r"[.[]", path)])]


def _members(table: SqlTable, cell: Cell, path: str) -> dict[str, Cell]:
    """Those that the path may start with. A struct's keep their types."""
    if cell.type.startswith("STRUCT"):
        return {
            name: Cell(f"struct_extract({cell.sql}, {literal(name)})", type_)
            for name, type_, *_ in table.rows(f"DESCRIBE SELECT unnest({cell.sql}) FROM source")
        }
    if cell.type != "JSON":
        return {}
    keys = f"SELECT unnest(json_keys({cell.sql})) AS key FROM source"
    # The usual path is found in the first row. Any other takes a pass over the column.
    found = table.rows(f"FROM ({keys} LIMIT 1000) WHERE key = {literal(path)} LIMIT 1")
    found = found or table.rows(f"SELECT DISTINCT key FROM ({keys}) ORDER BY key")
    return {key: Cell(f"json_extract({cell.sql}, {pointer(key)})", "JSON") for (key,) in found}


def _element(cell: Cell, step: re.Match[str]) -> Cell:
    if index := step[1] or step[2]:
        return Cell(f"json_extract({cell.sql}, '$[{index}]')", "JSON")
    test = f"json_extract_string(item, {pointer(step[3])}) = {literal(step[4])}"
    return Cell(f"list_filter(json_extract({cell.sql}, '$[*]'), lambda item: {test})[1]", "JSON")
