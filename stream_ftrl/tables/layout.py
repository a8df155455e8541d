"""Puts a row's cells where the settings look for an event's features.

A path finds its column by name, in any case, or within another column.

Events are flat: the hasher reads a member named `user.country` as it reads a nested one. A row is
one impression, so with `each` it is an item, and is not split again.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import is_within
from stream_ftrl.tables.sql import Cell, literal, pointer
from stream_ftrl.tables.survey import feature_sqls, unpack
from stream_ftrl.tables.table import SqlTable

_ELEMENT = re.compile(r"\[(\d+)\]|\.(\d+)(?=[.[]|$)|\[([^]=]+)=([^]]*)\]")


class ColumnMatch(NamedTuple):
    name: str
    rest: str
    """What is left of the path, from its dot or bracket on."""


def match_among(table: SqlTable, names: Collection[str], path: str) -> ColumnMatch | None:
    """The longest name that the path starts with. Only if none does is case ignored."""
    starts = starts_of(path)
    for start in starts:
        if start in names:
            return ColumnMatch(start, path[len(start) :])
    for start in starts:
        similar = [name for name in names if name.lower() == start.lower()]
        if len(similar) > 1:
            raise SettingsError(
                f"{table.name} has no column {start!r}, and both {similar[0]!r} and {similar[1]!r} "
                "differ from it only in case. Rename the one that is meant."
            )
        if similar:
            return ColumnMatch(similar[0], path[len(start) :])
    return None


def column_at(
    table: SqlTable, path: str, features: str, taken: Collection[str] = ()
) -> ColumnMatch | None:
    """A feature's column may lack the path of the `features`. `taken` names match only exactly."""
    for own in dict.fromkeys((path, path.removeprefix(f"{features}."))):
        starts = starts_of(own)
        names = [n for n in table.columns if n not in taken or n in starts]
        if matched := match_among(table, names, own):
            return matched
    return None


def find(table: SqlTable, path: str, features: str, taken: Collection[str] = ()) -> str | None:
    """The name in `table.cells` of the value at a path. One within a column is added there."""
    if not (matched := column_at(table, path, features, taken)):
        return None
    name, rest = matched
    if not rest:
        return name
    unpack(table, [name])
    cell, keys, in_array = table.cell(name), [name], False
    while rest:
        if cell.type.startswith("MAP") or cell.type.endswith("]"):
            cell = Cell(f"({cell.category()})::JSON", "JSON")
        members = _members(table, cell, rest[1:]) if rest[0] == "." else {}
        if member := match_among(table, members, rest[1:]):
            cell, rest = members[member.name], member.rest
            keys += [] if in_array else [member.name]
        elif cell.type == "JSON" and (step := _ELEMENT.match(rest)):
            cell, rest, in_array = _element(cell, step), rest[step.end() :], True
        else:
            return None
    if in_array and not table.rows(f"SELECT 1 FROM source WHERE {cell.sql} IS NOT NULL LIMIT 1"):
        return None
    name += matched.rest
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


def table_events(data: Any, spec: FeatureSpec, needed: Sequence[str] = ()) -> Blobs:
    """An event for each row, in order, without the columns that are no features."""
    with closing(SqlTable(data)) as table:
        layout = Layout(table, [spec])
        names = layout.names.values()
        absent = [path for path in needed if not any(is_within(path, name) for name in names)]
        if absent and not layout.of_events:  # an event may lack any feature
            raise SettingsError(
                f"{table.name} has no column for {', '.join(map(repr, absent))}, which the model "
                f"reads. Where there are no values, add one of nulls. {table.describe_columns()}"
            )
        return table.texts(f"SELECT {layout.event_sql({})} FROM source")


