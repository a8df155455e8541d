"""A labelled CSV log as the two streams that it came from. Click delays are simulated."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Ints
from stream_ftrl.config.events import ClickSettings
from stream_ftrl.config.join import JoinSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import MAX_RECORD_BYTES, Fault
from stream_ftrl.simulate.messages import Messages

_ROWS = 8192
_LABELS = {
    "1": True,
    "1.0": True,
    "true": True,
    "0": False,
    "0.0": False,
    "-1": False,
    "false": False,
}


class Columns(NamedTuple):
    label: str
    id: str | None
    time: str | None


class CsvBatch(NamedTuple):
    impressions: Messages
    clicks: Messages


class LabelledCsv:
    """Reads the whole file once when it is made, so that a bad one is refused before any write."""

    def __init__(
        self, path: Path, columns: Columns, join: JoinSettings, rate: float, now: int
    ) -> None:
        self._path, self._columns, self._join, self._rate = path, columns, join, rate
        self._start = 0
        count = sum(rows.impressions.size for rows in self)
        # Without a time column, the last row's window has just closed.
        self._start = now - join.window - join.grace - int(count * 1000 / rate)

    def __iter__(self) -> Iterator[CsvBatch]:
        rows, rng, done, latest = self._rows(), np.random.default_rng(0), 0, 0
        coming: list[tuple[int, str]] = []
        label, id_column, time_column = self._columns
        while batch := list(islice(rows, _ROWS)):
            numbers = np.arange(done, done := done + len(batch))
            ids = [row[id_column] if id_column else f"{self._start}-{line}" for line, row in batch]
            times = (
                self._times(batch)
                if time_column
                else self._start + (numbers * 1000 / self._rate).astype(np.int64)
            )
            reached = np.maximum.accumulate(np.maximum(times, latest))
            for late in np.flatnonzero(times < reached - self._join.grace):
                raise self._refusal(batch[late][0], "the time goes back: sort the rows by it")
            latest = int(reached[-1])
            delays = (rng.random(len(batch)) ** 3 * self._join.window).astype(np.int64)
            events = []
            for (_, row), name, time, delay in zip(
                batch, ids, times.tolist(), delays.tolist(), strict=True
            ):
                features = {k: v for k, v in row.items() if k and v and k not in self._columns}
                events.append({"impression_id": name, "timestamp": time, "features": features})
                if _LABELS[row[label].strip().lower()]:
                    coming.append((time + delay, name))
            due, coming = (
                [c for c in coming if c[0] <= latest],
                [c for c in coming if c[0] > latest],
            )
            yield CsvBatch(_messages(events), _clicks(due))
        yield CsvBatch(_messages([]), _clicks(coming))

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        csv.field_size_limit(MAX_RECORD_BYTES)
        opener = gzip.open if self._path.suffix == ".gz" else open
        try:
            with opener(self._path, "rt", encoding="utf-8-sig", newline="") as file:
                reader = csv.reader(file, strict=True, skipinitialspace=True)
                filled = (cells for cells in reader if any(map(str.strip, cells)))
                header = self._checked([name.strip() for name in next(filled, [])])
                for cells in filled:
                    yield reader.line_num, self._row(header, cells, reader.line_num)
        except UnicodeDecodeError:
            raise SettingsError(f"{self._path} is not UTF-8 text: save it as UTF-8") from None
        except csv.Error as error:
            raise self._refusal(reader.line_num, str(error)) from None
        except (OSError, EOFError, zlib.error) as error:
            raise SettingsError(f"cannot read {self._path}: {error}") from None

    def _checked(self, header: list[str]) -> list[str]:
        for name in filter(None, self._columns):
            if name not in header:
                raise SettingsError(
                    f"{self._path} has no column {name!r}. Split at commas, its first line has "
                    f"{', '.join(map(repr, header[:30]))[:600] or 'nothing'}."
                )
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise SettingsError(f"{self._path} has two columns named {repeated[0]!r}")
        return header

    def _row(self, header: list[str], cells: list[str], line: int) -> dict[str, str]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise self._refusal(line, f"it has {len(cells)} cells, and the header {len(header)}")
        row = dict(zip(header, map(str.strip, cells), strict=False))
        if row[self._columns.label].lower() not in _LABELS:
            raise self._refusal(line, f"the label {row[self._columns.label]!r} is not 0 or 1")
        if self._columns.id and not row[self._columns.id]:
            raise self._refusal(line, "the id is empty")
        return row

    def _times(self, batch: list[tuple[int, dict[str, str]]]) -> Ints:
        """Through the decoder, so that a CSV may spell times in all the ways that an event may."""
        column = self._columns.time or ""
        texts = [
            msgspec.json.encode({"impression_id": 1, "timestamp": row[column]}) for _, row in batch
        ]
        records = Messages([b""] * len(texts), texts, np.full(len(texts), NO_TIMESTAMP)).records()
        events = Decoder(ClickSettings()).decode(records)
        for row in np.flatnonzero(events.faults):
            raise self._refusal(batch[row][0], Fault(events.faults[row]).cause)
        return events.times

    def _refusal(self, line: int, cause: str) -> SettingsError:
        return SettingsError(f"{self._path}, line {line}: {cause}")


def _clicks(clicks: list[tuple[int, str]]) -> Messages:
    return _messages([{"impression_id": name, "timestamp": time} for time, name in sorted(clicks)])


def _messages(events: list[dict[str, object]]) -> Messages:
    keys = [str(event["impression_id"]).encode() for event in events]
    times = np.array([event["timestamp"] for event in events], np.int64)
    return Messages(keys, list(map(msgspec.json.encode, events)), times)
