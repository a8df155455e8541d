"""The `stream-ftrl` command."""

import sys

import typer

from stream_ftrl.commands import check, compare, demo, join, produce, replay, run, score, snapshots
from stream_ftrl.errors import StreamFtrlError

app = typer.Typer(
    help="Learn a click model from Kafka while the clicks happen.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts faster, and leaves users' text alone
    pretty_exceptions_enable=False,  # these would print local variables, credentials among them
)
_EVERYDAY = demo.demo, check.check, run.run, replay.replay, compare.compare, score.score
for command in (*_EVERYDAY, produce.produce, join.join, run.train):
    app.command()(command)
app.add_typer(snapshots.app, name="snapshots")


def main() -> None:
    try:
        app(prog_name="stream-ftrl")
    except (StreamFtrlError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
