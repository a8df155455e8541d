import json
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.commands import options
from stream_ftrl.commands.options import output


def replay(
    config: options.ConfigFile,
    overrides: options.Overrides = None,
    start: options.From = None,
    stop: options.To = None,
    impressions: options.ImpressionsFile = None,
    clicks: options.ClicksFile = None,
    examples: options.FromExamples = False,
    flush: options.Flush = False,
    skips: options.Skips = None,
    force: options.Force = False,
    served: options.Served = False,
    report: Annotated[Path | None, output("--report", "Write counts and quality as JSON.")] = None,
    predictions: Annotated[
        Path | None, output("--predictions", "Write them as JSON Lines.")
    ] = None,
    weights_out: Annotated[
        Path | None, output("--weights-out", "Write a file to score with.")
    ] = None,
    plot: Annotated[Path | None, output("--plot", "Draw the learning curve.")] = None,
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="Save a new model for `run`.")
    ] = None,
) -> None:
    """Learn from a span of the topics, or from files, and report."""
    from stream_ftrl.compare import plots
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.times import parse_bounds, parse_span, wall_time
    from stream_ftrl.feed.log_feed import Bounds
    from stream_ftrl.feed.replayed import bounded_feed
    from stream_ftrl.files.opening import expand
    from stream_ftrl.files.outputs import check_outputs
    from stream_ftrl.monitoring import logs, terminal
    from stream_ftrl.serving.weights_file import write_weights
    from stream_ftrl.training import replay as replaying
    from stream_ftrl.training.learner import Learner
    from stream_ftrl.training.pipeline import Observer
    from stream_ftrl.training.served import ServedLoss, early_rows
    from stream_ftrl.training.skips import check_over

    settings, now, started = load_settings(config, overrides), wall_time(), time.monotonic()
    logs.configure(settings.logs)
    bounds = Bounds(parse_bounds(start, stop, now), flush)
    skipped = [parse_span(text, now) for text in skips or ()]
    check_outputs(
        [report, predictions, weights_out, plot],
        inputs=[config, *expand((impressions or []) + (clicks or []))],
    )
    curve = plots.Curve()
    observers: list[Observer] = []
    if plot:
        plots.check_plot(plot)
        observers.append(curve.observe)
    early = None
    if served and settings.fresh.enabled:
        short = bounded_feed(settings.early(), bounds, impressions, clicks)
        early = early_rows(short, Learner(settings, skipped))
    if serving := ServedLoss(settings, early) if served else None:
        observers.append(serving.observe)
    if name:
        check_over([] if force else skipped, now)
        replaying.check_name_is_free(settings.renamed(name))

    feed = bounded_feed(settings, bounds, impressions, clicks, examples)
    source, settings = settings.topic("examples"), settings.renamed(name or settings.name)
    with ExitStack() as stack:
        if predictions:
            file = stack.enter_context(predictions.open("wb"))
            observers.append(replaying.prediction_writer(settings, file))
        pipeline, status = replaying.replay(settings, feed, observers, skipped)

    learner = pipeline.settled()
    if serving:
        status = replace(status, served=serving.evaluator.overall())
    digest = learner.model.digest()
    if report:
        report.write_text(json.dumps(replaying.report(status, digest), indent=2) + "\n")
    if weights_out:
        write_weights(weights_out, learner.model, settings, feed.clock, wall_time())
    if plot:
        plots.learning_curves({settings.name: curve.points()}, plot)
    terminal.print_summary(status, digest, time.monotonic() - started)
    if name:
        replaying.save_as(settings, pipeline)
        command = f"train --set examples.topic={source}" if examples else "run"
        print(f"Saved. Continue with your settings and: stream-ftrl {command} --set name={name}")
