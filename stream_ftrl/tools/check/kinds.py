"""The kinds of event that a source may hold: all of it, or the events with one value of a field."""

from collections import Counter, defaultdict
from functools import cache, cached_property
from itertools import chain, permutations
from typing import Any

import numpy as np

from stream_ftrl.batches import FILTERED, Records, Side
from stream_ftrl.config.events import TIMESTAMP, EventSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.tools.check.fields import RECORD, Field, Fields, Row, rows_of
from stream_ftrl.tools.check.times import Times, find_times, holds_times
from stream_ftrl.tools.check.vocabulary import Word, means, mentions, words

_MOST_VALUES = 300  # values of a field that may be the type
_MOST_KINDS = 12  # that are tried: values of a type, and fields as the type
FEWEST_EVENTS = 10  # that show a kind's shape
_EVENTS = Word.CLICK, Word.IMPRESSION, Word.SEEN, Word.WON, Word.LOST, Word.BID, Word.OUTCOME


class Kind:
    """The events of one source that meet some conditions. `source` is the first side to have it."""

    def __init__(self, where: dict[str, Any], rows: list[Row], source: Side, events: EventSettings):
        self.where = where
        self.rows = rows
        self.source = source
        self.events = events
        self.records = {row[RECORD] for row in rows}
        self.name = words(" ".join(str(each) for each in where.values() if type(each) is not dict))
        self.timed = cache(self._timed)
        self.id_fields = cache(self._id_fields)
        self.split = cache(self._split)

    def __str__(self) -> str:
        return str(self.where)

    def overlaps(self, other: "Kind") -> bool:
        return self.source is other.source and not self.records.isdisjoint(other.records)

    def is_called(self, *meanings: Word) -> bool:
        return mentions(self.name, *meanings)

    @property
    def is_click(self) -> bool:
        """Whether it is called a click, and not a click on a close button."""
        return self.is_called(Word.CLICK) and not self.is_called(Word.GESTURE)

    @property
    def is_typed(self) -> bool:
        """Whether it is known by a value of the type, and not by the lack of one."""
        return all(path in self.rows[0] for path in list(self.where)[-1:])

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.rows)

    @cached_property
    def times(self) -> Times | None:
        return find_times(self.fields, self.events)

    def _timed(self, each: str | None) -> Fields:
        """Return the events that have a time, or the items of their arrays, under that time."""
        if each:
            return self.timed(None).items_of(each)
        pairs = zip(self.rows, self.times.values.tolist() if self.times else (), strict=False)
        return Fields([row | {TIMESTAMP: time} for row, time in pairs if time >= 0])

    def _id_fields(self, each: str | None) -> list[Field]:
        """Return the fields that could be part of an id. A list of one value has it at `[0]`."""
        fields = self.timed(each)
        found = []
        for field in (*fields.values(), fields.key):
            if field.types == {list} and len(field.elements) < 1.05 * len(field.values):
                field = Field(f"{field.path}[0]", [cell and cell[0] for cell in field.cells])
            is_settable = field is fields.key or not field.path.startswith("$")
            if field.presence > 0.5 and field.types <= {str, int} and is_settable:
                found.append(field)
        return [field for field in found if not holds_times(field, fields.times[0])]

    def richness(self, each: str | None) -> int:
        """Count the fields that vary and recur, as features do."""
        fields = self.timed(each)
        varied = (f for f in fields.values() if 1 < len(f.texts) <= 0.8 * len(f.elements))
        return sum(not holds_times(field, fields.times[0]) for field in varied)

    def types(self) -> list[Field]:
        """Return the fields that have few enough values to be a type, the likeliest first."""
        most = min(_MOST_VALUES, len(self.rows) / 2 + 1)
        found = [
            field
            for field in self.fields.values()
            if field.types <= {str, int, bool}
            and (field.presence > 0.2 or means(field.name, Word.TYPE))
            and 1 < len(field.texts) + (field.presence < 1) <= most
        ]

        def merit(field: Field) -> tuple[float, ...]:
            has_clicks = any(mentions(words(text), Word.CLICK) for text in field.texts)
            return means(field.name, Word.TYPE), has_clicks, field.presence, -len(field.texts)

        return sorted(found, key=merit, reverse=True)[:_MOST_KINDS]

    def _split(self, path: str) -> list["Kind"]:
        """Return a kind for each value at a path, and last one for the events that lack it."""
        if path not in self.fields or path in self.where:
            return []
        groups = defaultdict(list)
        for row, text in zip(self.rows, self.fields[path].cell_texts, strict=True):
            groups[text].append(row)
        untyped = groups.pop(None, [])
        kinds = [self._part({path: text}, rows) for text, rows in groups.items()]
        kinds.sort(key=lambda kind: (kind.is_called(*_EVENTS[:2]), len(kind.rows)), reverse=True)
        if not untyped:
            return kinds[:_MOST_KINDS]
        # `not` would also take in types that the sample lacks, so a value of their own is better.
        where: dict[str, Any] = {path: {"not": sorted(map(str, groups))}}
        for other, value in untyped[0].items():
            if (
                type(value) is str
                and [row for row in self.rows if row.get(other) == value] == untyped
            ):
                where = {other: value}
        return [*kinds[:_MOST_KINDS], self._part(where, untyped)]

    def _part(self, where: dict[str, Any], rows: list[Row]) -> "Kind":
        return Kind(self.where | where, rows, self.source, self.events)

    def is_split_by(self, field: Field) -> bool:
        """Return whether a field is plainly the type, by its name or by its kinds' shapes."""
        kinds = [kind for kind in self.split(field.path) if kind.is_typed]
        if means(field.name, Word.TYPE) and any(kind.is_called(*_EVENTS) for kind in kinds):
            return True
        heads = [kind.rows[:100] for kind in kinds if len(kind.rows) >= FEWEST_EVENTS]
        shapes = [(Counter(chain.from_iterable(rows)), len(rows)) for rows in heads]
        return any(
            count == size and path not in others
            for (own, size), (others, _) in permutations(shapes, 2)
            for path, count in own.items()
        )


def whole_source(records: Records, source: Side, events: EventSettings) -> Kind:
    """Return the distinct events that the user's `where` lets through, unless that is none."""
    found = Decoder(events).decode(records, wall_time())
    passed = np.unique(found.record_rows()[found.parse_errors != FILTERED])
    chosen = passed if len(passed) else np.arange(records.size)
    rows: dict[tuple[bytes, bytes], Row] = {}
    for row in rows_of(records.take(chosen)):
        row[RECORD] = number = int(chosen[row[RECORD]])
        rows.setdefault((records.keys.item(number), records.values.item(number)), row)
    whole = Kind(events.where if len(passed) else {}, list(rows.values()), source, events)
    # In a database's change log only a new row is an event, since an update repeats its id.
    for path, field in whole.fields.items():
        if field.name == "op" and set(field.texts) <= set("crudtm") and path not in whole.where:
            inserts = [row for row in whole.rows if row.get(path) in ("c", "r")]
            where = {path: ["c", "r"] if "r" in field.texts else "c"} | whole.where
            return Kind(where, inserts, source, events)
    return whole
