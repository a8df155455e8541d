"""`run` and `train`: the same trainer, fed by its own join or by the workers'."""

from collections.abc import Callable
from typing import Annotated

import typer

from stream_ftrl.commands.options import AcceptGap, ConfigFile, From, Overrides

ForkFrom = Annotated[
    str | None,
    typer.Option(metavar="NAME[@GENERATION]", help="Start as a copy of another model."),
]


def _trainer(role: str, summary: str) -> Callable[..., None]:
    def command(
        config: ConfigFile,
        overrides: Overrides = None,
        start: From = None,
        fork_from: ForkFrom = None,
        accept_gap: AcceptGap = False,
    ) -> None:
        from stream_ftrl.config.loading import load_settings
        from stream_ftrl.config.times import parse_bounds, wall_time
        from stream_ftrl.runtime.process import service
        from stream_ftrl.runtime.trainer import Start, train

        settings, span = load_settings(config, overrides), parse_bounds(start, None, wall_time())
        with service(settings, role) as (board, stop):
            train(settings, Start(span.start, fork_from, accept_gap), board, stop)

    command.__name__, command.__doc__ = role, summary
    return command


run = _trainer("run", "Join and learn until stopped, going on from the newest checkpoint.")
train = _trainer("train", "Learn from the examples that `join` workers write.")