class Layout:
    """Which columns are features, and what live events call them.

    A table of whole events has its features in one column, or in columns whose names start with
    their path. In any other table, each column may be a feature.
    """

    def __init__(
        self,
        table: SqlTable,
        specs: Sequence[FeatureSpec],
        own: Sequence[str] = (),
        slices: Sequence[str] = (),
    ) -> None:
        """`own` has the paths of the label, the time and the like, as the user writes them."""
        self._table, self._specs, self._slices = table, specs, slices
        self._root = root = specs[0].path
        paths = [*(p for spec in specs for p in (*spec.fields, *spec.inputs)), *slices]
        lower = _is_upper_cased(table.columns, [*own, *specs[0].id, root, *paths], specs[0].id)
        exact = {start for path in paths for start in starts_of(path)}
        names = {c: c.lower() if lower and c not in exact else c for c in table.columns}
        prefix = f"{root}."
        flattened = {
            column: name[len(prefix) :]
            for column, name in names.items()
            if name[: len(prefix)].lower() == prefix.lower() and name not in exact
        }
        self._holder = None if flattened or root == WHOLE_EVENT else self._find_holder()
        self.of_events = bool(flattened or self._holder)
        if flattened:  # a column beside them is a feature only if it is listed
            listed = {path for spec in specs for path in spec.inputs} | set(slices)
            listed -= set(flattened.values())
            names = flattened | {c: name for c, name in names.items() if name in listed}
        self.names = {} if self._holder else _recased(table, names, paths)
        """By column."""

    def _find_holder(self) -> str | None:
        table = self._table
        if not (name := find(table, self._root, WHOLE_EVENT)):
            return None
        unpack(table, [name])
        cell = table.cell(name)
        if cell.type == "JSON":
            kinds = f"SELECT json_type({cell.sql}) AS kind FROM source"
            first = table.rows(f"FROM ({kinds}) WHERE kind <> 'NULL' LIMIT 1")
            return name if first in ([], [("OBJECT",)]) else None
        return name if cell.type.startswith(("STRUCT", "MAP")) and cell.type[-1] == ")" else None

    def feature_name(self, cell: str) -> str | None:
        """What a cell of the table is called among the features, if it lies among them."""
        column = self._table.nested.get(cell, [cell])[0]
        if self._holder:
            return cell[len(self._holder) + 1 :] if _is_beneath(cell, self._holder) else None
        return self.names[column] + cell[len(column) :] if column in self.names else None

    def event_sql(self, beside: Mapping[str, str], reserved: Collection[str] = ()) -> str:
        """`beside` has the SQL of members that are no features, by their path.

        `"*"` does not take the `reserved` cells.
        """
        table, listed = self._table, {p for spec in self._specs for p in spec.inputs}
        fields = {self._holder: FeatureSettings()} if self._holder else self._fields(reserved)
        feature_sql = feature_sqls(table, fields)
        for cell in reserved:
            if cell in table.nested and self.feature_name(cell) not in listed:
                for name in feature_sql:
                    feature_sql[name] = _without(
                        feature_sql[name], table.nested.get(name, [name]), table.nested[cell]
                    )
        if self._holder:
            return object_sql({**beside, self._root: feature_sql[self._holder]})
        features = {self.names[column]: sql for column, sql in feature_sql.items()}
        if self._root == WHOLE_EVENT:
            return object_sql({**beside, **features})
        return object_sql({**beside, self._root: object_sql(features)})

    def _fields(self, reserved: Collection[str]) -> dict[str, FeatureSettings]:
        """The columns that any spec reads, or a slice."""
        table = self._table
        found = {
            column: field
            for spec in reversed(self._specs)
            for column, name in self.names.items()
            if (field := _field_of(name, spec, column in reserved))
        }
        if not found:
            raise SettingsError(
                f"no column of {table.name} is under `features`. {table.describe_columns()}"
            )
        sliced = [c for c, n in self.names.items() if any(is_within(s, n) for s in self._slices)]
        found = dict.fromkeys(sliced, FeatureSettings()) | found
        listed = {name for spec in self._specs for name in spec.listed}
        named = [column for column in found if self.names[column] in listed]
        table.cells |= {column: table.cells[column]._replace(listed=True) for column in named}
        paths = [*(path for spec in self._specs for path in spec.inputs), *self._slices]
        unpack(table, [c for c in found if any(_is_beneath(p, self.names[c]) for p in paths)])
        return found


def _is_upper_cased(columns: Sequence[str], paths: Sequence[str], ids: Sequence[str]) -> bool:
    """Whether a warehouse has put in upper case what the settings and live events have in lower."""
    if any(name != name.upper() for name in columns) or set(ids) & set(columns):
        return False
    lower = [path.upper() for path in paths if path.islower()]
    return any(is_within(p, name) or is_within(name, p) for p in lower for name in columns)


def _recased(table: SqlTable, names: dict[str, str], paths: Sequence[str]) -> dict[str, str]:
    """A name that differs only in case from a path's takes the settings' case."""
    known, recased = set(names.values()), {}
    free = sorted(known - {start for path in paths for start in starts_of(path)})
    for path in paths:
        if known.isdisjoint(starts_of(path)) and (matched := match_among(table, free, path)):
            recased[matched.name] = path.removesuffix(matched.rest)
    return {column: recased.get(name, name) for column, name in names.items()}


def _without(sql: str, own: Sequence[str], keys: Sequence[str]) -> str:
    """The object at the keys `own`, less the member at `keys` if that lies within it."""
    if len(keys) <= len(own) or keys[: len(own)] != own:
        return sql
    patch: Any = None
    for key in reversed(keys[len(own) :]):
        patch = {key: patch}
    return f"json_merge_patch(coalesce({sql}, '{{}}'), {literal(json.dumps(patch))})::VARCHAR"


def _field_of(name: str, spec: FeatureSpec, reserved: bool) -> FeatureSettings | None:
    own, others = spec.fields.get(name), spec.fields.get(ALL_OTHERS)
    if name in spec.vectors:
        return next(field for field in spec.fields.values() if name in field.of)
    if own and own.kind == "dot":  # it is computed, whatever a column of its name holds
        return None
    if own and own.kind != "ignore":
        return own
    read = [*spec.listed, *(part for field in spec.fields.values() for part in field.of)]
    if any(is_within(path, name) for path in read):
        return FeatureSettings()
    ignored = (path for path, field in spec.fields.items() if field.kind == "ignore")
    if own or reserved or any(_is_beneath(name, path) for path in ignored):
        return None
    return others if others and others.kind != "ignore" else None


def _is_beneath(path: str, parent: str) -> bool:
    return path.startswith((f"{parent}.", f"{parent}["))


def object_sql(members: Mapping[str, str]) -> str:
    """A JSON object of the members that are not NULL."""
    pairs = (
        f"{literal(json.dumps(name, ensure_ascii=False) + ':')} || ({value})"
        for name, value in members.items()
    )
    return f"concat('{{', concat_ws(',', {', '.join(pairs)}), '}}')"
