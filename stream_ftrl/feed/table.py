"""The feed of rows that have their labels already. It samples as the join does."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Blobs, Examples, State
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.join.sampling import importance
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.tables.labelled import DUPLICATE, FILTERED_OUT, Columns, LabelledTable
from stream_ftrl.tables.layout import event_sql, feature_columns
from stream_ftrl.tables.table import SqlTable

log = logging.getLogger(__name__)

_MOST_DIFFERING = 0.1


def table_feed(
    settings: Settings,
    data: Any,
    label: str,
    time: str | None = None,
    request: str | None = None,
    variants: Sequence[FeatureSpec] = (),
) -> "TableFeed":
    """`data` is paths or a data frame. Events have the features of the `variants` too."""
    with ExitStack() as stack:
        table, events = SqlTable(data), settings.impressions
        stack.callback(table.close)
        # A column that is named as the settings name an event's own field is that field.
        time = time or (events.time if events.time in table.cells else None)
        request = request or (events.request_id if events.request_id in table.cells else None)
        ids = events.id_parts if table.cells.keys() >= set(events.id_parts) else ()
        rows = LabelledTable(table, Columns(label, time, request, ids), events)
        event = _event(settings, rows, variants)
        if ids and rows.drop_repeats(settings.join.grace):
            _check_ids_are_rows(rows, event)
        feed = TableFeed(settings, rows, event)
        stack.pop_all()
    return feed


def _check_ids_are_rows(rows: LabelledTable, event: str) -> None:
    """An id that names a request or a user would drop most rows, and give the rest its clicks."""
    [(differing,)] = rows.table.rows(
        f"""SELECT sum(others) FROM (
            SELECT count(DISTINCT event) - 1 AS others FROM (
                SELECT number, hash({event}) AS event FROM source POSITIONAL JOIN heads
            ) JOIN repeats USING (number) GROUP BY first)"""
    )
    if differing > _MOST_DIFFERING * rows.size:
        raise SettingsError(
            f"{differing:,} of {rows.size:,} rows: each repeats an id with other features, so "
            f"{', '.join(rows.columns.id)} does not name one impression. Set impressions.id to "
            "the columns that do, or to a name that no column has."
        )


def _event(settings: Settings, rows: LabelledTable, variants: Sequence[FeatureSpec]) -> str:
    table, columns, events = rows.table, rows.columns, settings.impressions
    logged = events.logged_prediction or ""
    specs = [FeatureSpec.of(settings), *variants]
    fields = feature_columns(table, specs, [*columns.names, events.time, logged])
    if columns.label in fields:
        raise SettingsError(f"{columns.label} is the label, so it cannot be under `features`")
    sliced = {name: FeatureSettings() for name in settings.metrics.slices if name in table.cells}
    ids = {name: table.cell(name).category() for name in columns.id}
    if not ids and len(events.id_parts) == 1 and events.id_parts[0] not in specs[0].listed:
        ids = {part: "(number + 1)::VARCHAR" for part in events.id_parts if part[0] != "$"}
    if logged in table.cells:
        ids[logged] = table.cell(logged).feature(FeatureSettings(kind="number"))
    return event_sql(table, events.features, sliced | fields, ids)


class TableFeed:
    topics: Sequence[tuple[str, str | None]] = ()
    restored = False

    def __init__(self, settings: Settings, rows: LabelledTable, event: str) -> None:
        self.dead_letters = DeadLetters(settings, copy=False)
        self._rows, self._rate = rows, settings.sampling.negative_rate
        heads, exempt = "heads", "label"
        if rows.columns.request:
            # A click is taken to come at once, so its time is its row's.
            near = f"""RANGE BETWEEN {settings.join.grace} PRECEDING
                AND {settings.join.window} FOLLOWING"""
            rows.table.rows(
                f"""CREATE TABLE marked AS SELECT *, false AS clicked FROM heads
                WHERE request = {NO_REQUEST} UNION ALL
                SELECT *, bool_or(label AND outcome = 0) OVER (
                    PARTITION BY request {f"ORDER BY time {near}" if rows.columns.time else ""}
                ) FROM heads WHERE request <> {NO_REQUEST} ORDER BY number"""
            )
            heads, exempt = "marked", "label OR clicked"
        draw = f"CASE WHEN {exempt} THEN {EXEMPT} ELSE draw END"
        kept = f"outcome = 0 AND {draw} < {self._rate}::DOUBLE"
        self._filtered, self._repeats = rows.table.rows(
            f"""SELECT count(*) FILTER (outcome = {FILTERED_OUT}),
            count(*) FILTER (outcome = {DUPLICATE}) FROM heads"""
        )[0]
        self._kept: int = rows.table.rows(f"SELECT count(*) FROM {heads} WHERE {kept}")[0][0]
        select = f"number, time, label, {draw}, request, {event}"
        self._batches = rows.batches(select, kept, heads)
        self._positive = self._released = self._reached = 0

    @property
    def reserved(self) -> list[str]:
        """The columns that hold the label, the time and the ids."""
        return self._rows.columns.names

    @property
    def last_time(self) -> int | None:
        """Of the whole table, if it has times."""
        return self._rows.last_time if self._rows.columns.time else None

    @property
    def clock(self) -> int | None:
        # The last rows may be sampled out, and `run` must not count them again.
        ended = self._released == self._kept
        return self.last_time if ended or self.last_time is None else self._reached

    @property
    def progress(self) -> float:
        return self._released / self._kept if self._kept else 1.0

    def next(self) -> Examples | None:
        if not (batch := next(self._batches, None)):
            return None
        numbers, times, labels, draws, requests, events = batch
        self._released += len(labels)
        self._positive += int(labels.sum())
        self._reached = int(times[-1])
        sampled = labels, importance(draws, self._rate), draws
        blobs = Blobs.blank(len(labels)), events
        return Examples(0 * numbers, numbers, times, *sampled, requests, *blobs)

    def place(self, partition: int, offset: int) -> str:
        return f"row {offset + 1} of {self._rows.table.name}"

    def stats(self) -> JoinStats:
        """Rows that sampling drops are never fetched, so they are counted in step with the rest."""
        shown = {"positive": self._positive, "negative": self._released - self._positive}
        unlearnt = {"filtered": self._filtered, "duplicate": self._repeats}
        unlearnt["sampled_out"] = self._rows.size - self._kept - sum(unlearnt.values())
        shown |= {outcome: round(count * self.progress) for outcome, count in unlearnt.items()}
        return JoinStats().plus(shown, {"matched": self._positive})

    def state(self) -> State:
        """None: a checkpoint without inputs goes on from its clock."""
        return {}

    def close(self) -> None:
        self._rows.table.close()
