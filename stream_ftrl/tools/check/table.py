"""Reads a table as `fit` would: for a sample of its events, and for what is wrong."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stream_ftrl.batches import NO_REQUEST, Blobs, Examples, Records
from stream_ftrl.config.events import (
    KEY,
    TIMESTAMP,
    WHOLE_EVENT,
    FeatureSettings,
    ImpressionSettings,
)
from stream_ftrl.config.settings import MetricsSettings, SamplingSettings, Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id
from stream_ftrl.events.parse_errors import MAX_NUMBER, ParseError
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.tables.columns import Column, Kind, blobs_of, json_of, matches, objects
from stream_ftrl.tables.feed import table_feed
from stream_ftrl.tables.labelled import labels_of
from stream_ftrl.tables.layout import NUMBER
from stream_ftrl.tables.survey import Form, Survey, by_cell, floats_of
from stream_ftrl.tables.table import Table
from stream_ftrl.tools.check.features import features_path, is_amount, is_id
from stream_ftrl.tools.check.fields import (
    RECORD,
    Flat,
    columns,
    find_time,
    flat_rows,
    named,
    with_sole_elements,
    words,
)
from stream_ftrl.tools.check.findings import PROFILED, never_occur
from stream_ftrl.tools.inputs import refuse_history
from stream_ftrl.trainer.featurizer import Featurizer
from stream_ftrl.trainer.leaks import Leak, LeakWatch

_LABEL = r"((is|was|has) )?(click(ed)?|clk|label|target|y)"
_ID = r"((imp|impression|event) )?(id|uuid)|impid"
# Not `signup_date`: a wrong time would put the rows in a wrong order.
_TIME = (
    r"((event|imp|impression|shown|served|request|log|created) )?"
    r"(time|time ?stamp|date ?time|ts|at|date)( (utc|ms|millis|micros))?"
)
_PRINTED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_NUMERIC = re.compile(r"(?i)[-+\d\s.,'\u2019e]*|#?n/?a|<na>|none|null|nan")
_LIST = FeatureSettings(kind="list")
_VECTOR = FeatureSettings(kind="dot", of=("", ""))
_SPREAD = 2000  # rows


class Numbers(NamedTuple):
    """Of a whole column."""

    only: bool
    fractions: bool


def find_label(table: Table) -> str:
    """The one column that has nothing but labels, and is named as a label is."""
    plain = _with_only_labels(table, [name for name in table.columns if _is_called(name, _LABEL)])
    if len(plain) == 1:
        return plain[0]
    choices = plain or _with_only_labels(table, list(table.columns))
    known = f"These have only 0 and 1: {', '.join(map(repr, choices[:30]))}."
    raise SettingsError(
        f"say which column of {table.name} is the label, with --label. "
        + (known if choices else f"None has just 0 and 1. {table.describe_columns()}")
    )


def _with_only_labels(table: Table, names: list[str]) -> list[str]:
    """Return those of these columns that have both labels, and nothing else."""
    seen = {name: set[int]() for name in names}
    for batch in table.batches(names) if names else ():
        for name in names:
            if seen[name] <= {0, 1}:
                seen[name].update(np.unique(labels_of(batch[name])).tolist())
    return [name for name in names if seen[name] == {0, 1}]


def find_id(table: Table, events: ImpressionSettings) -> str | tuple[str, ...]:
    if "id" in events.model_fields_set or events.id in table.columns:
        return events.id
    for name in sorted(table.columns, key=len, reverse=True):
        if _is_called(name, _ID):
            ids = pa.chunked_array(json_of(by_cell(each[name])) for each in table.batches([name]))
            if len(ids.drop_null().unique()) == len(ids):
                return name
    return events.id


def spread_rows(table: Table) -> tuple[list[Flat], int]:
    """Return rows from all over the table, with every cell as a category, and how many it has."""
    rng = np.random.default_rng(0)
    drawn: list[tuple[float, bytes]] = []
    size = 0
    for batch in table.batches(table.columns):
        draws = rng.random(len(batch[table.columns[0]].values))
        size += len(draws)
        rows = np.flatnonzero(draws * size < _SPREAD)
        cells = {name: by_cell(column.take(rows)) for name, column in batch.items()}
        events = blobs_of(objects(cells, len(rows)))
        drawn += zip(draws[rows].tolist(), map(events.item, range(len(rows))), strict=True)
        drawn = [(draw, event) for draw, event in drawn if draw * size < _SPREAD]
    return flat_rows(Records.of(Blobs.of([event for _, event in drawn]))), size


def with_time(events: ImpressionSettings, rows: list[Flat], given: bool) -> ImpressionSettings:
    """With the column of the time, unless that is `given`, and the pattern that events need."""
    paths = {events.time} | {p for p in columns(rows) if not given and _is_called(p, _TIME)}
    times = [{p: v for p, v in row.items() if p in paths or p[0] == "$"} for row in rows]
    if not (found := find_time(times, events)) or found.path not in paths:
        return events
    pattern = None if found.rival else found.pattern
    return events.model_copy(update={"time": found.path, "time_format": pattern})


def whole_columns(table: Table, names: list[str], rows: list[Flat]) -> dict[str, Numbers]:
    """One word in a million rows makes a column a category, and one fraction makes it a number."""
    sampled = columns(rows)
    # Most columns of text show it in the sample, and need not be read to the end.
    undecided = [
        name
        for name in names
        if not (is_id(name) or named(name, "version"))
        and all(_NUMERIC.fullmatch(str(value)) for value in sampled.get(name, ()))
    ]
    survey = Survey(table, dict.fromkeys(undecided, NUMBER)).complete()
    found: dict[str, list[Numbers]] = {name: [] for name in names}
    for batch in table.batches(undecided) if undecided else ():
        for name in undecided:
            found[name] += _numbers(survey, name, batch[name])
    return {
        name: Numbers(
            only=bool(parts) and all(part.only for part in parts),
            fractions=any(part.fractions for part in parts),
        )
        for name, parts in found.items()
    }


def _numbers(survey: Survey, name: str, column: Column) -> list[Numbers]:
    """Return what a batch of a column holds, unless all of it is absent."""
    text = [Numbers(only=False, fractions=False)]
    if column.kind == Kind.CELLS:
        try:
            # No program prints both 1.10 and 1.2 for numbers, so these are versions.
            are_versions = Form.END_ZERO in survey.forms(name) and not is_amount(name)
        except SettingsError:  # what could be either of two numbers stays text
            return text
        if are_versions or matches(column.values, r"0\d+").true_count:  # or codes
            return text
        column = survey.column(name, column)
    texts = json_of(column).drop_null()
    values = floats_of(Column(texts))
    only = (np.abs(values) <= MAX_NUMBER).all()
    return [Numbers(bool(only), bool((values % 1 > 0).any()))] if len(values) else []


def readings(numbers: dict[str, Numbers], rows: list[Flat]) -> dict[str, FeatureSettings]:
    """Entries for the columns whose text a live event would have as a number or an array."""
    fields = {
        name: NUMBER
        for name, found in numbers.items()
        if found.only and (found.fractions or is_amount(name))
    }
    for name, values in columns(rows).items():
        printed = all(isinstance(value, str) and _PRINTED.fullmatch(value) for value in values)
        # A range such as [18-24] is a category.
        if (
            name in numbers
            and printed
            and any(re.search(r"""[,'"]|\d\.? +-?\d""", v) for v in values)
        ):
            if any(re.fullmatch(r".[-+\d\s,.eE]*\.[-+\d\s,.eE]*.", value) for value in values):
                fields[f"{name} squared"] = _VECTOR.model_copy(update={"of": (name, name)})
            else:
                fields[name] = _LIST
    return fields


