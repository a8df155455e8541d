"""The feed of rows that have their labels already. It samples as the join does."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Blobs, Examples, State
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.rules import importance
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.tables.labelled import DUPLICATE, FILTERED_OUT, Columns, LabelledTable
from stream_ftrl.tables.layout import Layout, find
from stream_ftrl.tables.table import SqlTable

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
        specs = [FeatureSpec.of(settings), *variants]
        own = [path for path in (label, time or events.time, request or events.request_id) if path]
        layout = Layout(table, specs, own, settings.metrics.slices)
        features = {path for spec in specs for path in spec.inputs}

        def named(path: str | None) -> str | None:
            """Left as it is if no column has it, to be refused by that name."""
            return path and (find(table, path, events.features) or path)

        # A column that is named as the settings name an event's own field is that field.
        paths = events.time, events.request_id, events.logged_prediction, *events.id_parts
        found = {
            p: name for p in paths if p and (name := find(table, p, events.features, features))
        }
        ids = tuple(found[p] for p in events.id_parts) if found.keys() >= {*events.id_parts} else ()
        columns = Columns(
            named(label) or label,
            named(time) or found.get(events.time),
            named(request) or found.get(events.request_id or ""),
            ids,
        )
        if layout.feature_name(columns.label) in features:
            raise SettingsError(f"{label} is the label, so it cannot be under `features`")
        rows = LabelledTable(table, columns, events)
        # What live events have among their features stays one, though it is an id as well.
        inner = {name for path, name in found.items() if path.startswith(f"{events.features}.")}
        reserved = [name for name in columns.names if name not in inner]
        others = [found[p] for p in (events.time, events.logged_prediction) if p in found]
        unread = [*reserved, *(name for name in others if name not in inner)]
        event = layout.event_sql(_beside(settings, table, found), unread)
        if ids and rows.drop_repeats(settings.join.grace):
            _check_ids_are_rows(rows, event)
        names = [name for cell in reserved if (name := layout.feature_name(cell))]
        feed = TableFeed(settings, rows, event, names)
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


def _beside(settings: Settings, table: SqlTable, found: Mapping[str, str]) -> dict[str, str]:
    """The SQL of an event's id and logged prediction, by their paths."""
    parts, logged = settings.impressions.id_parts, settings.impressions.logged_prediction
    members = {}
    if found.keys() >= set(parts):
        members = {path: table.cell(found[path]).category() for path in parts}
    elif len(parts) == 1 and parts[0] not in FeatureSpec.of(settings).listed:
        members = {part: "(number + 1)::VARCHAR" for part in parts if part[0] != "$"}
    if logged and logged in found:
        members[logged] = table.cell(found[logged]).feature(FeatureSettings(kind="number"))
    return members


class TableFeed:
    topics: Sequence[tuple[str, str | None]] = ()
    restored = False

    def __init__(
        self, settings: Settings, rows: LabelledTable, event: str, reserved: list[str]
    ) -> None:
        self.schema: Schema = {}
        self.reserved = reserved
        """What the label, the time and the ids would be called as features."""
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
    def last_time(self) -> int | None:
        """Of the whole table, if it has times."""
        return self._rows.last_time if self._rows.columns.time else None

    @property
    def watermark(self) -> int | None:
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

    def locate(self, partition: int, offset: int) -> str:
        return f"row {offset + 1} of {self._rows.table.name}"

    def stats(self) -> JoinStats:
        """Rows that sampling drops are never fetched, so they are counted in step with the rest."""
        shown = {"positive": self._positive, "negative": self._released - self._positive}
        unlearnt = {"filtered": self._filtered, "duplicate": self._repeats}
        unlearnt["sampled_out"] = self._rows.size - self._kept - sum(unlearnt.values())
        shown |= {outcome: round(count * self.progress) for outcome, count in unlearnt.items()}
        return JoinStats().plus(shown, {"matched": self._positive})

    def evidence(self) -> Evidence:
        return Evidence(self.stats())

    def state(self) -> State:
        """None: a checkpoint without inputs goes on from its watermark."""
        return {}

    def close(self) -> None:
        self._rows.table.close()
