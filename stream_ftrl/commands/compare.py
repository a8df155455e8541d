from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.commands import options
from stream_ftrl.commands.options import output
from stream_ftrl.commands.signals import exit_on_signals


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

    from stream_ftrl.compare import plots, variants
    from stream_ftrl.compare.comparison import NEAR, size_to_reach
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.errors import SettingsError
    from stream_ftrl.files.opening import expand
    from stream_ftrl.files.outputs import check_outputs
    from stream_ftrl.monitoring import logs, terminal
    from stream_ftrl.offline.comparing import compare_variants
    from stream_ftrl.offline.inputs import LogSpan, TableRows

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
