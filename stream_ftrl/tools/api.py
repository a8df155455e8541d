"""`stream_ftrl.fit` and `stream_ftrl.replay`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from numpy.typing import NDArray

from stream_ftrl.config.loading import build_settings, load_settings
from stream_ftrl.config.settings import Settings
from stream_ftrl.serving.scorer import Scorer
from stream_ftrl.tools.inputs import LogSpan, TableRows
from stream_ftrl.tools.outputs import PredictionColumns
from stream_ftrl.tools.passes import FinishedPass, PassOutputs, fit_table, replay_log

_Path: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    report: dict[str, Any]
    """What `--report` writes."""
    predictions: dict[str, NDArray[Any]] = field(repr=False)
    """Columns with a row for each example learnt, with its progressive and served prediction.
    `pandas.DataFrame`, `polars.DataFrame` and `pyarrow.table` take them as they are."""
    scorer: Scorer = field(repr=False)
    """With the final weights, rounded as published ones are."""


def fit(
    settings: _Path | Mapping[str, Any],
    table: Any,
    *,
    label: str,
    time: str | None = None,
    request: str | None = None,
    served: bool = True,
    save_as: str | None = None,
) -> Result:
    """Learn labelled rows in time order, as `stream-ftrl fit` does.

    `table` is a path, a list of paths, or a table of pandas, Polars or Arrow. `label`, `time` and
    `request` name its columns. `save_as` names a new model for `run` to go on with.
    """
    checked = _settings(settings)
    kept = PredictionColumns(checked)
    outputs = PassOutputs(name=save_as, observers=[kept.observe])
    rows = TableRows(table, label, time, request)
    return _result(fit_table(checked, rows, served, outputs), kept, save_as)


def replay(
    settings: _Path | Mapping[str, Any],
    *,
    impressions: _Path | Sequence[_Path] = (),
    clicks: _Path | Sequence[_Path] = (),
    only_if: _Path | Sequence[_Path] = (),
    start: str | None = None,
    stop: str | None = None,
    flush: bool = False,
    served: bool = True,
    fork_from: str | None = None,
    save_as: str | None = None,
) -> Result:
    """Join and learn a span of the topics, or files of events, as `stream-ftrl replay` does.

    `start` and `stop` are ISO 8601, or ages such as `3d`. `flush` says that the input is complete.
    `fork_from` names a saved model to start from.
    """
    checked = _settings(settings)
    kept = PredictionColumns(checked)
    span = LogSpan(
        start=start,
        stop=stop,
        impressions=_paths(impressions),
        clicks=_paths(clicks),
        only_if=_paths(only_if),
        flush=flush,
    )
    outputs = PassOutputs(name=save_as, observers=[kept.observe])
    return _result(replay_log(checked, span, served, fork_from, outputs), kept, save_as)


def _settings(given: _Path | Mapping[str, Any]) -> Settings:
    return build_settings(given) if isinstance(given, Mapping) else load_settings(Path(given))


def _paths(given: _Path | Sequence[_Path]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def _result(done: FinishedPass, kept: PredictionColumns, save_as: str | None) -> Result:
    with TemporaryDirectory(prefix="stream-ftrl-") as directory:
        done.write_weights(path := Path(directory, "weights"))
        scorer = Scorer.load(path)
    if save_as:
        done.save()
    timed, served = done.pipeline.feed.watermark is not None, done.status.served is not None
    return Result(done.report, kept.columns(timed, served), scorer)
