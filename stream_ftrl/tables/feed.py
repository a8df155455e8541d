"""The feed of rows that have their labels already. It samples as the join does."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Blobs, Bools, Examples, Hashes, Ints, State
from stream_ftrl.config.events import TIMESTAMP
from stream_ftrl.config.settings import JoinSettings, Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.rules import importance
from stream_ftrl.kernels import mix64
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.sources.objects import is_frame
from stream_ftrl.tables.columns import Array, Batch, Column, Kind, is_set
from stream_ftrl.tables.labelled import Columns, Heads, in_order, read_heads
from stream_ftrl.tables.layout import NUMBER, Layout, find
from stream_ftrl.tables.sorting import sorted_by
from stream_ftrl.tables.survey import Survey, by_cell
from stream_ftrl.tables.table import Table

log = logging.getLogger(__name__)

_MOST_DIFFERING = 0.1  # of all rows
_MOST_DRIFT = 5  # by which the rate of a label may fall over time
_MOST_IN_RUNS = 0.05  # of a label's rows
_mixed: Callable[[Hashes], Hashes] = cast(Any, mix64).py_func


def table_feed(
    settings: Settings,
    data: Any,
    label: Any,
    time: Any = None,
    request: Any = None,
    weight: Any = None,
    variants: Sequence[FeatureSpec] = (),
) -> "TableFeed":
    """Return the feed of paths or a frame. Its events have the features of the `variants` too.

    The label, time, request and weight are each a column's name, or values for a frame's rows.
    """
    given = {"label": label, "time": time, "request": request, "weight": weight}
    added = {
        f"({role})": _values(role, values, data)
        for role, values in given.items()
        if not isinstance(values, str | int | None)
    }
    names = {role: str(name) for role, name in given.items() if isinstance(name, str | int)}
    names |= {name[1:-1]: name for name in added}
    table = Table(data, added)
    for role, values in given.items():
        # A Series is named as the column that it was made of, which for a weight may be a feature.
        name = getattr(values, "name", None)
        if name in table.columns and (role != "weight" or np.array_equal(values, data[name])):
            table.unlisted.add(str(name))
    return TableFeed(settings, table, names, [FeatureSpec.of(settings), *variants])


def _values(role: str, values: Any, frame: Any) -> Any:
    if not is_frame(frame):
        raise SettingsError(f"with files, `{role}` is the name of a column")
    if not hasattr(values, "__len__") or len(getattr(values, "shape", "1")) != 1:
        raise SettingsError(
            f"`{role}` is the name of a column, or a value for each row, "
            f"and not this {type(values).__name__}"
        )
    if len(values) != len(frame):
        raise SettingsError(f"`{role}` has {len(values):,} values for {len(frame):,} rows")
    return values


class TableFeed:
    topics: Sequence[tuple[str, str | None]] = ()
    restored = False
    too_recent = 0

    def __init__(
        self, settings: Settings, table: Table, given: Mapping[str, str], specs: list[FeatureSpec]
    ) -> None:
        self.schema: Schema = {}
        self.dead_letters = DeadLetters(settings, copy=False)
        self.name = table.name
        self._settings = settings
        self._table = table
        events = settings.impressions
        defaults = {"time": events.time, "request": events.request_id}
        own = list(filter(None, {**defaults, **given}.values()))
        self._layout = layout = Layout(table, specs, own, settings.metrics.slices)
        inputs = {path for spec in specs for path in spec.inputs}
        # A column that is named as the settings name an event's own field is that field.
        no_features = events.time, events.logged_prediction, events.arm
        paths = *no_features, events.request_id, *events.id_parts
        found = {p: name for p in paths if p and (name := find(table, p, events.features, inputs))}
        self._found = found
        self.columns = columns = _columns(table, settings, given, found)
        if layout.feature_name(columns.label) in inputs:
            raise SettingsError(f"{columns.label} is the label, so it cannot be under `features`")
        # What live events have among their features stays one, though it is an id as well.
        inner = {name for path, name in found.items() if path.startswith(f"{events.features}.")}
        reserved = [name for name in (*columns.names, *table.unlisted) if name not in inner]
        if events.arm in found:
            reserved.append(found[events.arm])
        others = [found[path] for path in no_features if path in found]
        self.reserved = [name for each in reserved if (name := layout.feature_name(each))]
        """What the label, the time, the ids and the arm would be called as features."""
        self._features = layout.survey({*reserved, *others} - inner)
        self._of_experiment = self._experiment_columns({*reserved, *others}) if events.arm else {}
        logged = found.get(events.logged_prediction or "")
        self._logged = Survey(table, {logged: NUMBER} if logged else {})
        self._heads = heads = read_heads(table, columns, events, [self._features, self._logged])
        self.last_time = int(heads.times.max()) if columns.time else None
        order = self._learning_order()
        self._batches = self._events(order)
        self._size = len(order)
        self._positive = 0
        self._released = 0
        self._reached = 0

    def _experiment_columns(self, reserved: set[str]) -> dict[str, str]:
        """Return the columns of the arm and of all that may be its unit, by their paths."""
        table = self._table
        events = self._settings.impressions
        unit = self._settings.experiment.unit
        columns = {}
        if not unit:
            unread = {*table.columns} - {*self._features.fields, *reserved}
            possible = (name for name in table.columns if name in unread and _has_ids(table, name))
            columns = {self._layout.names.get(name, name): name for name in possible}
        elif name := find(table, unit, events.features):
            columns[unit] = name
        if events.arm in self._found:
            columns[events.arm] = self._found[events.arm]
        return columns

    def _learning_order(self) -> Ints:
        """Return the rows to learn, in order, and count the others."""
        heads = self._heads
        counted = heads.weights > 0
        self._unlearnt = {"filtered": len(counted) - int(counted.sum())}
        self._unlearnt["duplicate"] = self._drop_repeats(counted) if self.columns.id else 0
        self.positives = int((heads.labels & counted).sum())
        self.negatives = int(counted.sum()) - self.positives

        exempt = heads.labels | _in_clicked_request(heads, counted, self._settings.join)
        together = _mixed(np.where(heads.requests == NO_REQUEST, heads.ids, heads.requests))
        self._draws = (together >> np.uint64(11)) * 2.0**-53  # as the join's
        self._draws[exempt] = EXEMPT
        rows = np.flatnonzero(counted & (self._draws < self._settings.sampling.negative_rate))
        self._unlearnt["sampled_out"] = int(counted.sum()) - len(rows)

        must_sort = self.columns.time or _follows_label(heads.labels[counted], self.name)
        if not must_sort or (np.diff(heads.times[rows]) > 0).all():
            return rows
        # Ties are shuffled. By the draw itself, the kept negatives would come first.
        return sorted_by(rows, heads.times[rows], _mixed(together[rows]))

    def _events(self, order: Ints) -> Iterator[tuple[Ints, Blobs]]:
        names = [*self._features.fields, *self._logged.fields, *self.columns.id]
        names += self._of_experiment.values()
        return in_order(self._table.batches(names), order, len(self._heads.labels), self._write)

    def _write(self, batch: Batch, rows: Ints) -> Array:
        """Return the rows' events, with their ids, logged predictions and arms."""
        events = self._settings.impressions
        first, *others = events.id_parts
        beside = {}
        if self.columns.id:
            beside = {path: by_cell(batch[self._found[path]]) for path in events.id_parts}
        elif not (others or first[0] == "$" or first in self._settings.features):
            beside = {first: Column(pa.array(rows + 1))}
        for column in self._logged.read(batch).values():
            beside[str(events.logged_prediction)] = column
        of_experiment = {path: by_cell(batch[name]) for path, name in self._of_experiment.items()}
        return self._layout.events(self._features.read(batch), of_experiment | beside)

    def _drop_repeats(self, counted: Bools) -> int:
        """Count an id once within a grace, as the join does, and as clicked if any repeat is."""
        labels, weights, times, ids, _ = self._heads
        ordered = np.sort(ids[counted])
        rows = np.flatnonzero(counted & _are_among(ids, ordered[1:][ordered[1:] == ordered[:-1]]))
        rows = sorted_by(rows, ids[rows], times[rows])
        repeats = np.zeros(len(rows), np.bool_)
        repeats[1:] = (np.diff(ids[rows]) == 0) & (
            np.diff(times[rows]) <= self._settings.join.grace
        )
        if repeats.sum() > _MOST_DIFFERING * len(ids):
            self._check_ids_are_rows(rows, repeats)
        firsts = rows[~repeats][np.cumsum(~repeats) - 1]
        clicked = labels[rows]
        labels[firsts[clicked]] = True
        weights[firsts[clicked]] = weights[rows[clicked]]
        counted[rows[repeats]] = False
        return int(repeats.sum())

    def _check_ids_are_rows(self, rows: Ints, repeats: Bools) -> None:
        """Refuse an id of a request or a user: it would drop most rows, and merge their clicks."""
        hashes = np.zeros(len(self._heads.ids), np.int64)
        for numbers, events in self._events(np.sort(rows)):
            hashes[numbers] = [hash(events.item(row)) for row in range(events.size)]
        groups = np.cumsum(~repeats)
        differing = len(np.unique(hashes[rows] + groups)) - groups[-1]
        if differing > _MOST_DIFFERING * len(hashes):
            raise SettingsError(
                f"{differing:,} of {len(hashes):,} rows: each repeats an id with other features, "
                f"so {', '.join(self.columns.id)} does not name one impression. Set impressions.id "
                "to the columns that do, or to a name that no column has."
            )

    @property
    def watermark(self) -> int | None:
        # The last rows may be sampled out, and `run` must not count them again.
        ended = self._released == self._size
        return self.last_time if ended or self.last_time is None else self._reached

    @property
    def progress(self) -> float:
        return self._released / self._size if self._size else 1.0

    def next(self) -> Examples | None:
        if not (batch := next(self._batches, None)):
            return None
        rows, events = batch
        heads = self._heads
        draws = self._draws[rows]
        self._released += len(rows)
        self._positive += int(heads.labels[rows].sum())
        self._reached = int(heads.times[rows[-1]])
        return Examples(
            partitions=np.zeros_like(rows),
            offsets=rows,
            watermarks=heads.times[rows],
            labels=heads.labels[rows],
            weights=heads.weights[rows] * importance(draws, self._settings.sampling.negative_rate),
            draws=draws,
            requests=heads.requests[rows],
            keys=Blobs.blank(len(rows)),
            values=events,
        )

    def locate(self, partition: int, offset: int) -> str:
        return f"row {offset + 1} of {self.name}"

    def stats(self) -> JoinStats:
        """Count the rows that are not learnt in step with the rest."""
        shown = {"positive": self._positive, "negative": self._released - self._positive}
        shown |= {outcome: round(n * self.progress) for outcome, n in self._unlearnt.items()}
        return JoinStats().plus(shown, {"matched": self._positive})

    def evidence(self) -> Evidence:
        return Evidence(self.stats())

    def state(self) -> State:
        """Return nothing: a checkpoint without inputs goes on from its watermark."""
        return {}

    def close(self) -> None:
        self._batches = iter(())


