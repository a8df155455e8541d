"""Takes a sample of a table, finds its label, time and id, and reads it as `fit` would."""

import re
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stream_ftrl.batches import Examples, Records
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings, ImpressionSettings
from stream_ftrl.config.settings import MetricsSettings, SamplingSettings, Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.tables.columns import blobs_of, json_of, objects
from stream_ftrl.tables.feed import TableFeed
from stream_ftrl.tables.labelled import labels_of
from stream_ftrl.tables.layout import NUMBER, find
from stream_ftrl.tables.survey import by_cell, has_fractions
from stream_ftrl.tables.table import Table
from stream_ftrl.tools.check.fields import Field, Fields, profile, rows_of
from stream_ftrl.tools.check.findings import Learnt
from stream_ftrl.tools.check.times import find_times
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, mentions, words
from stream_ftrl.tools.inputs import refuse_history

_MOST_ROWS = 100_000
_MOST_CELLS = 2_500_000
_GLANCED = 1000  # rows, for the columns' forms
_NUMERIC = re.compile(r"(?i)[-+\d\s.,'\u2019e]*|#?n/?a|<na>|none|null|nan")
_PRINTED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)


class TableSample(NamedTuple):
    """Rows of a table, as they are stored and as examples."""

    table: Table
    label: str
    settings: Settings
    """With the columns of the id, the time and the request."""
    examples: list[Examples]
    """With every column that may be a feature."""

    @property
    def timed(self) -> bool:
        return any(batch.watermarks.any() for batch in self.examples)

    def profile(self) -> Fields:
        """Return the fields of some rows. The id that `fit` makes up is none."""
        fields = profile(self.examples)
        for path in set(self.settings.impressions.id_parts) - set(self.table.columns):
            fields.pop(path, None)
        return fields


def sample_table(
    settings: Settings,
    data: Any,
    label: str | None,
    time: str | None,
    request: str | None,
    guess: bool,
) -> TableSample:
    """Return runs of rows from all over a table. With `guess`, look for its time and id too."""
    try:
        table, label = _with_label(Table(data, skims=True), label)
    except StreamFtrlError:
        # Only the whole table shows which line is bad, or that a label never occurs.
        table, label = _with_label(Table(data), label)
    given = {key: name for key, name in (("time", time), ("request_id", request)) if name}
    events = settings.impressions.model_copy(update=given)
    cells = _glance(table)
    if guess:
        events = _with_id(_with_time(events, cells, bool(time)), table)
    settings = settings.model_copy(update={"impressions": events})

    own = {label, events.time, events.request_id, *events.id_parts}
    entries = (_entry(table, cells[name]) for name in table.columns if name in cells.keys() - own)
    is_listed = any(f.kind != "ignore" for n, f in settings.features.items() if n != ALL_OTHERS)
    path = events.features if is_listed or "features" in events.model_fields_set else WHOLE_EVENT
    everything = {
        "impressions": events.model_copy(update={"features": path}),
        "features": dict(filter(None, entries)) | {ALL_OTHERS: FeatureSettings()},
        "metrics": MetricsSettings(),
    }
    examples = _examples(settings.model_copy(update=everything), table, label, time, request)
    if not examples:
        raise SettingsError(f"impressions.where leaves out every row of {table.name}")
    sample = TableSample(table, label, settings, examples)
    if not sample.timed:
        refuse_history([FeatureSpec.of(settings)], table.name)
    return sample


def examine_table(settings: Settings, sample: TableSample) -> Learnt:
    """Read the sample under these settings."""
    return Learnt(settings, _examples(settings, sample.table, sample.label))


def _examples(
    settings: Settings,
    table: Table,
    label: str,
    time: str | None = None,
    request: str | None = None,
) -> list[Examples]:
    unsampled = settings.model_copy(update={"sampling": SamplingSettings(negative_rate=1)})
    roles = {"label": label, "time": time, "request": request}
    given = {role: name for role, name in roles.items() if name}
    with closing(TableFeed(unsampled, table, given, [FeatureSpec.of(settings)])) as feed:
        return list(iter(feed.next, None))


