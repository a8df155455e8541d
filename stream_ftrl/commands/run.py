"""`run` and `train`: the same trainer, fed by its own join or by the workers'."""

from collections.abc import Callable
from typing import Annotated

import typer

from stream_ftrl.commands.options import AcceptGap, ConfigFile, ForkFrom, From, Overrides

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
        from stream_ftrl.feed.topics import JoinedTopics, MergedTopics
        from stream_ftrl.live.plan import Start
        from stream_ftrl.live.running import train
        from stream_ftrl.monitoring.service import service

        settings, span = load_settings(config, overrides), parse_bounds(start, None, wall_time())
        with service(settings, role) as (holder, stop):
            feeds = MergedTopics if role == "train" else JoinedTopics
            train(settings, feeds, Start(span.start, fork_from, accept_gap, promote), holder, stop)

    command.__name__, command.__doc__ = role, summary
    return command


run = _trainer("run", "Join and learn until stopped, going on from the newest checkpoint.")
train = _trainer("train", "Learn from the examples that `join` workers write.")
