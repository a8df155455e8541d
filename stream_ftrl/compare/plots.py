"""Plots of learning and of sparsity. They need matplotlib, the `plot` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats
from stream_ftrl.errors import SettingsError
from stream_ftrl.evaluation.quality import losses
from stream_ftrl.training.learner import LearntBatch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points: TypeAlias = Sequence[tuple[float, float]]
FORMATS = (".png", ".svg", ".pdf")
_STEPS = 64
_MARKERS = "os^Dv<>P"


def check_plot(path: Path) -> None:
    """Refuse a plot that could not be written, before the work that it would show is done."""
    if find_spec("matplotlib") is None:
        raise SettingsError("plots need matplotlib: pip install 'stream-ftrl[plot]'")
    if path.suffix not in FORMATS:
        raise SettingsError(f"cannot plot to {path}: its name must end in {', '.join(FORMATS)}")


class Curve:
    """Log loss by examples learnt, in a bounded number of ever wider steps."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, _STEPS))  # of weighted loss, and of weight
        self._width, self._seen = 64, 0

    def observe(self, batch: LearntBatch) -> None:
        self.add(batch.learnt.labels, batch.learnt.weights, batch.predictions)

    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        numbers = np.arange(self._seen, self._seen + len(labels))
        self._seen += len(labels)
        while self._seen > self._width * _STEPS:
            halved = self._sums.reshape(2, -1, 2).sum(axis=2)
            self._sums, self._width = np.pad(halved, ((0, 0), (0, _STEPS // 2))), 2 * self._width
        self._sums[0] += np.bincount(
            numbers // self._width, weights * losses(labels, predictions), _STEPS
        )
        self._sums[1] += np.bincount(numbers // self._width, weights, _STEPS)

    def blocks(self) -> NDArray[np.float64]:
        """The sums of loss and of weight in up to 32 stretches of the stream."""
        pairs: NDArray[np.float64] = self._sums.reshape(2, -1, 2).sum(axis=2)
        return pairs[:, pairs[1] > 0]

    def points(self) -> list[tuple[float, float]]:
        """Of whole steps alone: the last few examples would only add noise."""
        sums, weights = self._sums[:, : self._seen // self._width]
        return [((n + 1) * self._width, float(loss)) for n, loss in enumerate(sums / weights)]


def learning_curves(curves: Mapping[str, Points], path: Path) -> None:
    """Plot each model's (examples learnt, recent log loss)."""
    lines(curves, path, "examples", "progressive log loss")


def lines(curves: Mapping[str, Points], path: Path, across: str, up: str) -> None:
    with _axes(path, across, up) as axes:
        for label, points in curves.items():
            axes.plot([x for x, _ in points], [y for _, y in points], label=label)


def loss_against_size(sweeps: Mapping[str, Points], path: Path) -> None:
    """Plot each sweep's (non-zero weights, log loss). Lower and further left is better."""
    with _axes(path, "non-zero weights", "progressive log loss", "log") as axes:
        for index, (label, points) in enumerate(sweeps.items()):
            marker = _MARKERS[index % len(_MARKERS)]
            sizes, heights = [max(x, 1) for x, _ in points], [y for _, y in points]
            axes.plot(sizes, heights, marker=marker, markersize=4, linewidth=1.2, label=label)


def field_bars(added: Mapping[str, float], path: Path) -> None:
    """Plot the loss that is added by leaving each of the 30 most useful fields out."""
    shown = list(added.items())[:30][::-1]
    with _axes(path, "log loss added without the field", "") as axes:
        axes.barh(range(len(shown)), [loss for _, loss in shown], label="field")
        axes.set_yticks(range(len(shown)), [name for name, _ in shown], parse_math=False)


@contextmanager
def _axes(path: Path, x_label: str, y_label: str, x_scale: str = "linear") -> Iterator["Axes"]:
    check_plot(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, xscale=x_scale)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes
        if len(axes.lines) > 1:
            figure.legend(loc="outside right upper", frameon=False, fontsize="small")
        figure.savefig(path)