def _columns(
    table: Table, settings: Settings, given: Mapping[str, str], found: Mapping[str, str]
) -> Columns:
    """Return the columns that were given, and else those that are named as the settings' paths."""
    events = settings.impressions
    named = {role: find(table, path, events.features) or path for role, path in given.items()}
    time = named.get("time") or found.get(events.time)
    if not time and "time" in events.model_fields_set and events.time != TIMESTAMP:
        raise SettingsError(
            f"impressions.time is {events.time!r}, but {table.name} has no such column. Name the "
            f"column with --time, or take the setting out. {table.describe_columns()}"
        )
    if "label" not in named:
        raise SettingsError("`label` is the name of a column, or a value for each row")
    has_ids = found.keys() >= set(events.id_parts)
    return Columns(
        label=named["label"],
        time=time,
        request=named.get("request") or found.get(events.request_id or ""),
        id=tuple(found[path] for path in events.id_parts) if has_ids else (),
        weight=named.get("weight"),
    )


def _has_ids(table: Table, name: str) -> bool:
    """Return whether a column can be read, and has a type that ids may have."""
    with suppress(SettingsError):
        values, kind = table.first(name)
        is_list = pa.types.is_nested(values.type) and not pa.types.is_struct(values.type)
        return kind != Kind.TYPED or not is_list
    return False


