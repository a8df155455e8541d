"""What `fit`, `replay` and `compare` return in Python. Each shows as a short summary."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics import terminal
from stream_ftrl.metrics.quality import Curve
from stream_ftrl.serving.scorer import Scorer
from stream_ftrl.tools import plots
from stream_ftrl.tools.compare.comparison import Comparison
from stream_ftrl.tools.outputs import PredictionColumns
from stream_ftrl.tools.passes import FinishedPass

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Shown:
    """A result's summary and its learning curves."""

    def __init__(self, summary: str, curves: dict[str, Curve], was_served: bool) -> None:
        self._summary = summary
        self._curves = curves
        self._was_served = was_served

    def __repr__(self) -> str:
        return self._summary

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Axes":
        """Draw the learning curve, in a notebook or into a file. Needs the `plot` extra."""
        if not isinstance(path, str | os.PathLike | None):
            raise SettingsError(f"plot takes a file's path, and not this {type(path).__name__}")
        return plots.learning_curves(self._curves, Path(path) if path else None, self._was_served)


class Result(_Shown):
    """What `fit` or `replay` has learnt. As `fork_from`, it is the start of another pass."""

    def __init__(self, done: FinishedPass, columns: PredictionColumns) -> None:
        super().__init__(terminal.summary_text(done.status), done.curves, done.was_served)
        self.report = done.report
        """What `--report` writes."""
        self.scorer = Scorer(done.version())
        """With the final weights, rounded as published ones are."""
        self._model = done.model()
        source = done.source
        timed = source.feed.watermark is not None
        self._columns = partial(columns.columns, source.is_table, timed, source.served)

    @cached_property
    def predictions(self) -> dict[str, NDArray[Any]]:
        """Columns with a row for each example learnt, with its progressive and served prediction.

        Those of a table are in its order, and `row` is the position in it. `pandas.DataFrame`,
        `polars.DataFrame` and `pyarrow.table` take them as they are.
        """
        return self._columns()


class ComparisonResult(_Shown):
    """What `compare` has found."""

    def __init__(self, comparison: Comparison) -> None:
        self.report = comparison.results()
        """What `--report` writes: a dict for each variant. `pandas.DataFrame` takes it."""
        loss = "served_log_loss" if comparison.served else "log_loss"
        shown = "family", "setting", loss, "nonzero_weights", "difference", "verdict"
        rows = [{name: variant[name] for name in shown} for variant in self.report]
        super().__init__(terminal.table_text(rows), comparison.curves(), comparison.served)
