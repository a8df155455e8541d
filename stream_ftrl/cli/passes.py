"""The flags, and the first and last steps, that `fit` and `replay` share."""

import ctypes
import platform
import time
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from stream_ftrl.cli import options
from stream_ftrl.cli.options import exit_on_signals, output

if TYPE_CHECKING:
    from stream_ftrl.tools.passes import FinishedPass

ReportFile = Annotated[Path | None, output("--report", "Write counts and quality as JSON.")]
PredictionsFile = Annotated[Path | None, output("--predictions", "Write them as JSON Lines.")]
WeightsFile = Annotated[Path | None, output("--weights-out", "Write a file to score with.")]
PlotFile = Annotated[Path | None, output("--plot", "Draw the learning curve.")]
FieldsPlotFile = Annotated[Path | None, output("--fields-plot", "Draw which fields matter.")]
SaveAs = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="Save a new model for `run`.")
]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """glibc would give each batch's memory back to the system, which zeroes it for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def conclude(done: "FinishedPass", started: float, name: str | None, command: str = "run") -> None:
    from stream_ftrl.metrics import terminal

    terminal.print_summary(done.status, done.digest, time.monotonic() - started)
    if name:
        done.save()
        print(f"Saved. Continue with: stream-ftrl {command} -c YOUR_SETTINGS --set name={name}")


_TABLES = "Parquet, CSV, TSV or JSON Lines (or .gz, .zst): files, globs or folders."


@exit_on_signals()
def fit(
    config: options.ConfigFile,
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help=_TABLES)],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column of 0 and 1.")],
    time: options.TimeColumn = None,
    request: options.RequestColumn = None,
    overrides: options.Overrides = None,
    served: options.Served = True,
    report: ReportFile = None,
    predictions: PredictionsFile = None,
    weights_out: WeightsFile = None,
    plot: PlotFile = None,
    fields_plot: FieldsPlotFile = None,
    name: SaveAs = None,
) -> None:
    """Learn from a table of labelled rows, and report."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.metrics import logs
    from stream_ftrl.tools.inputs import TableRows
    from stream_ftrl.tools.passes import PassOutputs, fit_table

    settings, started = load_settings(config, overrides), monotonic()
    logs.configure(settings.logs)
    reuse_freed_memory()
    outputs = PassOutputs(report, predictions, weights_out, plot, fields_plot, name, config)
    rows = TableRows(tables, label, time, request)
    conclude(fit_table(settings, rows, served, outputs), started, name)


def replay(
    config: options.ConfigFile,
    overrides: options.Overrides = None,
    start: options.From = None,
    stop: options.To = None,
    impressions: options.ImpressionsFile = None,
    clicks: options.ClicksFile = None,
    only_if: options.OnlyIfFile = None,
    examples: options.FromExamples = False,
    flush: options.Flush = False,
    skips: options.Skips = None,
    force: options.Force = False,
    served: options.Served = True,
    fork_from: options.ForkFrom = None,
    report: ReportFile = None,
    predictions: PredictionsFile = None,
    weights_out: WeightsFile = None,
    plot: PlotFile = None,
    fields_plot: FieldsPlotFile = None,
    name: SaveAs = None,
) -> None:
    """Learn from a span of the topics, or from files, and report."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.metrics import logs
    from stream_ftrl.tools.inputs import LogSpan
    from stream_ftrl.tools.passes import PassOutputs, replay_log

    settings, started = load_settings(config, overrides), time.monotonic()
    logs.configure(settings.logs)
    reuse_freed_memory()
    span = LogSpan(
        start=start,
        stop=stop,
        impressions=impressions or (),
        clicks=clicks or (),
        only_if=only_if or (),
        examples=examples,
        flush=flush,
        skips=skips or (),
        force=force,
    )
    outputs = PassOutputs(report, predictions, weights_out, plot, fields_plot, name, config)
    command = f"train --set examples.topic={settings.topic('examples')}" if examples else "run"
    conclude(replay_log(settings, span, served, fork_from, outputs), started, name, command)


@exit_on_signals()
def compare(
    config: options.ConfigFile,
    tables: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[TABLE]...", help="Labelled rows, as `fit` takes them."),
    ] = None,
    label: Annotated[
        str, typer.Option(metavar="COLUMN", help="A table's column of 0 and 1.")
    ] = "click",
    time: options.TimeColumn = None,
    request: options.RequestColumn = None,
    overrides: options.Overrides = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="An axis of a grid, as in model.factors=0,4,8."),
    ] = None,
    start: options.From = None,
    stop: options.To = None,
    impressions: options.ImpressionsFile = None,
    clicks: options.ClicksFile = None,
    only_if: options.OnlyIfFile = None,
    examples: options.FromExamples = False,
    flush: options.Flush = False,
    served: options.Served = True,
    fork_from: options.ForkFrom = None,
    report: Annotated[Path | None, output("--report", "Write the table as JSON.")] = None,
    plot: Annotated[Path | None, output("--plot", "Draw loss against non-zero weights.")] = None,
    curves: Annotated[Path | None, output("--curves", "Draw learning curves.")] = None,
) -> None:
    """Train many variants in one pass: optimisers, or a grid of settings."""
    import msgspec

    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.errors import SettingsError
    from stream_ftrl.metrics import logs, terminal
    from stream_ftrl.sources.files import expand
    from stream_ftrl.tools import plots
    from stream_ftrl.tools.compare import variants
    from stream_ftrl.tools.compare.comparison import NEAR, compare_variants, size_to_reach
    from stream_ftrl.tools.inputs import LogSpan, TableRows
    from stream_ftrl.tools.outputs import check_outputs

    fixed = overrides or []
    settings = load_settings(config, fixed)
    logs.configure(settings.logs)
    span = LogSpan(
        start=start,
        stop=stop,
        impressions=impressions or (),
        clicks=clicks or (),
        only_if=only_if or (),
        examples=examples,
        flush=flush,
    )
    check_outputs([report, plot, curves], inputs=[config, *span.files, *expand(tables or [])])
    for path in filter(None, (plot, curves)):
        plots.check_plot(path)
    if tables and (start or stop or impressions or clicks or only_if or examples):
        raise SettingsError("a table is read whole, and in place of impressions and clicks")
    if vary:
        chosen = variants.grid(vary, lambda more: load_settings(config, fixed + more))
    else:
        chosen = variants.optimisers(settings)
    source = TableRows(tables, label, time, request) if tables else span
    comparison = compare_variants(settings, chosen, source, served, fork_from)

    terminal.print_table(results := comparison.results())
    if not vary:
        lines = comparison.sweeps()
        target = NEAR * min(loss for _, loss in lines[variants.FTRL])
        print(f"\nTo come within {NEAR - 1:.1%} of FTRL's best log loss ({target:.4f}):")
        needs = {family: size_to_reach(points, target) for family, points in lines.items()}
        terminal.print_table([{"family": f, "nonzero_weights": n} for f, n in needs.items()])
    if report:
        report.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if plot:
        plots.loss_against_size(comparison.sweeps(), plot, comparison.served)
    if curves:
        plots.learning_curves(comparison.curves(), curves, comparison.served)
