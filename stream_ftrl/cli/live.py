"""The commands for live traffic: `run`, `train`, `join`, `status`, `demo` and `produce`."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.cli import allocator, options
from stream_ftrl.cli.options import AcceptGap, AsJson, ConfigFile, ForkFrom, From, Overrides, output

_SIMULATED_RATE = 1000  # impressions a second

Promote = Annotated[
    str | None,
    typer.Option(metavar="NAME[@GENERATION]", help="Put that model in this one's place, once."),
]


def _trainer(role: str, summary: str) -> Callable[..., None]:
    """Return `run` or `train`: one trainer, fed by its own join or by the workers'."""

    def command(
        config: ConfigFile,
        overrides: Overrides = None,
        start: From = None,
        fork_from: ForkFrom = None,
        accept_gap: AcceptGap = False,
        promote: Promote = None,
    ) -> None:
        from stream_ftrl.config.loading import load_settings
        from stream_ftrl.config.times import parse_bounds, wall_time
        from stream_ftrl.metrics.service import service
        from stream_ftrl.trainer.assembly import train
        from stream_ftrl.trainer.reports import reporting
        from stream_ftrl.trainer.start import Start

        settings = load_settings(config, overrides)
        span = parse_bounds(start, None, wall_time())
        allocator.reuse_freed_memory()
        with service(settings, role) as (holder, stop), reporting(holder):
            flags = Start(span.start, fork_from, accept_gap, promote)
            train(settings, flags, holder, stop, from_workers=role == "train")

    command.__name__ = role
    command.__doc__ = summary
    return command


run = _trainer("run", "Join and learn until stopped, going on from the newest checkpoint.")
train = _trainer("train", "Learn from the examples that `join` workers write.")


def join(
    config: ConfigFile,
    overrides: Overrides = None,
    start: From = None,
    accept_gap: AcceptGap = False,
) -> None:
    """Be one of any number of workers that write examples for `train`."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.times import parse_bounds, wall_time
    from stream_ftrl.join.workers.worker import Worker, making_early_examples
    from stream_ftrl.metrics.service import service

    settings = load_settings(config, overrides)
    span = parse_bounds(start, None, wall_time())
    allocator.reuse_freed_memory()
    with service(settings, "join") as (holder, stop):
        worker = Worker(settings, span.start, accept_gap, holder)
        with (
            making_early_examples(settings, span.start) if settings.fresh.enabled else nullcontext()
        ):
            worker.run(stop)


def status(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say what a model is doing, and what to do about it. Exit with 0 only if it is healthy."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.trainer.overview import look_at, settings_flags

    settings = load_settings(config, overrides)
    options.configure_logs(settings.logs)
    overview = look_at(settings, settings_flags(config, overrides or ()))
    print(overview.as_json() if as_json else overview.as_text())
    raise typer.Exit(0 if overview.healthy else 1)


def demo() -> None:
    """Watch a model learn simulated traffic and find a good new ad. Needs no Kafka."""
    from stream_ftrl.tools.simulate.demo import run_demo

    run_demo()


def produce(
    config: options.ConfigFile,
    overrides: options.Overrides = None,
    events: Annotated[
        int | None,
        typer.Option(min=1, help="Write this many impressions, dated in the past, and end."),
    ] = None,
    start: options.From = None,
    rate: Annotated[
        float, typer.Option(min=0.01, help="Impressions a second of event time.")
    ] = _SIMULATED_RATE,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the simulated world.")] = 0,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A labelled log in place of simulated traffic."),
    ] = None,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="Its column of 0 and 1.")] = "click",
    id_column: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="Its ids, if any.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="Its times, if any.")] = None,
    impressions: Annotated[
        Path | None, output("--impressions", "Write JSON Lines in place of the topic.")
    ] = None,
    clicks: Annotated[
        Path | None, output("--clicks", "Write JSON Lines in place of the topic.")
    ] = None,
) -> None:
    """Write simulated traffic, live until stopped, or a labelled CSV log."""
    from collections.abc import Iterable

    from stream_ftrl.config.base import SECOND
    from stream_ftrl.config.events import as_tuple
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.times import parse_time, wall_time
    from stream_ftrl.errors import SettingsError
    from stream_ftrl.metrics import logs
    from stream_ftrl.metrics.service import stop_on_signals
    from stream_ftrl.sources.kafka.client import connect
    from stream_ftrl.tables.labelled import Columns
    from stream_ftrl.tables.table import Table
    from stream_ftrl.tools.outputs import check_outputs
    from stream_ftrl.tools.simulate import messages as topics
    from stream_ftrl.tools.simulate.labelled_csv import LabelledCsv
    from stream_ftrl.tools.simulate.messages import EventBatch, write_lines
    from stream_ftrl.tools.simulate.traffic import LATEST_CLICK, Traffic, paced

    settings = load_settings(config, overrides)
    now = wall_time()
    logs.configure(settings.logs)
    if settings.only_if:
        raise SettingsError(
            "`produce` writes no events for `only_if`, so every impression would be unconfirmed. "
            "Pass --set only_if=null, both here and to the command that learns."
        )
    if bool(impressions) != bool(clicks) or (impressions and not (csv or events)):
        raise SettingsError("files need --impressions and --clicks, and --events or --csv")
    if csv and (events or start):
        raise SettingsError("--events and --from are for simulated traffic, not for --csv")
    check_outputs([impressions, clicks], inputs=[config, csv])

    with stop_on_signals() as stop:
        batches: Iterable[EventBatch]
        if csv:
            columns = Columns(label, time, id=(id_column,) if id_column else ())
            batches = LabelledCsv(Table(csv), columns, settings, rate, now)
        else:
            if start:
                first = parse_time(start, now)
            elif events:  # far enough back that even the latest click is in the past
                duration = events * SECOND / rate + settings.join.window * LATEST_CLICK + 1
                first = now - int(duration)
            else:
                first = now
            traffic = Traffic(
                events_per_second=rate, start=first, window=settings.join.window, seed=seed
            )
            batches = paced(traffic, events, stop)
        if impressions and clicks:
            shown, clicked = write_lines(batches, impressions, clicks)
        else:
            connect(settings.client)
            # Where a side has several topics, the first is written.
            impression_topic = topics.Topic(as_tuple(settings.impressions.topic)[0])
            click_topic = topics.Topic(as_tuple(settings.clicks.topic)[0])
            shown, clicked = topics.produce(settings.client, batches, impression_topic, click_topic)
    print(f"Wrote {shown:,} impressions and {clicked:,} clicks.")
