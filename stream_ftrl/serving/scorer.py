"""Predictions from published weights: `Scorer` for the ad server, and `score_lines` for files."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Hashes, Records
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.serving.effects import effects
from stream_ftrl.serving.ranking import Ranking
from stream_ftrl.serving.reading.requests import Event, as_rows, as_table_or_list, only_row
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.serving.source import FollowingSource, ModelSource
from stream_ftrl.snapshots.weights.file import Version, read_weights, write_version
from stream_ftrl.sources.files import LineSource

_ONE_START = np.zeros(1, np.int64)


class Scorer:
    """Predicts clicks for impressions, given as dicts or as JSON.

    Make one with `load` or `follow`. Any number of threads may call it, and each call uses one
    version of the weights from start to end. A malformed event raises `StreamFtrlError`.
    """

    def __init__(self, _source: ModelSource | Version, /) -> None:
        self._source = ModelSource(_source) if isinstance(_source, Version) else _source

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save`, `snapshots export` or `replay --weights-out`."""
        return cls(read_weights(Path(path)))

    @classmethod
    def follow(cls, topic: str, kafka: Mapping[str, Any], *, timeout: float = 60.0) -> Self:
        """Wait up to `timeout` seconds for a version, then follow the topic in the background.

        `kafka` holds librdkafka properties. While Kafka is away, the last version stays in use.
        """
        return cls(FollowingSource(topic, kafka, timeout))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights in use to a file, which `load`, `serve` and the Java scorer read."""
        model = self._source.model
        write_version(Path(path), Version(model.header, model.weights))

    @property
    def version(self) -> int:
        """The number under which the weights were published, or 0 if they never were."""
        return self._source.model.header.version

    @property
    def age(self) -> float:
        """Seconds since the weights were published or exported."""
        return self._source.age

    def predict(self, event: Event) -> float:
        """The chance of a click."""
        model = self._source.model
        return float(_predict(model, _one_item(model, event), "the event")[0])

    def predict_batch(self, events: Iterable[Event] | Any) -> NDArray[np.float64]:
        """The chance of a click for each event, in order. A slate gives one for each item.

        It also takes a table of pandas, Polars or Arrow, whose columns are the features.
        """
        model = self._source.model
        return _predict(model, *_batch(model, events))

    def rank(self, context: Event, candidates: Iterable[Event] | None = None) -> Ranking:
        """The chance of a click for each candidate, merged over the context object by object.

        It is an array, with NaN for a bad candidate, whose reason is in its `errors`. Without
        candidates, the context is a slate as it is logged. The candidates may be a table, and the
        context one row of a table.
        """
        model = self._source.model
        if candidates is None:
            if (frame := as_rows(context)) is not None:
                return model.score_items(_rows(model, frame)).ranking()
            return model.score_logged(model.reader.one(context)).ranking()
        events, errors = model.reader.request(context, candidates)
        scores = model.score(Scanned.of(events))
        scores.errors.update(errors)
        return scores.ranking()

    def explain(self, event: Event) -> dict[str, Any]:
        """The terms whose sum is the logit: `bias`, and by name those of `fields` and `pairs`."""
        model = self._source.model
        item = _one_item(model, event)
        _predict(model, item, "the event")
        return model.explain(item.item(0))

    def effects(self, table: Iterable[Event] | Any) -> dict[str, NDArray[Any]]:
        """What was learnt of each value in a table or in events, as columns for a data frame.

        They are `field`, `value`, `count` and `effect`. An effect is how much higher the table's
        mean logit would be if every row had that value, and not the field's average one.
        """
        model = self._source.model
        items, name = _batch(model, table)
        _predict(model, items, name)
        return effects(model.header, model.weights, items)

    def to_csr(self) -> tuple[Hashes, Any]:
        """Feature keys, ascending, and a SciPy CSR array with a row for each.

        Column 0 is the linear weight, and the others are the factors. Needs the `scipy` extra.
        """
        from scipy.sparse import coo_array

        linear, factors, corrections, *_ = self._source.model.weights.tables
        width = factors.values.shape[1]
        owners = np.concatenate([factors.keys.repeat(width), linear.keys, corrections.keys])
        keys, rows = np.unique(owners, return_inverse=True)
        columns = np.zeros(len(rows), np.int64)
        columns[: factors.values.size] = np.tile(np.arange(1, width + 1), len(factors.keys))
        # SciPy sums the entries of one cell: a linear weight and its correction.
        values = np.concatenate([part.values.ravel() for part in (factors, linear, corrections)])
        return keys, coo_array((values, (rows, columns)), shape=(len(keys), width + 1)).tocsr()

    def close(self) -> None:
        """Stop following. The last version can still be used."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def score_lines(source: ModelSource, lines: LineSource, out: BinaryIO, explain: bool) -> int:
    """Write one line of JSON for each impression, and return how many were malformed."""
    malformed, encoder = 0, msgspec.json.Encoder()
    while not lines.exhausted.all():
        model = source.model  # one version for the whole batch
        given = lines.read()
        records, parse_errors = model.items(given)
        predictions, unhashed = model.predict(records.values.take(parse_errors == 0))
        parse_errors[parse_errors == 0] = unhashed
        valid = iter(predictions[unhashed == 0].tolist())
        ids = model.ids(records)
        if None in ids and not model.spec.each:  # a flat row's id has gone among its features
            ids = [
                logged if own is None else own
                for own, logged in zip(model.ids(given), ids, strict=True)
            ]
        results = []
        for row, parse_error in enumerate(parse_errors.tolist()):
            result: dict[str, Any] = {"impression_id": ids[row], "prediction": None}
            if parse_error:
                cause = model.cause(parse_error, records.values.item(row))
                result["error"] = f"line {records.offsets[row]}: {cause}"
            else:
                result["prediction"] = next(valid)
                result |= model.explain(records.values.item(row)) if explain else {}
            results.append(result)
        out.write(encoder.encode_lines(results))
        out.flush()
        malformed += int(np.count_nonzero(parse_errors))
    return malformed


