"""Finds the columns that the settings name, and puts them where live events have them.

Events are flat: the hasher reads a member named `user.country` as it reads a nested one. A row is
one impression, so with `each` it is an item, and is not split again.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import is_within
from stream_ftrl.tables.columns import Array, Batch, Column, blobs_of, json_of, objects
from stream_ftrl.tables.nested import Match, match_among, starts_of, without
from stream_ftrl.tables.survey import Survey
from stream_ftrl.tables.table import Table

CATEGORY = FeatureSettings()
NUMBER = FeatureSettings(kind="number")


def column_at(table: Table, path: str, features: str, taken: Collection[str] = ()) -> Match | None:
    """Return the column that has a path, which may lack the path of the `features`.

    `taken` names match only in their own case.
    """
    for own in dict.fromkeys((path, path.removeprefix(f"{features}."))):
        names = [name for name in table.columns if name not in taken or name in starts_of(own)]
        if match := match_among(names, own):
            if match.rest:
                table.unpack(match.name)
            return match
    return None


def find(table: Table, path: str, features: str, taken: Collection[str] = ()) -> str | None:
    """Return the name by which the table gives the values at a path, if it has any."""
    if not (match := column_at(table, path, features, taken)):
        return None
    name = match.name + match.rest
    if match.rest:
        table.nested[name] = match
        if not len(table.first(name).values):
            del table.nested[name]
            return None
    return name


def table_events(data: Any, spec: FeatureSpec, needed: Sequence[str] = ()) -> Blobs:
    """Return an event for each row, in order, without the columns that are no features."""
    table = Table(data)
    layout = Layout(table, [spec])
    names = set(layout.names.values())
    absent = [path for path in needed if names.isdisjoint(starts_of(path))]
    if absent and not layout.of_events:  # an event may lack any feature
        raise SettingsError(
            f"{table.name} has no column for {', '.join(map(repr, absent))}, which the model "
            f"reads. Where there are no values, add one of nulls. {table.describe_columns()}"
        )
    return layout.all_events({})


class Layout:
    """Which columns are features, and what live events call them.

    A table of whole events has its features in one column, or in columns whose names start with
    their path. In any other table, each column may be a feature.
    """

    def __init__(
        self,
        table: Table,
        specs: Sequence[FeatureSpec],
        own: Sequence[str] = (),
        slices: Sequence[str] = (),
    ) -> None:
        """`own` has the paths of the label, the time and the like, as the user writes them."""
        self._table = table
        self._specs = specs
        self._slices = slices
        self._root = root = specs[0].path
        self._inputs = {path for spec in specs for path in spec.inputs}
        self._reserved: Collection[str] = ()
        paths = [*(path for spec in specs for path in spec.fields), *sorted(self._inputs), *slices]
        lower = _is_upper_cased(table.columns, [*own, *specs[0].id, root, *paths], specs[0].id)
        exact = {start for path in paths for start in starts_of(path)}
        names = {c: c.lower() if lower and c not in exact else c for c in table.columns}
        flattened = {
            column: name[len(root) + 1 :]
            for column, name in names.items()
            if name.lower().startswith(f"{root.lower()}.") and name not in exact
        }
        self._holder = None if flattened or root == WHOLE_EVENT else self._find_holder()
        self.of_events = bool(flattened or self._holder)
        if flattened:  # a column beside them is a feature only if it is listed
            listed = {*self._inputs, *slices} - set(flattened.values())
            names = flattened | {c: name for c, name in names.items() if name in listed}
        self.names = {} if self._holder else _recased(names, paths, exact)
        """By column."""

    def _find_holder(self) -> str | None:
        if not (name := find(self._table, self._root, WHOLE_EVENT)):
            return None
        self._table.unpack(name)
        values, kind = self._table.first(name)
        first = json_of(Column(values[:1], kind)).to_pylist()
        return name if all(text.lstrip().startswith("{") for text in first) else None

    def feature_name(self, name: str) -> str | None:
        """Return what a column, or a value in one, is called among the features, if it is there."""
        if self._holder:
            return name[len(self._holder) + 1 :] if self._holder in starts_of(name)[1:] else None
        column, rest = self._table.nested.get(name) or (name, "")
        return self.names[column] + rest if column in self.names else None

    def survey(self, reserved: Collection[str]) -> Survey:
        """Return a new survey of the columns that are read. `"*"` takes none that is `reserved`."""
        table = self._table
        self._reserved = {*reserved, *table.unlisted}
        if self._holder:
            return Survey(table, {self._holder: CATEGORY})
        fields: dict[str, FeatureSettings] = {}
        for spec in reversed(self._specs):
            fields |= _fields(self.names, spec, self._reserved)
        if not fields:
            raise SettingsError(
                f"no column of {table.name} is under `features`. {table.describe_columns()}"
            )
        sliced = {start for path in self._slices for start in starts_of(path)}
        fields = {c: CATEGORY for c, name in self.names.items() if name in sliced} | fields
        parents = {start for path in (*self._inputs, *sliced) for start in starts_of(path)[1:]}
        for column in fields:
            if self.names[column] in parents:
                table.unpack(column)
        listed = {name for spec in self._specs for name in spec.listed}
        return Survey(table, fields, {column for column in fields if self.names[column] in listed})

    def events(self, features: dict[str, Column], beside: Batch) -> Array:
        """Return events of what a survey has read, and of members that are no features."""
        for name in self._table.nested.keys() & self._reserved:
            if self._inputs.isdisjoint(starts_of(self.feature_name(name) or name)):
                for outer in features.keys() & starts_of(name)[1:]:
                    features[outer] = without(features[outer], name[len(outer) :])
        size = len(next(iter(features.values())).values)
        if self._holder:
            return objects({**beside, self._root: features[self._holder]}, size)
        named = {self.names[column]: values for column, values in features.items()}
        if self._root == WHOLE_EVENT:
            return objects({**beside, **named}, size)
        return objects(beside, size, last=(self._root, named))

    def all_events(self, numbers: Mapping[str, str]) -> Blobs:
        """Return every row's event. `numbers` has more columns to put in it, by their paths."""
        features = self.survey(numbers.values())
        others = Survey(self._table, dict.fromkeys(numbers.values(), NUMBER)).complete()
        batches = list(self._table.batches([*features.fields, *others.fields]))
        for batch in batches:
            features.add(batch)
        events = []
        for batch in batches:
            read = others.read(batch)
            beside = {path: read[name] for path, name in numbers.items()}
            events.append(self.events(features.read(batch), beside))
        return blobs_of(pa.concat_arrays(events)) if events else Blobs.blank(0)


