"""The `stream-ftrl` command."""

import gc
import os
import sys
from typing import Annotated

import typer

from stream_ftrl import __version__
from stream_ftrl.cli import check, live, passes, produce, serving, snapshots
from stream_ftrl.cli.options import Command
from stream_ftrl.errors import StreamFtrlError

app = typer.Typer(
    help="Learn a click model from Kafka while the clicks happen.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts faster, and leaves users' text alone
    pretty_exceptions_enable=False,  # these would print local variables, credentials among them
)
_EVERYDAY = (
    live.demo,
    check.check,
    live.run,
    passes.fit,
    passes.replay,
    passes.compare,
    serving.score,
)
for command in (*_EVERYDAY, serving.serve, produce.produce, live.join, live.train):
    app.command(cls=Command)(command)
app.add_typer(snapshots.app, name="snapshots")


def _print_version(asked: bool) -> None:
    """Answer `--version`, and end the program."""
    if asked:
        print(f"stream-ftrl {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that stand before a command."""


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused here, and they spin at start-up
    # Imports and Kafka messages come in great numbers, and hardly ever form cycles.
    gc.set_threshold(200_000)
    sys.setswitchinterval(0.0005)  # a thread that returns from a kernel soon gets the GIL back
    try:
        app(prog_name="stream-ftrl")
    except (StreamFtrlError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # spares the exit a walk through all of Numba
