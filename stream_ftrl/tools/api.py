"""`stream_ftrl.fit`, `replay`, `compare` and `draft`.

Each turns Python's arguments into those of its command, and leaves the work to the same code.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stream_ftrl.config.loading import build_settings, load_settings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.serving.scorer import Scorer
from stream_ftrl.sources.objects import is_frame, to_json
from stream_ftrl.tools.check import drafting
from stream_ftrl.tools.check.inputs import DEFAULT_SETTINGS, take_sample
from stream_ftrl.tools.compare import variants
from stream_ftrl.tools.compare.running import compare_variants
from stream_ftrl.tools.inputs import WEIGHTS_CANNOT_LEARN, ForkFrom, LogSpan, TableRows
from stream_ftrl.tools.outputs import PredictionColumns
from stream_ftrl.tools.passes import FinishedPass, PassOutputs, fit_table, replay_log
from stream_ftrl.tools.results import ComparisonResult, Result

log = logging.getLogger(__name__)

_Path: TypeAlias = str | os.PathLike[str]
_Paths: TypeAlias = _Path | Iterable[_Path] | None
_Settings: TypeAlias = _Path | Mapping[str, Any]
_Time: TypeAlias = str | date | timedelta | np.datetime64 | None


def fit(
    settings: _Settings,
    table: Any,
    *,
    label: Any,
    time: Any = None,
    request: Any = None,
    weight: Any = None,
    served: bool = True,
    fork_from: str | Result | None = None,
    save_as: str | None = None,
) -> Result:
    """Learn labelled rows in time order, as `stream-ftrl fit` does.

    `table` is a path, a list of paths, or a table of pandas, Polars or Arrow. `label`, `time`,
    `request` and `weight` name its columns, or have a value for each row of a frame. `fork_from` is
    an earlier result to go on from, or a saved model's name. `save_as` names a new model for `run`.
    """
    checked = _settings(settings)
    rows = TableRows(table, label, time, request, weight)
    outputs = _outputs(checked, save_as)
    return _result(fit_table(checked, rows, served, outputs, _fork(fork_from)), outputs)


def replay(
    settings: _Settings,
    *,
    impressions: _Paths = (),
    clicks: _Paths = (),
    only_if: _Paths = (),
    start: _Time = None,
    stop: _Time = None,
    flush: bool = False,
    served: bool = True,
    fork_from: str | Result | None = None,
    save_as: str | None = None,
) -> Result:
    """Join and learn a span of the topics, or files of events, as `stream-ftrl replay` does.

    `start` and `stop` are datetimes, ISO 8601, or ages such as `3d`. `flush` says that the input is
    complete. `fork_from` and `save_as` are as in `fit`.
    """
    checked = _settings(settings)
    span = _span(impressions, clicks, only_if, start, stop, flush)
    outputs = _outputs(checked, save_as)
    return _result(replay_log(checked, span, served, outputs, _fork(fork_from)), outputs)


def compare(
    settings: _Settings,
    table: Any = None,
    *,
    vary: Mapping[str, Any] | None = None,
    label: Any = "click",
    time: Any = None,
    request: Any = None,
    weight: Any = None,
    impressions: _Paths = (),
    clicks: _Paths = (),
    only_if: _Paths = (),
    start: _Time = None,
    stop: _Time = None,
    flush: bool = False,
    served: bool = True,
    fork_from: str | Result | None = None,
) -> ComparisonResult:
    """Train many variants in one pass, as `stream-ftrl compare` does.

    `vary` has the values of each setting to try, as in `{"model.factors": [0, 8]}`. Without it,
    optimisers are compared. The input is a table as for `fit`, or else a log as for `replay`.
    """
    checked = _settings(settings)
    span = _span(impressions, clicks, only_if, start, stop, flush)
    rows = TableRows(table, label, time, request, weight)
    if axes := _axes(vary):
        chosen = variants.grid(axes, partial(_settings, settings))
    else:
        chosen = variants.optimisers(checked)
    return ComparisonResult(compare_variants(checked, chosen, rows, span, served, _fork(fork_from)))


def draft(
    table: Any = None,
    settings: _Settings | None = None,
    *,
    label: str | None = None,
    time: str | None = None,
    request: str | None = None,
    impressions: _Paths = (),
    clicks: _Paths = (),
    only_if: _Paths = (),
) -> drafting.Draft:
    """Return settings that fit a table, files of events or topics, as `check --draft` prints them.

    They are a dict, which shows as YAML. Its `problems` say what needs an edit, and are logged.
    """
    if isinstance(table, str | os.PathLike) and Path(table).suffix in (".yaml", ".yml"):
        raise SettingsError("draft takes the table first: give these settings as settings=...")
    for name, column in {"label": label, "time": time, "request": request}.items():
        if not isinstance(column, str | None):
            raise _wrong(name, column, "a column's name, since the draft has to name it")
    given = _settings(DEFAULT_SETTINGS if settings is None else settings)
    span = _span(impressions, clicks, only_if)
    given, sample = take_sample(given, table, label, time, request, span, guess=True)
    drafted = drafting.draft(given, sample)
    for problem in drafted.problems:
        log.warning("%s%s.", drafting.NEEDS_EDIT, problem)
    return drafted


def _outputs(settings: Settings, save_as: str | None) -> PassOutputs:
    if not isinstance(save_as, str | None):
        raise _wrong("save_as", save_as, "a new model's name (result.scorer.save writes a file)")
    return PassOutputs(name=save_as, columns=PredictionColumns(settings))


def _result(done: FinishedPass, outputs: PassOutputs) -> Result:
    assert outputs.columns
    result = Result(done, outputs.columns)
    if outputs.name:
        done.save()
    return result


# Arguments


def _wrong(name: str, given: object, expected: str) -> SettingsError:
    """Return the error for an argument. It does not quote the value, which may hold a secret."""
    return SettingsError(f"{name} must be {expected}, and not this {type(given).__name__}")


def _settings(given: _Settings, overrides: Sequence[str] = ()) -> Settings:
    if isinstance(given, Mapping):
        return build_settings(given, overrides)
    if not isinstance(given, str | os.PathLike) or "\n" in str(given):  # as YAML text has
        raise _wrong("settings", given, "a dict or a file's path")
    return load_settings(Path(given), overrides)


def _fork(given: object) -> ForkFrom:
    if isinstance(given, Result):
        return given._model
    if isinstance(given, Scorer | os.PathLike):
        raise SettingsError(f"cannot fork from a scorer or a file: {WEIGHTS_CANNOT_LEARN}")
    if not isinstance(given, str | None):
        raise _wrong("fork_from", given, "the result of fit or replay, or a saved model's name")
    return given


def _span(
    impressions: _Paths,
    clicks: _Paths,
    only_if: _Paths,
    start: _Time = None,
    stop: _Time = None,
    flush: bool = False,
) -> LogSpan:
    return LogSpan(
        start=_time("start", start),
        stop=_time("stop", stop),
        impressions=_paths("impressions", impressions),
        clicks=_paths("clicks", clicks),
        only_if=_paths("only_if", only_if),
        flush=flush,
    )


def _time(name: str, given: _Time) -> str | None:
    """Return a time or an age as it would be typed."""
    if isinstance(given, timedelta):
        return f"{abs(given) // timedelta(milliseconds=1)}ms"
    if isinstance(given, date | np.datetime64):
        return str(given)
    if not isinstance(given, str | None):
        raise _wrong(name, given, "a datetime, ISO 8601 text, or an age such as '3d'")
    return given


def _paths(name: str, given: _Paths) -> list[Path]:
    if given is None:
        return []
    is_one = isinstance(given, str | Mapping) or is_frame(given)
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not is_one else [given]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise _wrong(name, path, "the path of a file of events, or a list of paths")
    return list(map(Path, paths))


def _axes(vary: Mapping[str, Any] | None) -> list[str]:
    """Return each setting and its values as `--vary` takes them."""
    if not isinstance(vary, Mapping | None):
        raise _wrong("vary", vary, "a dict such as {'model.factors': [0, 8]}")
    axes = []
    for key, values in (vary or {}).items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise _wrong(f"vary[{key!r}]", values, "a list of the values to try")
        axes.append(f"{key}={','.join(map(_as_typed, values))}")
    return axes


def _as_typed(value: object) -> str:
    """Return a setting's value as it would be typed. What has a comma is written as JSON."""
    text = str(value)
    if value is None or isinstance(value, Mapping | list | np.ndarray) or "," in text:
        return to_json(value).decode()
    return text
