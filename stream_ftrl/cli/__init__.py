"""The `stream-ftrl` command.

Each subcommand is a function: its parameters are the flags, and its docstring is the help. It
imports what it needs only when it runs, so that `--help` loads neither Numba nor Kafka's client.
"""

import gc
import os
import sys
from typing import Annotated

import typer

from stream_ftrl import __version__
from stream_ftrl.cli import live, passes, serving, snapshots
from stream_ftrl.cli.options import Command
from stream_ftrl.cli.signals import exit_on_signals
from stream_ftrl.errors import StreamFtrlError

app = typer.Typer(
    help="Learn a click model from Kafka while the clicks happen.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts faster, and leaves users' text alone
    pretty_exceptions_enable=False,  # these would print local variables, credentials among them
)
# In the order of the help: the everyday ones first.
_COMMANDS = (
    live.demo,
    passes.check,
    live.run,
    live.status,
    passes.fit,
    passes.replay,
    passes.compare,
    serving.score,
    serving.serve,
    serving.evaluate,
    live.produce,
    live.join,
    live.train,
)
for command in _COMMANDS:
    app.command(cls=Command)(command)
app.add_typer(snapshots.app, name="snapshots")


def _print_version(asked: bool) -> None:
    """Print the version if `--version` is given, and end the program."""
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


class _WithoutPandas:
    """Hides pandas. No command sees a frame, but PyArrow would wait for that import to check."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def main() -> None:
    """Run the command line. An expected error becomes a message and an exit code."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused here, and they spin at start-up
    # Imports and Kafka messages come in great numbers, and hardly ever form cycles.
    gc.set_threshold(200_000)
    sys.setswitchinterval(0.0005)  # a thread that returns from a kernel soon gets the GIL back
    sys.meta_path.insert(0, _WithoutPandas())
    try:
        with exit_on_signals():
            app(prog_name="stream-ftrl")
    except (StreamFtrlError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # saves the exit a walk through all of Numba
