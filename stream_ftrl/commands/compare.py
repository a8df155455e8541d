from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.commands import options
from stream_ftrl.commands.options import output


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
    examples: options.FromExamples = False,
    flush: options.Flush = False,
    served: options.Served = False,
    report: Annotated[Path | None, output("--report", "Write the table as JSON.")] = None,
    plot: Annotated[Path | None, output("--plot", "Draw loss against non-zero weights.")] = None,
    curves: Annotated[Path | None, output("--curves", "Draw learning curves.")] = None,
) -> None:
    """Train many variants in one pass: optimisers, or a grid of settings."""
    import msgspec

    from stream_ftrl.compare import plots, variants
    from stream_ftrl.compare.comparison import NEAR, Comparison, size_to_reach, sweeps
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.times import parse_bounds, wall_time
    from stream_ftrl.errors import SettingsError, StreamFtrlError
    from stream_ftrl.feed.log_feed import Bounds
    from stream_ftrl.feed.protocol import Feed
    from stream_ftrl.feed.replayed import bounded_feed
    from stream_ftrl.feed.table import table_feed
    from stream_ftrl.files.opening import expand
    from stream_ftrl.files.outputs import check_outputs
    from stream_ftrl.monitoring import logs, terminal
    from stream_ftrl.training.replay import replay

    fixed, span = overrides or [], parse_bounds(start, stop, wall_time())
    settings = load_settings(config, fixed)
    logs.configure(settings.logs)
    check_outputs(
        [report, plot, curves],
        inputs=[config, *expand((impressions or []) + (clicks or []) + (tables or []))],
    )
    for path in filter(None, (plot, curves)):
        plots.check_plot(path)
    if vary:
        chosen = variants.grid(vary, lambda more: load_settings(config, fixed + more))
    else:
        chosen = variants.optimisers(settings)
    highest = max(variant.negative_rate for variant in chosen)
    settings = load_settings(config, [*fixed, f"sampling.negative_rate={highest}"])

    comparison, lag = Comparison(chosen, settings.model), settings.join.lag
    delayed = Comparison(chosen if served else [], settings.model, lag)
    observers = [comparison.observe, delayed.observe] if served else [comparison.observe]
    feed: Feed
    if tables:
        if start or stop or impressions or clicks or examples:
            raise SettingsError("a table is read whole, and in place of impressions and clicks")
        feed = table_feed(
            settings, tables, label, time, request, [v.spec for v in chosen if v.spec]
        )
        if served and feed.last_time is None:
            raise SettingsError("--served needs --time")
    else:
        feed = bounded_feed(settings, Bounds(span, flush), impressions, clicks, examples)
    _, status = replay(settings, feed, observers)
    if not (status.model and status.model.examples):
        raise StreamFtrlError("no impression got a label, so there is nothing to compare.")

    results = comparison.results()
    for result, late in zip(results, delayed.results(), strict=False):
        result["served_log_loss"] = late["log_loss"]
    for result, difference in zip(
        results, (delayed if served else comparison).differences(), strict=True
    ):
        result |= (
            difference._asdict() if result is not results[0] else dict.fromkeys(difference._fields)
        )
    terminal.print_table(results)
    if not vary:
        lines = sweeps(results)
        target = NEAR * min(loss for _, loss in lines[variants.FTRL])
        print(f"\nTo come within {NEAR - 1:.1%} of FTRL's best log loss ({target:.4f}):")
        needs = {family: size_to_reach(points, target) for family, points in lines.items()}
        terminal.print_table([{"family": f, "nonzero_weights": n} for f, n in needs.items()])
    if report:
        report.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if plot:
        plots.loss_against_size(sweeps(results), plot)
    if curves:
        plots.learning_curves(comparison.curves(), curves)
