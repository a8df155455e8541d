"""Reads a table as `fit` would: for a sample of its events, and for what is wrong."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import NO_REQUEST, Blobs, Examples, LabelledRows, Records
from stream_ftrl.check import table_columns
from stream_ftrl.check.choosing import features_path
from stream_ftrl.check.fields import RECORD, Flat, flat_rows, with_sole_elements
from stream_ftrl.check.findings import PROFILED, never_occur
from stream_ftrl.check.table_columns import Numbers
from stream_ftrl.config.events import KEY, TIMESTAMP, WHOLE_EVENT, FeatureSettings
from stream_ftrl.config.join import SamplingSettings
from stream_ftrl.config.monitoring import MetricsSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.explaining import explain_fault
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.feed.table import table_feed
from stream_ftrl.tables.table import SqlTable
from stream_ftrl.training.field_names import FieldNames
from stream_ftrl.training.leaks import Leak, LeakWatch

_RUN = 200  # rows in a row, so that a request's rows stay together
_MOST_ROWS, _MOST_CELLS = 4 * PROFILED, 10**6


class TableSample(NamedTuple):
    data: Any
    name: str
    size: int
    label: str
    settings: Settings
    """With the columns of the id, the time and the request, and the path of the features."""
    timed: bool
    rows: list[Flat]
    """Events with every other column, from all over the table."""
    numbers: dict[str, Numbers]
    """By path."""


class TableFindings(NamedTuple):
    usable: int
    clicked: int
    malformed: list[tuple[int, str]]
    absent: list[str]
    leaks: list[Leak]
    problems: list[str]


def sample_table(
    settings: Settings,
    data: Any,
    label: str | None,
    time: str | None,
    request: str | None,
    guess: bool,
) -> TableSample:
    """Without `guess`, only the label is looked for, and the rest is as in `fit`."""
    given = {key: name for key, name in (("time", time), ("request_id", request)) if name}
    events = settings.impressions.model_copy(update=given)
    with closing(SqlTable(data)) as table:
        name, size = table.name, table.rows("SELECT count(*) FROM source")[0][0]
        if not size:
            raise SettingsError(f"{name} has no rows")
        label = label or table_columns.find_label(table)
        spread = table_columns.spread_rows(table, size)
        if guess:
            events = table_columns.with_time(events, spread, bool(time))
            events = events.model_copy(update={"id": table_columns.find_id(table, events)})
        own = {label, events.time, events.request_id, *events.id_parts}
        others = [column for column in table.cells if column not in own]
        numbers = table_columns.whole_columns(table, others, spread)
        wanted = min(_MOST_ROWS, _MOST_CELLS // len(table.cells))

    path = events.features if "features" in events.model_fields_set else WHOLE_EVENT
    everything = {
        "impressions": events.model_copy(update={"features": path}),
        "features": table_columns.readings(numbers, spread) | {ALL_OTHERS: FeatureSettings()},
        "metrics": MetricsSettings(),
    }
    batches = _examples(settings.model_copy(update=everything), data, label, time, request)
    rows = _runs(batches, -(-size // wanted), events.request_id)
    if not rows:
        raise SettingsError(f"impressions.where leaves out every row of {name}")
    if path == WHOLE_EVENT:
        events = events.model_copy(update={"features": features_path(rows, events)})
    else:
        numbers = {f"{path}.{column}": found for column, found in numbers.items()}
    settings = settings.model_copy(update={"impressions": events})
    timed = any(row[TIMESTAMP] for row in rows)
    return TableSample(data, name, size, label, settings, timed, rows, numbers)


def examine_table(settings: Settings, sample: TableSample) -> TableFindings:
    """Of every row, since `fit` refuses a leak wherever it shows."""
    spec = FeatureSpec.of(settings)
    hasher, names = Hasher(spec), FieldNames(Hasher(spec), spec.listed)
    watch, leaks = LeakWatch(settings, names.of), dict[str, Leak]()
    present, counts, causes = set[int](), Counter[int](), dict[int, str]()
    clicked = 0
    for examples in _examples(settings, sample.data, sample.label):
        features, faults = hasher.hash(examples.values)
        for fault, first, count in zip(*np.unique(faults, True, False, True), strict=True):
            counts[fault] += int(count)
            if fault and fault not in causes:
                causes[fault] = explain_fault(Fault(fault), examples.values.item(first), spec)
        sound = examples.take(faults == 0)
        names.observe(sound.values, features)
        present.update(np.unique(features.fields).tolist())
        clicked += int(sound.labels.sum())
        rows = LabelledRows.unlabelled(features)
        watch.add(rows._replace(labels=sound.labels, weights=sound.weights))
        leaks |= {leak.name: leak for leak in watch.leaks() if leak.sure}
    malformed = sorted(((counts[fault], cause) for fault, cause in causes.items()), reverse=True)
    absent = [name for name in spec.listed if field_id(name) not in present]
    problems = [leak.problem for leak in leaks.values()]
    if counts[0] < counts.total() / 2:
        problems.append(f"most rows are malformed under these settings, as {malformed[0][1]}")
    elif absent:
        problems.append(never_occur(absent, spec, sample.rows))
    if counts[0] and clicked in (0, counts[0]):
        problems.append(f"every row has the same label in {sample.label!r}")
    return TableFindings(counts[0], clicked, malformed, absent, list(leaks.values()), problems)


def _examples(
    settings: Settings, data: Any, label: str, time: str | None = None, request: str | None = None
) -> Iterator[Examples]:
    unsampled = settings.model_copy(update={"sampling": SamplingSettings(negative_rate=1)})
    with closing(table_feed(unsampled, data, label, time, request)) as feed:
        yield from iter(feed.next, None)


def _runs(batches: Iterator[Examples], every: int, request: str | None) -> list[Flat]:
    rows: list[Flat] = []
    seen = 0
    for examples in batches:
        places = seen + np.arange(examples.size)
        seen += examples.size
        kept = examples.take(places // _RUN % every == 0)
        # Rows that are alike are all wanted, so each gets a key of its own.
        keys = Blobs.of([b"%d" % number for number in kept.offsets])
        for row in flat_rows(Records.of(kept.values)._replace(keys=keys)):
            at = row[RECORD]
            del row[KEY]
            if request and kept.requests[at] != NO_REQUEST:
                row[request] = f"request {kept.requests[at]}"
            rows.append(row | {RECORD: len(rows), TIMESTAMP: int(kept.clocks[at])})
    return with_sole_elements(rows)