def _with_label(table: Table, label: str | None) -> tuple[Table, str]:
    """Thin a table out, and return it with the column that has both labels and is named as one."""
    table.thin_out(min(_MOST_ROWS, _MOST_CELLS // len(table.columns)))
    label = label and (find(table, label, WHOLE_EVENT) or label)
    if not (batches := list(table.batches([label] if label else table.columns))):
        raise SettingsError(f"{table.name} has no rows")

    def labels(name: str) -> set[int]:
        return set(np.unique(np.concatenate([labels_of(each[name]) for each in batches])).tolist())

    if label and labels(label) in ({0}, {1}):
        raise StreamFtrlError(f"every row has the same label in {label!r}.")
    named = (name for name in table.columns if means(words(name), Word.LABEL))
    plain = [label] if label else [name for name in named if labels(name) == {0, 1}]
    if len(plain) == 1:
        return table, plain[0]
    choices = plain or [name for name in table.columns if labels(name) == {0, 1}]
    known = f"These have only 0 and 1: {', '.join(map(repr, choices[:30]))}."
    raise SettingsError(
        f"say which column of {table.name} is the label, with --label. "
        + (known if choices else f"None has just 0 and 1. {table.describe_columns()}")
    )


def _glance(table: Table) -> Fields:
    """Return some rows from all over a table, with each cell read by itself."""
    batches = list(table.batches(table.columns))
    sizes = [len(batch[table.columns[0]].values) for batch in batches]
    events = []
    for batch, size in zip(batches, sizes, strict=True):
        rows = np.arange(0, size, sum(sizes) // _GLANCED + 1)
        events.append(
            objects({n: by_cell(each.take(rows)) for n, each in batch.items()}, len(rows))
        )
    return Fields(list(rows_of(Records.of(blobs_of(pa.concat_arrays(events))))))


def _with_time(events: ImpressionSettings, cells: Fields, is_given: bool) -> ImpressionSettings:
    """Return the settings with the column of the time, and the pattern that events need."""

    def is_plain(field: Field) -> bool:
        # Not `signup_date`: a wrong time would put the rows in a wrong order.
        return field.path == events.time or (not is_given and means(field.name, Word.SHOWN_TIME))

    found = find_times(cells, events, is_plain)
    return events.model_copy(update=found.settings) if found else events


def _with_id(events: ImpressionSettings, table: Table) -> ImpressionSettings:
    """Return the settings with a column that is named as an id is, if no value repeats."""
    if "id" in events.model_fields_set or events.id in table.columns:
        return events
    for name in sorted(table.columns, key=len, reverse=True):
        if means(words(name), Word.EVENT_ID):
            ids = pa.chunked_array(json_of(by_cell(each[name])) for each in table.batches([name]))
            if len(ids.drop_null().unique()) == len(ids):
                return events.model_copy(update={"id": name})
    return events


def _entry(table: Table, field: Field) -> tuple[str, FeatureSettings] | None:
    """Return how to read a column whose text a live event would have as a number or an array."""
    name = field.path
    if str in field.types and all(map(_PRINTED.fullmatch, field.texts)):
        if any(re.fullmatch(r".[-+\d\s,.eE]*\.[-+\d\s,.eE]*.", text) for text in field.texts):
            return f"{name} squared", FeatureSettings(kind="dot", of=(name, name))
        # A range such as [18-24] is a category.
        has_items = any(re.search(r"""[,'"]|\d +-?\d""", text) for text in field.texts)
        return (name, FeatureSettings(kind="list")) if has_items else None
    is_code = ends_with(field.name, Word.ID, Word.VERSION)
    if is_code or field.types == {int} or not all(map(_NUMERIC.fullmatch, field.texts)):
        return None
    return (name, NUMBER) if has_fractions(table, name, mentions(field.name, Word.AMOUNT)) else None