def source_of(scorer: Scorer) -> ModelSource:
    return scorer._source


def _batch(model: ServedModel, events: Iterable[Event] | Any) -> tuple[Blobs, str]:
    """Return the items of a table or of events, and what a message calls one of them."""
    if not isinstance(given := as_table_or_list(events, [model.spec]), list):
        return _rows(model, given), "row {}"
    texts, errors = model.reader.many(given)
    for index, cause in errors.items():
        raise StreamFtrlError(f"cannot score event {index}: {cause}.")
    return _items(model, texts), "event {}"


def _items(model: ServedModel, events: Blobs) -> Blobs:
    if not model.spec.each:
        return model.as_logged.events(events)
    records, parse_errors = model.items(Records.of(events))
    if ParseError.TOO_MANY_ITEMS in parse_errors:
        raise StreamFtrlError(f"cannot score the event: {ParseError.TOO_MANY_ITEMS.cause}.")
    return records.values.take(parse_errors == 0)


def _rows(model: ServedModel, frame: Any) -> Blobs:
    from stream_ftrl.tables.layout import table_events  # dicts need no PyArrow

    needed = [name for name in model.spec.inputs if not model.header.is_position(name)]
    return model.as_logged.events(table_events(frame, model.spec, needed))


def _one_item(model: ServedModel, event: Event) -> Blobs:
    if (frame := as_rows(event)) is not None:
        return Blobs.of([only_row(_rows(model, frame))])
    text = model.reader.one(event)
    events = Blobs(np.frombuffer(text, np.uint8), _ONE_START, np.array([len(text)]))
    if (items := _items(model, events)).size != 1:
        raise StreamFtrlError(f"the event is a slate of {items.size} items: use predict_batch.")
    return items


def _predict(model: ServedModel, events: Blobs, name: str) -> NDArray[np.float64]:
    predictions, parse_errors = model.predict(events)
    if np.count_nonzero(parse_errors):
        row = int(np.flatnonzero(parse_errors)[0])
        cause = model.cause(parse_errors[row], events.item(row))
        raise StreamFtrlError(f"cannot score {name.format(row)}: {cause}.")
    return predictions