def _are_among(hashes: Hashes, others: Hashes) -> Bools:
    """Return what NumPy's `isin` does, without sorting a copy of all the hashes."""
    return is_set(pc.is_in(hashes, pa.array(others)))


def _in_clicked_request(heads: Heads, counted: Bools, join: JoinSettings) -> Bools:
    """Return which rows sampling keeps for a click on their request, taken to come at once."""
    labels, _, times, _, requests = heads
    clicked = labels & counted & (requests != NO_REQUEST)
    rows = np.flatnonzero(_are_among(requests, requests[clicked]))
    rows = sorted_by(rows, requests[rows], times[rows])
    clicks = rows[clicked[rows]]
    found = np.zeros(len(labels), np.bool_)
    clicks_so_far = np.cumsum(clicked[rows])
    for nearest in clicks_so_far - 1, clicks_so_far:
        click = clicks.take(nearest, mode="clip")
        delay = times[click] - times[rows]
        is_near = (-join.grace <= delay) & (delay <= join.window)
        found[rows] |= is_near & (requests[click] == requests[rows])
    return found


def _follows_label(labels: Bools, table: str) -> bool:
    """Return whether rows come in runs of one label that neither chance nor drift would give."""
    starts = np.flatnonzero(np.diff(labels, prepend=~labels[:1]))
    lengths = np.diff(starts, append=len(labels))
    for label in (True, False) if len(starts) > 1 else ():
        runs = lengths[labels[starts] == label]
        too_long = -runs * np.log(runs.sum() / len(labels)) > _MOST_DRIFT * np.log(len(labels))
        ends_so = label == labels[-1] and too_long[-1]  # the model would keep what it learnt last
        if ends_so or runs[too_long].sum() > _MOST_IN_RUNS * runs.sum():
            log.warning("%s has no times, and its order follows the label: it is shuffled", table)
            return True
    return False
