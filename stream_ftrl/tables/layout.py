"""Puts a row's cells where the settings look for an event's features.

Events are flat: the hasher reads a member named `user.country` as it reads a nested one. A row is
one impression, so with `each` it is an item, and is not split again.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import is_within
from stream_ftrl.tables.sql import literal
from stream_ftrl.tables.survey import spell, unpack
from stream_ftrl.tables.table import SqlTable


def table_events(data: Any, spec: FeatureSpec, needed: Sequence[str] = ()) -> Blobs:
    """An event for each row, in order, without the columns that are no features."""
    with closing(SqlTable(data)) as table:
        fields = feature_columns(table, [spec])
        absent = [name for name in needed if not any(is_within(name, c) for c in table.cells)]
        if absent and not _holds_features(table, spec.path):
            raise SettingsError(
                f"{table.name} has no column for {', '.join(map(repr, absent))}, which the model "
                f"reads. Where there are no values, add one of nulls. {table.describe_columns()}"
            )
        event = event_sql(table, spec.path, fields, {})
        batches = table.batches(f"SELECT {event} FROM source")
        return Blobs.joined([Blobs.blank(0), *(events for (events,) in batches)])


def feature_columns(
    table: SqlTable, specs: Sequence[FeatureSpec], reserved: Collection[str] = ()
) -> dict[str, FeatureSettings]:
    """The columns that any spec reads. `"*"` does not take the `reserved` ones."""
    found = {
        name: field
        for spec in reversed(specs)
        for name in table.cells
        if (field := _field_of(name, spec, name in reserved))
    }
    if not found:
        raise SettingsError(
            f"no column of {table.name} is under `features`. {table.describe_columns()}"
        )
    paths = [path for spec in specs for path in spec.listed]
    table.cells |= {n: table.cells[n]._replace(listed=True) for n in paths if n in table.cells}
    roots = {spec.path for spec in specs}
    unpack(table, (n for n in found if n in roots or any(_is_beneath(p, n) for p in paths)))
    return found


def _field_of(name: str, spec: FeatureSpec, reserved: bool) -> FeatureSettings | None:
    own, others = spec.fields.get(name), spec.fields.get(ALL_OTHERS)
    if name in spec.vectors:
        return next(field for field in spec.fields.values() if name in field.of)
    if own and own.kind == "dot":  # it is computed, whatever a column of its name holds
        return None
    if own and own.kind != "ignore":
        return own
    read = [*spec.listed, *(part for field in spec.fields.values() for part in field.of)]
    if name == spec.path or any(path == name or _is_beneath(path, name) for path in read):
        return FeatureSettings()
    ignored = (path for path, field in spec.fields.items() if field.kind == "ignore")
    if own or reserved or any(_is_beneath(name, path) for path in ignored):
        return None
    return others if others and others.kind != "ignore" else None


def column_at(table: SqlTable, path: str, features: str) -> tuple[str | None, str]:
    """The column that holds an event's path, if one does, and the rest of the path within it."""
    for own in (path, path.removeprefix(f"{features}.")):
        if names := [name for name in table.cells if own == name or _is_beneath(own, name)]:
            return (name := max(names, key=len)), own.removeprefix(name)
    return None, ""


def _is_beneath(path: str, parent: str) -> bool:
    return path.startswith((f"{parent}.", f"{parent}["))


def event_sql(
    table: SqlTable, path: str, fields: Mapping[str, FeatureSettings], beside: Mapping[str, str]
) -> str:
    """`beside` has the SQL of members that are no features, by their path."""
    features = spell(table, fields)
    if path == WHOLE_EVENT or (path in fields and _holds_features(table, path)):
        return object_sql({**beside, **features})
    return object_sql({**beside, path: object_sql(features)})


def _holds_features(table: SqlTable, path: str) -> bool:
    """A column that is the features' own object comes from an export of whole events."""
    return path in table.cells and table.cells[path].type.startswith(("STRUCT", "MAP", "JSON"))


def object_sql(members: Mapping[str, str]) -> str:
    """A JSON object of the members that are not NULL."""
    pairs = (
        f"{literal(json.dumps(name, ensure_ascii=False) + ':')} || ({value})"
        for name, value in members.items()
    )
    return f"concat('{{', concat_ws(',', {', '.join(pairs)}), '}}')"
