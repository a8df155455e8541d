"""`score` and `serve`: predict with a weights file, or with what a trainer publishes."""

import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_ftrl.cli import options
from stream_ftrl.errors import SettingsError

if TYPE_CHECKING:
    from stream_ftrl.serving.http.launch import Model


def score(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    overrides: options.Overrides = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each field and pair adds.")
    ] = False,
) -> None:
    """Predict clicks for JSON Lines of impressions on standard input."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.serving.scorer import score_lines
    from stream_ftrl.serving.source import FollowingSource, ModelSource
    from stream_ftrl.snapshots.weights.file import read_weights
    from stream_ftrl.sources.files import LineSource

    if config and not weights:
        settings = load_settings(config, overrides)
        source: ModelSource = FollowingSource(settings.topic("weights"), settings.client, timeout=0)
    elif weights and not config:
        source = ModelSource(read_weights(weights))
    else:
        raise SettingsError("give either --weights FILE or -c FILE")
    with closing(source):
        lines = LineSource("standard input", sys.stdin.buffer, eager=True)  # type: ignore[arg-type]
        malformed = score_lines(source, lines, sys.stdout.buffer, explain)
        if malformed:
            print(f"Malformed lines, which have an `error`: {malformed:,}", file=sys.stderr)


def serve(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", metavar="NAME=FILE", help="Settings to follow, or weights. Repeatable."
        ),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(metavar="FORMULA", help="What /v1/choose goes by, as in 'bid * click'."),
    ] = None,
    overrides: options.Overrides = None,
    host: Annotated[str, typer.Option(help="In a container, use 0.0.0.0.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Answer anyone, even off loopback.")
    ] = False,
    workers: Annotated[int, typer.Option(min=1, help="Processes, which share the weights.")] = 1,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Of a request's body.")] = 2**20,
    max_candidates: Annotated[int, typer.Option(min=1, help="In a request.")] = 2000,
) -> None:
    """Rank and choose over HTTP. Off loopback, it needs a bearer token in STREAM_FTRL_TOKEN."""
    if bool(weights) + bool(config) + bool(models) != 1:
        raise SettingsError("give either --weights FILE or -c FILE, or else --model NAME=FILE")
    if not (find_spec("uvicorn") and find_spec("starlette")):
        raise SettingsError("serve needs its extra: pip install 'stream-ftrl[serve]'")
    from stream_ftrl.serving.http import launch

    launch.check_access(host, no_token)
    if models:
        served = [_parse_model(text) for text in models]
    else:
        served = [launch.Model(name=None, file=str(weights or config), follows=bool(config))]
    plan = launch.Plan(served, score, overrides or [], max_body_bytes, max_candidates)
    launch.serve(plan, host, port, workers)


def _parse_model(text: str) -> "Model":
    """Return the model that `NAME=FILE` names. The file's start tells settings from weights."""
    from stream_ftrl.serving.http.launch import Model

    name, _, file = text.partition("=")
    if not (name and file):
        raise SettingsError(f"--model {text!r}: expected NAME=FILE, as in click=click.yaml")
    try:
        with Path(file).open("rb") as stream:
            start = stream.read(8)
    except OSError as error:
        raise SettingsError(f"cannot read {file}: {error.strerror}") from None
    # Weights start with a length in 8 bytes, and no text has four zeros in a row.
    holds_weights = start[4:] == bytes(4)
    return Model(name=name, file=file, follows=not holds_weights)
