"""What the commands have in common: their options, the checks on them, and their logs.

Imports stay light here, so that `--help` is quick.
"""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError

if TYPE_CHECKING:
    from stream_ftrl.config.settings import LogSettings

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
WeightColumn = Annotated[
    str | None, typer.Option("--weight", metavar="COLUMN", help="Each row's importance weight.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def output(flag: str, meaning: str) -> Any:
    """Return an option that names a file to write."""
    return typer.Option(flag, metavar="FILE", help=meaning)


class Command(TyperCommand):
    """Refuses options that would be misread: one given twice, or one that is not text."""

    def make_parser(self, context: Any) -> Any:
        """Return a parser that refuses a repeated option. Typer's would keep the last value."""
        parser: Any = super().make_parser(context)
        parse = parser.parse_args

        def parse_and_check(args: list[str]) -> Any:
            values, leftovers, given = parse(args)
            _refuse_repeats(given)
            return values, leftovers, given

        parser.parse_args = parse_and_check
        return parser

    def invoke(self, context: Any) -> Any:
        """Run the command, if the locale could decode all of its options."""
        for option in self.params:
            value = context.params.get(option.name)
            texts = value if isinstance(value, list | tuple) else [value]
            for text in texts:
                if isinstance(text, str):  # a path may be any bytes, and is no str
                    check_encoding(text, option.opts[0])
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode a field's name
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().invoke(context)


def _refuse_repeats(given: list[Any]) -> None:
    """Refuse an option that takes one value and is listed twice among those given."""
    for option in given:
        takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        if takes_one and given.count(option) > 1:
            raise SettingsError(f"{option.opts[0]} is given twice, and takes one value")


def configure_logs(settings: "LogSettings") -> None:
    """Set up the logs of a command that ends by itself.

    It names a failure of Kafka once, as its error. Kafka's clients would log each reconnection.
    """
    import logging

    from stream_ftrl.metrics import logs

    logs.configure(settings)
    logging.getLogger("stream_ftrl.librdkafka").disabled = True
