"""What a person at a terminal sees: the demo's live view, and replay's bar and summary.

Where the output is a pipe or a file, the moving displays become plain lines.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import StringIO
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.panel import Panel
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from stream_ftrl.clock import Timer
from stream_ftrl.metrics.logs import format_seconds, log_progress, progress_line
from stream_ftrl.metrics.status import Status

if TYPE_CHECKING:
    from stream_ftrl.metrics.experiment import Arm, ExperimentResult
    from stream_ftrl.metrics.logged import LoggedComparison
    from stream_ftrl.metrics.outcomes import JoinStats
    from stream_ftrl.metrics.quality import Quality
    from stream_ftrl.metrics.sample import Estimate

DEMO_LINE_SECONDS = 2  # between plain lines
DEMO_WIDTH = 100
_PANEL_MARGINS = 4  # the columns of a panel's border and padding
_UNCUT = 1000  # a width that no table reaches

# The chart of the loss. A character shows from zero to eight eighths of a row.
EIGHTHS = " ▁▂▃▄▅▆▇█"
AXIS_WIDTH = len("0.0000 ┤")
HEIGHT = 9
_LEAST_RANGE = 1e-4  # of the axis, which shows four decimals


@contextmanager
def live_view() -> Iterator[Callable[[Status, float], None]]:
    """Yield `show(status, floor)`, which draws the demo's chart and figures.

    The floor is the loss of the true probabilities.
    """
    console = Console()
    if not console.is_interactive:
        timer = Timer(DEMO_LINE_SECONDS * 1000)

        def print_line(status: Status, floor: float) -> None:
            if _loss(status) is not None and timer.due():
                print(f"{progress_line(status)}, floor {floor:.4f}", flush=True)

        yield print_line
        return

    losses: dict[int, float] = {}  # by examples learnt, so a pause draws nothing
    with Live(console=console, auto_refresh=False) as live:

        def draw(status: Status, floor: float) -> None:
            loss = _loss(status)
            if status.model and loss is not None:
                losses[status.model.examples] = loss
            width = min(console.width, DEMO_WIDTH)
            chart = loss_chart(losses, floor, width=width - _PANEL_MARGINS)
            title = Text(f"{status.settings.name}: {status.phase}", "bold")
            body = Group(chart, "", _figures(status, floor))
            live.update(Panel(body, title=title, width=width), refresh=True)

        yield draw


def loss_chart(losses: Mapping[int, float], floor: float, width: int) -> Text:
    """Draw the loss by examples learnt, in block characters.

    The columns stand on the floor, so their height is what is left to learn.
    """
    if not losses:
        return Text("waiting for the first window to close" + "\n" * (HEIGHT + 1), "dim")

    examples, values = np.array(sorted(losses.items())).T
    columns = max(width - AXIS_WIDTH, 1)
    gaps = np.interp(np.linspace(examples[0], examples[-1], columns), examples, values) - floor
    top = max(gaps.max(), _LEAST_RANGE)

    chart = Text(no_wrap=True)
    for row in reversed(range(HEIGHT)):
        filled = np.clip(np.round((gaps / top * HEIGHT - row) * 8), 0, 8).astype(int)
        chart.append(f"{floor + top * (row + 1) / HEIGHT:6.4f} ┤", "dim")
        chart.append("".join(EIGHTHS[eighths] for eighths in filled) + "\n", "cyan")
    chart.append(f"{floor:6.4f} └{' floor '.center(columns, '─')}\n", "green")
    chart.append(f"log loss over {examples[-1]:,.0f} examples".rjust(width), "dim")
    return chart


@contextmanager
def progress_bar(log_interval: int) -> Iterator[Callable[[Status], None]]:
    """Yield `show(status)`, which moves a bar on standard error. The bar is gone at the end."""
    console = Console(stderr=True)
    if not console.is_interactive:
        timer = Timer(log_interval)

        def log_line(status: Status) -> None:
            if timer.due():
                log_progress(status)

        yield log_line
        return

    columns = (BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)

        def advance(status: Status) -> None:
            parts = [f"{status.events_per_second:,.0f} events/s"]
            if status.eta_seconds is not None:
                parts.insert(0, f"{format_seconds(status.eta_seconds)} left")
            loss = _loss(status)
            if loss is not None:
                parts.append(f"log loss {loss:.4f}")
            bar.update(task, completed=status.progress, description=", ".join(parts))

        yield advance


def print_summary(status: Status, digest: str, seconds: float) -> None:
    """Print what a replay read and learnt, on standard output."""
    table = _figures(status)
    table.add_row("digest", digest)
    table.add_row("time", f"{seconds:,.1f} s")
    Console(highlight=False).print(table)


def summary_text(status: Status) -> str:
    """Return the figures of that summary as plain text."""
    return _plain_text(_figures(status))


def print_table(rows: Sequence[Mapping[str, object]], otherwise: str = "") -> None:
    """Print rows with the same keys as aligned columns, or `otherwise` if there are none.

    No terminal's width cuts them.
    """
    if rows:
        Console(width=_UNCUT).print(_table(rows))
    else:
        print(otherwise)


def table_text(rows: Sequence[Mapping[str, object]]) -> str:
    """Return such columns as plain text."""
    return _plain_text(_table(rows))


def _plain_text(table: Table) -> str:
    text = StringIO()
    Console(file=text, width=_UNCUT, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _table(rows: Sequence[Mapping[str, object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in rows[0]:
        numeric = any(isinstance(row[name], int | float) for row in rows)
        table.add_column(Text(name.replace("_", " ")), justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    return table


def _cell(value: object) -> Text:
    """Return a value as a table shows it. Text that could steer the terminal is escaped."""
    if isinstance(value, float):
        return Text(_number(value, 4))
    if isinstance(value, int):
        return Text(f"{value:,}")
    text = "-" if value is None else str(value)
    return Text(text if text.isprintable() else ascii(text))


def _figures(status: Status, floor: float | None = None) -> Table:
    """Return a table with a row or two for each part that the status has."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    if join := status.join:
        table.add_row("impressions", _outcomes(join.impressions))
        table.add_row("clicks", _outcomes(join.clicks))
        if join.confirmations:
            table.add_row("confirmations", _outcomes(join.confirmations))
            table.add_row("confirmed", _confirmed(join))
    served = status.served
    if served and served.examples:
        loss = f"log loss {_number(served.quality.log_loss, 4)}"
        table.add_row("served", f"{loss}, {_quality(served.quality)}")
        if served.is_sampled:
            table.add_row("sample", _sample(served))
    if quality := status.quality:
        target = "" if floor is None else f" (floor {floor:.4f})"
        loss = f"log loss {_number(quality.log_loss, 4)}{target}"
        table.add_row("progressive", f"{loss}, {_quality(quality)}")
    if status.logged:
        table.add_row("compared", _comparison(status.logged))
    if experiment := status.experiment:
        table.add_row("experiment", _cell(_experiment(experiment)))
        for name, arm in experiment.arms.items():
            comparison = "the control" if name == experiment.control else _against_control(arm)
            table.add_row("arm", _cell(name) + f": {_click_rate(arm)}; " + _cell(comparison))
    if model := status.model:
        table.add_row("model", f"{model.features:,} features in {decimal(model.bytes)}")
        table.add_row(
            "non-zero",
            f"{model.nonzero_linear:,} linear weights "
            f"({model.nonzero_linear / max(model.features, 1):.0%}), "
            f"{model.nonzero_factors:,} factor vectors "
            f"({model.nonzero_factors / max(model.features, 1):.0%})",
        )
    if checkpoint := status.checkpoint:
        table.add_row("checkpoint", f"{checkpoint.generation}, {decimal(checkpoint.size)}")
    weights = status.weights
    if weights and weights.version is not None:
        table.add_row("serving", f"version {weights.version}, {weights.nonzero:,} weights")
    return table