def _is_upper_cased(columns: Sequence[str], paths: Sequence[str], ids: Sequence[str]) -> bool:
    """Return whether a warehouse has put in upper case what the settings have in lower."""
    if any(name != name.upper() for name in columns) or set(ids) & set(columns):
        return False
    lower = [path.upper() for path in paths if path.islower()]
    return any(is_within(p, name) or is_within(name, p) for p in lower for name in columns)


def _recased(names: dict[str, str], paths: Sequence[str], exact: set[str]) -> dict[str, str]:
    """Give a name that differs only in case from a path's the settings' case."""
    known = set(names.values())
    free = sorted(known - exact)
    recased = {}
    for path in paths:
        if known.isdisjoint(starts_of(path)) and (match := match_among(free, path)):
            recased[match.name] = path.removesuffix(match.rest)
    return {column: recased.get(name, name) for column, name in names.items()}


def _fields(
    names: Mapping[str, str], spec: FeatureSpec, reserved: Collection[str]
) -> dict[str, FeatureSettings]:
    """Return the columns that a spec reads, each with the entry that says how."""
    vectors = {
        part: field for field in spec.fields.values() if field.kind == "dot" for part in field.of
    }
    read = [*spec.listed, *(part for field in spec.fields.values() for part in field.of)]
    outer = {start for path in read for start in starts_of(path)}
    ignored = {path for path, field in spec.fields.items() if field.kind == "ignore"}
    fields = {}
    for column, name in names.items():
        if name in vectors:
            fields[column] = vectors[name]
        elif name in spec.fields and name not in ignored:
            if spec.fields[name].kind != "dot":  # it is computed, whatever a column holds
                fields[column] = spec.fields[name]
        elif name in outer:
            fields[column] = CATEGORY
        elif spec.takes_others and column not in reserved and ignored.isdisjoint(starts_of(name)):
            fields[column] = spec.fields[ALL_OTHERS]
    return fields
