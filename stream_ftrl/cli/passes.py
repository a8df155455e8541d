"""`fit`, `replay`, `compare` and `check`: the commands that read their input once, and end.

Each turns its flags into settings, an input and outputs, and leaves the work to `tools`.
"""

import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from stream_ftrl.cli import allocator, options
from stream_ftrl.cli.options import (
    ClicksFile,
    ImpressionsFile,
    OnlyIfFile,
    Overrides,
    RequestColumn,
    TimeColumn,
    output,
)

if TYPE_CHECKING:
    from stream_ftrl.tools.compare.comparison import Comparison
    from stream_ftrl.tools.passes import FinishedPass

ReportFile = Annotated[Path | None, output("--report", "Write counts and quality as JSON.")]
PredictionsFile = Annotated[Path | None, output("--predictions", "Write them as JSON Lines.")]
WeightsFile = Annotated[Path | None, output("--weights-out", "Write a file to score with.")]
PlotFile = Annotated[Path | None, output("--plot", "Draw the learning curve.")]
FieldsPlotFile = Annotated[Path | None, output("--fields-plot", "Draw which fields matter.")]
SaveAs = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="Save a new model for `run`.")
]

_CHECKED_TABLES = "A table of labelled rows, as for `fit`, in place of the topics."
_TABLES = "Parquet, CSV, TSV or JSON Lines (or .gz, .zst): files, globs or folders."


def _conclude(done: "FinishedPass", started: float, name: str | None, command: str = "run") -> None:
    """Print the summary. With a name, save the model and say which command continues it."""
    from stream_ftrl.metrics import terminal

    terminal.print_summary(done.status, done.digest, monotonic() - started)
    if name:
        done.save()
        print(f"Saved. Continue with: stream-ftrl {command} -c YOUR_SETTINGS --set name={name}")


def fit(
    config: options.ConfigFile,
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help=_TABLES)],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column of 0 and 1.")],
    time: options.TimeColumn = None,
    request: options.RequestColumn = None,
    weight: options.WeightColumn = None,
    overrides: options.Overrides = None,
    served: options.Served = True,
    fork_from: options.ForkFrom = None,
    report: ReportFile = None,
    predictions: PredictionsFile = None,
    weights_out: WeightsFile = None,
    plot: PlotFile = None,
    fields_plot: FieldsPlotFile = None,
    name: SaveAs = None,
) -> None:
    """Learn from a table of labelled rows, and report."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.tools.inputs import TableRows
    from stream_ftrl.tools.passes import PassOutputs, fit_table

    settings = load_settings(config, overrides)
    started = monotonic()
    options.configure_logs(settings.logs)
    allocator.reuse_freed_memory()
    outputs = PassOutputs(report, predictions, weights_out, plot, fields_plot, name, config)
    rows = TableRows(tables, label, time, request, weight)
    done = fit_table(settings, rows, served, outputs, fork_from)
    _conclude(done, started, name)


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
    from stream_ftrl.tools.inputs import LogSpan
    from stream_ftrl.tools.passes import PassOutputs, replay_log

    settings = load_settings(config, overrides)
    started = monotonic()
    options.configure_logs(settings.logs)
    allocator.reuse_freed_memory()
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
    done = replay_log(settings, span, served, outputs, fork_from)
    _conclude(done, started, name, command)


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
    weight: options.WeightColumn = None,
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
    from stream_ftrl.metrics import terminal
    from stream_ftrl.output_files import write_whole
    from stream_ftrl.sources.files import expand
    from stream_ftrl.tools import plots
    from stream_ftrl.tools.compare import variants
    from stream_ftrl.tools.compare.running import compare_variants
    from stream_ftrl.tools.inputs import LogSpan, TableRows
    from stream_ftrl.tools.outputs import check_outputs

    fixed = overrides or []
    settings = load_settings(config, fixed)
    options.configure_logs(settings.logs)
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
    rows = TableRows(tables or None, label, time, request, weight)
    if vary:
        chosen = variants.grid(vary, lambda more: load_settings(config, fixed + more))
    else:
        chosen = variants.optimisers(settings)
    comparison = compare_variants(settings, chosen, rows, span, served, fork_from)

    results = comparison.results()
    terminal.print_table(results)
    if sample := comparison.sample:
        judged, served_examples = sample
        print(f"Served figures are of a sample: {judged:,} of {served_examples:,} examples.")
    if not vary:
        _print_sizes_near_best(comparison)
    if report:
        write_whole(report, msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if plot:
        plots.loss_against_size(comparison.sweeps(), plot, comparison.served)
    if curves:
        plots.learning_curves(comparison.curves(), curves, comparison.served)


def _print_sizes_near_best(comparison: "Comparison") -> None:
    """Print how many non-zero weights each optimiser needs to come near FTRL's best log loss."""
    from stream_ftrl.metrics import terminal
    from stream_ftrl.tools.compare import variants
    from stream_ftrl.tools.compare.comparison import NEAR, size_to_reach

    sweeps = comparison.sweeps()
    target = NEAR * min(loss for _, loss in sweeps[variants.FTRL])
    print(f"\nTo come within {NEAR - 1:.1%} of FTRL's best log loss ({target:.4f}):")
    rows = [
        {"family": family, "nonzero_weights": size_to_reach(points, target)}
        for family, points in sweeps.items()
    ]
    terminal.print_table(rows)


def check(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Without one, the defaults apply."),
    ] = None,
    overrides: Overrides = None,
    impressions: ImpressionsFile = None,
    clicks: ClicksFile = None,
    draft: Annotated[
        bool, typer.Option("--draft", help="Print settings that fit the events.")
    ] = False,
    only_if: OnlyIfFile = None,
    tables: Annotated[
        list[Path] | None, typer.Argument(metavar="[TABLE]...", help=_CHECKED_TABLES)
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The table's column of 0 and 1.")
    ] = None,
    time: TimeColumn = None,
    request: RequestColumn = None,
) -> None:
    """Sample your topics, files or table and say what is in them. Writes nothing."""
    from stream_ftrl.config.loading import build_settings, load_settings
    from stream_ftrl.errors import StreamFtrlError
    from stream_ftrl.sources.samples import Samples
    from stream_ftrl.tools.check import drafting, report
    from stream_ftrl.tools.check.inputs import DEFAULT_SETTINGS, take_sample
    from stream_ftrl.tools.inputs import LogSpan

    if config:
        settings = load_settings(config, overrides)
    else:
        settings = build_settings(DEFAULT_SETTINGS, overrides)
    options.configure_logs(settings.logs)
    span = LogSpan(impressions=impressions or (), clicks=clicks or (), only_if=only_if or ())
    settings, sample = take_sample(settings, tables or None, label, time, request, span, draft)
    if draft:
        drafted = drafting.draft(settings, sample)
        sys.stdout.buffer.write(drafted.text.encode())  # settings are UTF-8 in every locale
        problems = drafted.problems
    elif isinstance(sample, Samples):
        problems = report.print_findings(settings, sample)
    else:
        problems = report.print_table_findings(sample)
    if problems:
        lead = drafting.NEEDS_EDIT if draft else ""
        raise StreamFtrlError(lead + ";\n  ".join(problems) + ".")
