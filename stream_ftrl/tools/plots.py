"""Plots of learning and of sparsity. They need matplotlib, the `plot` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics.quality import Curve
from stream_ftrl.output_files import write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points: TypeAlias = Sequence[tuple[float, float]]
FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "os^Dv<>P"


def check_plot(path: Path | None) -> None:
    """Refuse a plot that could not be made, before the work that it would show is done."""
    if find_spec("matplotlib") is None:
        raise SettingsError("plots need matplotlib: pip install 'stream-ftrl[plot]'")
    if path and path.suffix not in FORMATS:
        raise SettingsError(f"cannot plot to {path}: its name must end in {', '.join(FORMATS)}")


def learning_curves(curves: Mapping[str, Curve], path: Path | None, served: bool) -> "Axes":
    """Plot each model's log loss so far, and that of the constant rate."""
    first = next(iter(curves.values()))
    with _axes(path, "examples", f"{_loss_name(served)} so far, at the overall click rate") as axes:
        for label, curve in curves.items():
            points = curve.points()
            marker = "o" if len(points) == 1 else ""  # one point makes no line
            axes.plot(*zip(*points, strict=True), label=label, marker=marker)
        axes.axhline(first.constant_loss(), color="black", linestyle="--", label="constant rate")
        axes.set_xlim(left=0)
    return axes


def _loss_name(served: bool) -> str:
    return "served log loss" if served else "progressive log loss"


def lines(curves: Mapping[str, Points], path: Path, across: str, up: str) -> None:
    with _axes(path, across, up) as axes:
        for label, points in curves.items():
            axes.plot([x for x, _ in points], [y for _, y in points], label=label)


def loss_against_size(sweeps: Mapping[str, Points], path: Path, served: bool) -> None:
    """Plot each sweep's (non-zero weights, log loss). Lower and further left is better."""
    with _axes(path, "non-zero weights", _loss_name(served), "log") as axes:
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
def _axes(
    path: Path | None, x_label: str, y_label: str, x_scale: str = "linear"
) -> Iterator["Axes"]:
    """Yield axes to draw on, and write them. Without a path they are pyplot's, to be shown."""
    check_plot(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    new_figure = Figure if path else import_module("matplotlib.pyplot").figure
    with rc_context({"text.parse_math": False}):
        figure = new_figure(figsize=(8, 4.2), dpi=110, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, xscale=x_scale)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes
        if len(axes.lines) > 1:
            figure.legend(loc="outside right upper", frameon=False, fontsize="small")
        if path:
            image = BytesIO()
            figure.savefig(image, format=path.suffix[1:])
            write_whole(path, image.getvalue())
