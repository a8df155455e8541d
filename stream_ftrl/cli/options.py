"""Options that several commands share. Imports stay light here, so that `--help` is quick."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError

ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The settings file.")
]
WeightsFile = Annotated[
    Path | None, typer.Option("--weights", metavar="FILE", help="A weights file.")
]
FollowedConfig = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="Follow this model's weights topic."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in join.window=5m."),
]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="TIME", help="Start at this time: ISO 8601, or an age like 3d."),
]
To = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Stop before this time.")]
AcceptGap = Annotated[
    bool, typer.Option("--accept-gap", help="Keep the model and go on, though input was lost.")
]
_FILES = "JSON Lines (or .gz, .zst) in place of the topic: a file, a glob or a folder. Repeatable."
ImpressionsFile = Annotated[
    list[Path] | None, typer.Option("--impressions", metavar="FILE", help=_FILES)
]
ClicksFile = Annotated[list[Path] | None, typer.Option("--clicks", metavar="FILE", help=_FILES)]
OnlyIfFile = Annotated[list[Path] | None, typer.Option("--only-if", metavar="FILE", help=_FILES)]
FromExamples = Annotated[
    bool, typer.Option("--examples", help="Read the examples topic that `join` writes.")
]
Flush = Annotated[
    bool, typer.Option("--flush", help="The input is complete: label its last impressions too.")
]
Skips = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="FROM..TO", help="Do not learn this span of event time."),
]
Force = Annotated[bool, typer.Option("--force", help="Allow a skip that ends in the future.")]
Served = Annotated[
    bool, typer.Option("--served/--no-served", help="Judge by what could have been served.")
]
ForkFrom = Annotated[
    str | None,
    typer.Option(metavar="NAME[@GENERATION]", help="Start as a copy of a saved model."),
]
TimeColumn = Annotated[
    str | None, typer.Option("--time", metavar="COLUMN", help="Learn in the order of these times.")
]
RequestColumn = Annotated[
    str | None,
    typer.Option("--request", metavar="COLUMN", help="The id of rows that were shown together."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def output(flag: str, meaning: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=meaning)


class Command(TyperCommand):
    """Refuses options that would be misread: one given twice, or one that is not text."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        given = self.make_parser(context).parse_args(list(arguments))[2]
        for option in given:
            if given.count(option) > 1 and not (
                option.multiple or getattr(option, "is_flag", False)
            ):
                raise SettingsError(f"{option.opts[0]} is given twice, and takes one value")
        return super().parse_args(context, arguments)

    def invoke(self, context: Any) -> Any:
        for option in self.params:
            value = context.params.get(option.name)
            for text in value if isinstance(value, list | tuple) else [value]:
                if isinstance(text, str):  # a path may be any bytes, and is no str
                    check_encoding(text, option.opts[0])
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not spell a field's name
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().invoke(context)


# MERGED: Ends a command that has nothing to save, so that it leaves no file behind.


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM unwind the stack, and exit with the code that a shell would give."""
    received = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # DuckDB and Numba turn the exception into ones of their own
            raise SystemExit(128 + received[0]) from None
