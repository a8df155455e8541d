from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated

import typer

from stream_ftrl.cli.options import AcceptGap, ConfigFile, ForkFrom, From, Overrides

# MERGED: `run` and `train`: the same trainer, fed by its own join or by the workers'.

Promote = Annotated[
    str | None,
    typer.Option(metavar="NAME[@GENERATION]", help="Put that model in this one's place, once."),
]


def _trainer(role: str, summary: str) -> Callable[..., None]:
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
        from stream_ftrl.join.opening import JoinedTopics, MergedTopics
        from stream_ftrl.metrics.service import service
        from stream_ftrl.trainer.assembly import train
        from stream_ftrl.trainer.start import Start

        settings, span = load_settings(config, overrides), parse_bounds(start, None, wall_time())
        with service(settings, role) as (holder, stop):
            feeds = MergedTopics if role == "train" else JoinedTopics
            train(settings, feeds, Start(span.start, fork_from, accept_gap, promote), holder, stop)

    command.__name__, command.__doc__ = role, summary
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

    settings, span = load_settings(config, overrides), parse_bounds(start, None, wall_time())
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
