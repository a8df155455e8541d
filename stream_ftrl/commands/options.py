"""Options that several commands share. Imports stay light here, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The settings file.")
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
ImpressionsFile = Annotated[
    Path | None,
    typer.Option(
        "--impressions", metavar="FILE", help="JSON Lines (or .gz) in place of the topic."
    ),
]
ClicksFile = Annotated[
    Path | None,
    typer.Option("--clicks", metavar="FILE", help="JSON Lines (or .gz) in place of the topic."),
]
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
    bool, typer.Option("--served", help="Add the loss of what could have been served at the time.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def output(flag: str, meaning: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=meaning)