def _quality(quality: "Quality") -> str:
    return (
        f"AUC {_number(quality.auc, 3)}, calibration {_number(quality.calibration, 3)}, "
        f"normalised entropy {_number(quality.normalized_entropy, 3)}"
    )


def _sample(served: "Estimate") -> str:
    """Describe the sample that the served figures come from."""
    low, high = served.intervals["log_loss"]
    return (
        f"{served.quality.examples:,} of {served.examples:,} examples judged; "
        f"95% interval of the served log loss {low:.4f} to {high:.4f}"
    )


def _comparison(comparison: "LoggedComparison") -> str:
    """Describe how our loss compares with the logged model's."""
    qualities = comparison.qualities
    gap = comparison.difference
    pair = ", ".join(f"{_number(each.log_loss, 4)} {name}" for name, each in qualities.items())
    interval = "" if gap.low is None else f" ({gap.low:+.4f} to {gap.high:+.4f})"
    return f"log loss {pair}, on {qualities['ours'].examples:,} examples: {gap.verdict}{interval}"


def _experiment(experiment: "ExperimentResult") -> str:
    """Describe how the arms were compared, and what was in none of them."""
    parts = [f"clustered by {experiment.unit}", f"split {experiment.split}"]
    if experiment.without_arm:
        parts.append(f"{experiment.without_arm:,.0f} impressions without an arm")
    if experiment.in_other_arms:
        parts.append(f"{experiment.in_other_arms:,.0f} impressions in arms beyond the limit")
    return ", ".join(parts)


def _click_rate(arm: "Arm") -> str:
    counts = f"{arm.clicks:,.0f} clicks in {arm.impressions:,.0f} impressions"
    return counts if arm.click_rate is None else f"{counts}, {arm.click_rate:.3%}"


def _against_control(arm: "Arm") -> str:
    """Describe an arm's verdict, with its difference in percentage points and any reason."""
    verdict = f"{arm.verdict}, since {arm.reason}" if arm.reason else arm.verdict
    if arm.difference is None or arm.low is None or arm.high is None:
        return verdict
    interval = f"{100 * arm.low:+.3f} to {100 * arm.high:+.3f}"
    return f"{100 * arm.difference:+.3f} points ({interval}): {verdict}"


def _confirmed(join: "JoinStats") -> str:
    """Describe what fraction of the impressions was confirmed."""
    confirmed = sum(join.impressions[name] for name in ("positive", "negative", "sampled_out"))
    judged = confirmed + join.impressions["unconfirmed"]
    if not judged:
        return "none yet"
    lost = f"{join.clicked_unconfirmed:,} clicked but unconfirmed"
    return f"{confirmed / judged:.1%} of {judged:,} impressions, {lost}"


def _outcomes(counts: Mapping[str, int]) -> str:
    """Describe an input's total, and its outcomes that are not zero."""
    parts = [f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in counts.items() if count]
    return f"{sum(counts.values()):,}: {', '.join(parts)}" if parts else "0"


def _number(value: float, digits: int) -> str:
    return f"{value:.{digits}f}" if math.isfinite(value) else "undefined"


def _loss(status: Status) -> float | None:
    """Return the log loss, or None while it is undefined."""
    quality = status.quality
    return quality.log_loss if quality and math.isfinite(quality.log_loss) else None
