"""What a pass leaves: its report, and its predictions as a file or as columns for a notebook."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Floats, Ints, Records
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.gathering import copied
from stream_ftrl.events.names import Names
from stream_ftrl.metrics.sample import FIGURES, Estimate
from stream_ftrl.metrics.status import Status
from stream_ftrl.trainer.learner import LearntBatch


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse an output file before the work that would fill it is done."""
    taken, made = [path for path in inputs if path and path.exists()], []
    try:
        for path in filter(None, outputs):
            if path.is_char_device() or path.is_fifo():
                continue
            existed = path.exists()
            path.open("ab").close()  # only trying tells: `os.access` says yes to root
            made += [] if existed else [path.resolve()]
            if any(map(path.samefile, taken)):
                raise SettingsError(
                    f"cannot write {path}: the command uses that file for something else"
                )
            taken.append(path)
    except OSError as error:
        raise SettingsError(
            f"cannot write {path}: it is not a file in a writable directory ({error.strerror})"
        ) from None
    finally:
        for path in made:
            path.unlink()


_TYPES = {
    "row": "i8",
    "impression_id": "O",
    "time": "datetime64[ms]",
    "label": "i1",
    "weight": "f4",
    "prediction": "f4",
    "served_prediction": "f4",
}


class _Line(msgspec.Struct):
    row: int | msgspec.UnsetType
    impression_id: msgspec.Raw
    label: int
    weight: float
    prediction: float
    served_prediction: float | msgspec.UnsetType


class _WaitingLines(NamedTuple):
    """A batch that is not all learnt yet."""

    rows: Ints
    ids: bytes
    """A JSON array."""
    labels: Bools
    weights: Floats
    served: Floats


class PredictionLines:
    """Writes a line of JSON for each example, once it has its progressive prediction."""

    def __init__(self, settings: Settings, file: BinaryIO, served: bool, is_table: bool) -> None:
        self._decoder = Decoder(settings.impressions)
        self._file = file
        self._served = served
        self._is_table = is_table
        self._waiting = deque[_WaitingLines]()
        self._progressive = np.zeros(0, np.float32)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        self._waiting.append(
            _WaitingLines(
                learnt.offsets, ids, learnt.labels, learnt.weights, batch.without_position
            )
        )
        known = np.append(self._progressive, batch.progressive)
        while self._waiting and (size := len(self._waiting[0].rows)) <= len(known):
            self._write(self._waiting.popleft(), known[:size])
            known = known[size:]
        self._progressive = known

    def _write(self, waiting: _WaitingLines, progressive: Floats) -> None:
        left_out = repeat(msgspec.UNSET)
        lines = map(
            _Line,
            waiting.rows.tolist() if self._is_table else left_out,
            msgspec.json.decode(waiting.ids, type=list[msgspec.Raw]),
            waiting.labels.astype(np.int8).tolist(),
            waiting.weights.tolist(),
            progressive.tolist(),
            waiting.served.tolist() if self._served else left_out,
        )
        self._file.write(msgspec.json.Encoder().encode_lines(lines))


class PredictionColumns:
    """Keeps the predictions of a pass in memory. Ids stay bytes until the columns are asked for."""

    def __init__(self, settings: Settings) -> None:
        self._decoder = Decoder(settings.impressions)
        self._names = Names(FeatureSpec.of(settings))
        self._slices = {
            f"features.{name}" if name in _TYPES else name: name for name in settings.metrics.slices
        }
        self._ids: list[list[Blobs]] = []
        self._parts: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        texts = self._decoder.id_texts(learnt.keys, learnt.values)
        self._ids.append([copied(Records.of(part)).values for part in texts])
        own: dict[str, NDArray[Any]] = {
            "row": learnt.offsets,
            "time": learnt.watermarks,
            "label": learnt.labels,
            "weight": learnt.weights,
            "prediction": batch.progressive,
            "served_prediction": batch.without_position,
        }
        for name, column in own.items():
            self._parts[name].append(column.astype(_TYPES[name]))
        for heading, name in self._slices.items():
            self._parts[heading].append(self._names.column(name, learnt.values, batch.features))

    def columns(self, is_table: bool, timed: bool, served: bool) -> dict[str, NDArray[Any]]:
        """Return the columns: a table's in the order of its rows, and a log's as it was learnt."""
        parts = self._parts | {"impression_id": [self._id_column()]}
        order = np.argsort(np.concatenate(parts["row"])) if is_table else slice(None)
        known = {"row": is_table, "time": timed, "served_prediction": served}
        names = [name for name in _TYPES if known.get(name, True)]
        return {name: np.concatenate(parts[name])[order] for name in (*names, *self._slices)}

    def _id_column(self) -> NDArray[Any]:
        as_json = (msgspec.json.encode(self._decoder.ids_of(texts)) for texts in self._ids)
        ids = np.fromiter(chain.from_iterable(map(msgspec.json.decode, as_json)), object)
        if set(map(type, ids)) == {int}:  # Polars cannot join on objects
            for kind in np.int64, np.uint64:
                with suppress(OverflowError):
                    return ids.astype(kind)
        return ids


def report(status: Status, digest: str) -> dict[str, Any]:
    """Return what `--report` writes."""
    assert status.join and status.model and status.quality
    extras: dict[str, Any] = {}
    if status.logged:
        qualities, difference = status.logged
        both = {
            name: _figures(each, "examples", "log_loss", "calibration")
            for name, each in qualities.items()
        }
        both["ours"] |= _figures(difference, *difference._fields)
        extras["logged_prediction"] = both
    if status.experiment:
        whole = status.experiment._asdict()
        extras["arms"] = {name: arm._asdict() for name, arm in whole.pop("arms").items()}
        extras["experiment"] = whole
    if status.join.confirmations:
        extras["confirmations"] = status.join.confirmations
        extras["clicked_unconfirmed"] = status.join.clicked_unconfirmed
    if status.slices:
        names = "impressions", "clicks", "log_loss", "calibration"
        extras["slices"] = {
            field: {value: _figures(each, *names) for value, each in values.items()}
            for field, values in status.slices.items()
        }
    return {
        **(_served(status.served) if status.served else {}),
        "impressions": status.join.impressions,
        "clicks": status.join.clicks,
        **_figures(status.quality, *FIGURES),
        "features": status.model.features,
        "nonzero_weights": status.model.nonzero_weights,
        "model_digest": digest,
        "field_importance": status.importance,
        **extras,
    }


def _served(served: Estimate) -> dict[str, Any]:
    """Return the report's keys for what was served."""
    figures = _figures(served.quality, *FIGURES)
    return {
        **{f"served_{name}": figure for name, figure in figures.items()},
        "served_examples": served.examples,
        "served_judged": served.quality.examples,
        "served_intervals": {
            name: list(bounds) if all(map(math.isfinite, bounds)) else None
            for name, bounds in served.intervals.items()
        },
    }


def _figures(source: object, *names: str) -> dict[str, Any]:
    """Return these attributes, with None for what JSON cannot hold."""
    values = {name: getattr(source, name) for name in names}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
