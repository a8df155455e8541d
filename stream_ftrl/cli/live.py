"""The commands that run until they are stopped: `run`, `train`, `join` and `demo`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated

import typer

from stream_ftrl.cli.options import AcceptGap, ConfigFile, ForkFrom, From, Overrides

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
        from stream_ftrl.trainer.start import Start

        settings = load_settings(config, overrides)
        span = parse_bounds(start, None, wall_time())
        with service(settings, role) as (holder, stop):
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
    with service(settings, "join") as (holder, stop):
        worker = Worker(settings, span.start, accept_gap, holder)
        with (
            making_early_examples(settings, span.start) if settings.fresh.enabled else nullcontext()
        ):
            worker.run(stop)


def demo() -> None:
    """Watch a model learn simulated traffic and find a good new ad. Needs no Kafka."""
    from stream_ftrl.tools.simulate.demo import run_demo

    run_demo()
