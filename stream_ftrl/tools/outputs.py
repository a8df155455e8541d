"""What a pass leaves: its report, and its predictions as a file or as columns for a notebook."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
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
    "impression_id": "O",
    "time": "datetime64[ms]",
    "label": "i1",
    "weight": "f4",
    "prediction": "f4",
    "served_prediction": "f4",
}


class _Line(msgspec.Struct, omit_defaults=True):
    impression_id: msgspec.Raw
    label: int
    weight: float
    prediction: float
    served_prediction: float | msgspec.UnsetType = msgspec.UNSET


class PredictionLines:
    """An example's line waits for its progressive prediction."""

    def __init__(self, settings: Settings, file: BinaryIO, served: bool) -> None:
        self._decoder, self._file, self._served = Decoder(settings.impressions), file, served
        self._waiting = deque[tuple[bytes, NDArray[Any], Floats, Floats]]()
        self._progressive = np.zeros(0, np.float32)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        self._waiting.append(
            (ids, learnt.labels.astype(np.int8), learnt.weights, batch.without_position)
        )
        known = np.append(self._progressive, batch.progressive)
        while self._waiting and (size := len(self._waiting[0][1])) <= len(known):
            ids, labels, weights, served = self._waiting.popleft()
            columns = [labels, weights, known[:size], served][: 4 if self._served else 3]
            each_id = msgspec.json.decode(ids, type=list[msgspec.Raw])
            lines = map(_Line, each_id, *(column.tolist() for column in columns))
            self._file.write(msgspec.json.Encoder().encode_lines(lines))
            known = known[size:]
        self._progressive = known


class PredictionColumns:
    def __init__(self, settings: Settings) -> None:
        self._decoder = Decoder(settings.impressions)
        self._names = Names(FeatureSpec.of(settings))
        self._slices = {
            f"features.{name}" if name in _TYPES else name: name for name in settings.metrics.slices
        }
        self._parts: defaultdict[str, list[Any]] = defaultdict(list)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.decode(
            msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        )
        own: list[NDArray[Any]] = [np.fromiter(ids, object), learnt.watermarks, learnt.labels]
        own += [learnt.weights, batch.progressive, batch.without_position]
        for (name, kind), column in zip(_TYPES.items(), own, strict=True):
            self._parts[name].append(column.astype(kind))
        for heading, name in self._slices.items():
            self._parts[heading].append(self._names.column(name, learnt.values, batch.features))

    def columns(self, timed: bool, served: bool) -> dict[str, NDArray[Any]]:
        types = _TYPES | dict.fromkeys(self._slices, "O")
        return {
            name: np.concatenate([np.empty(0, kind), *self._parts[name]])
            for name, kind in types.items()
            if (timed or name != "time") and (served or name != "served_prediction")
        }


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