def _is_called(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(words(name.replace(".", "_")))))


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
    table = Table(data)
    name = table.name
    spread, size = spread_rows(table)
    if not size:
        raise SettingsError(f"{name} has no rows")
    label = label or find_label(table)
    if guess:
        events = with_time(events, spread, bool(time))
        events = events.model_copy(update={"id": find_id(table, events)})
    own = {label, events.time, events.request_id, *events.id_parts}
    numbers = whole_columns(
        table, [column for column in table.columns if column not in own], spread
    )
    wanted = min(_MOST_ROWS, _MOST_CELLS // len(table.columns))

    path = events.features if "features" in events.model_fields_set else WHOLE_EVENT
    everything = {
        "impressions": events.model_copy(update={"features": path}),
        "features": readings(numbers, spread) | {ALL_OTHERS: FeatureSettings()},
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
    if not timed:
        refuse_history([FeatureSpec.of(settings)], name)
    return TableSample(data, name, size, label, settings, timed, rows, numbers)


def examine_table(settings: Settings, sample: TableSample) -> TableFindings:
    """Read every row, since `fit` refuses a leak wherever it shows."""
    featurizer = Featurizer(settings)
    spec = featurizer.spec
    absences = np.array(list(featurizer.absences.values()), np.uint64)
    recent = RecentExamples()
    watch = LeakWatch(settings, featurizer.names.field, recent)
    leaks: dict[str, Leak] = {}
    present, counts, causes = set[int](), Counter[int](), dict[int, str]()
    clicked = 0
    for batch in map(featurizer.hash, _examples(settings, sample.data, sample.label)):
        counts[ParseError.NONE] += batch.examples.size
        for error, first, count in zip(
            *np.unique(batch.parse_errors, True, False, True), strict=True
        ):
            counts[error] += int(count)
            if error not in causes:
                event = batch.rejected.values.item(first)
                causes[error] = explain_parse_error(ParseError(error), event, spec)
        featurizer.names.learn_fields(batch.examples.values, batch.features)
        is_given = ~np.isin(batch.features.keys, absences)
        present.update(np.unique(batch.features.fields[is_given]).tolist())
        clicked += int(batch.examples.labels.sum())
        recent.add(batch.rows)
        leaks |= {leak.name: leak for leak in watch.leaks() if leak.sure}
    malformed = sorted(
        ((counts[parse_error], cause) for parse_error, cause in causes.items()), reverse=True
    )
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
            rows.append(row | {RECORD: len(rows), TIMESTAMP: int(kept.watermarks[at])})
    return with_sole_elements(rows)
