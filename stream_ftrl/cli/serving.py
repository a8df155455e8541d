"""`score`, `serve` and `evaluate`: use a weights file, or what a trainer publishes."""

import sys
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_ftrl.cli import options
from stream_ftrl.errors import SettingsError, StreamFtrlError

if TYPE_CHECKING:
    from stream_ftrl.serving.served_model import ServedModel
    from stream_ftrl.serving.source import ModelSource

_DECISIONS = "JSON Lines (or .gz, .zst): files, globs or folders."

Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME=FILE", help="Weights, or settings. Repeatable."),
]
Score = Annotated[
    str | None, typer.Option(metavar="FORMULA", help="What to choose by, as in 'bid * click'.")
]
Uniform = Annotated[
    float,
    typer.Option(min=0, max=1, metavar="SHARE", help="Make so many exploring choices at random."),
]


def score(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    overrides: options.Overrides = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each field and pair adds.")
    ] = False,
) -> None:
    """Predict clicks for JSON Lines of impressions on standard input."""
    from stream_ftrl.serving.scorer import score_lines
    from stream_ftrl.sources.files import LineSource

    file = weights or config
    if not file or (weights and config):
        raise SettingsError("give either --weights FILE or -c FILE")
    with closing(_open(file, bool(config), overrides)) as source:
        lines = LineSource("standard input", sys.stdin.buffer, eager=True)  # type: ignore[arg-type]
        malformed = score_lines(source, lines, sys.stdout.buffer, explain)
        if malformed:
            print(f"Malformed lines, which have an `error`: {malformed:,}", file=sys.stderr)


def serve(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    models: Models = None,
    score: Score = None,
    uniform: Uniform = 0.0,
    experiment: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Split /v1/choose by this file's `experiment`."),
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
    from stream_ftrl.config.loading import load_experiment
    from stream_ftrl.serving.exploration import checked_share
    from stream_ftrl.serving.http import launch

    launch.check_access(host, no_token)
    if models:
        served = [launch.Model(*_parse_model(text)) for text in models]
    else:
        served = [launch.Model(name=None, file=str(weights or config), follows=bool(config))]
    plan = launch.Plan(
        models=served,
        score=score,
        uniform=checked_share(uniform),
        experiment=load_experiment(experiment, overrides).model_dump() if experiment else {},
        overrides=overrides or [],
        max_body_bytes=max_body_bytes,
        max_candidates=max_candidates,
    )
    launch.serve(plan, host, port, workers)


def evaluate(
    decisions: Annotated[list[Path], typer.Argument(metavar="DECISIONS...", help=_DECISIONS)],
    weights: options.WeightsFile = None,
    models: Models = None,
    score: Score = None,
    explore: Annotated[bool, typer.Option("--explore", help="Judge it as it explores.")] = False,
    uniform: Uniform = 0.0,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Take the clicks from this join."),
    ] = None,
    overrides: options.Overrides = None,
    impressions: options.ImpressionsFile = None,
    clicks: options.ClicksFile = None,
    only_if: options.OnlyIfFile = None,
    flush: options.Flush = False,
    as_json: options.AsJson = False,
) -> None:
    """Estimate what a model and a score would have earned on logged decisions."""
    import msgspec

    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.settings import LogSettings
    from stream_ftrl.serving.exploration import checked_share
    from stream_ftrl.serving.formula import Formula, check_all_used
    from stream_ftrl.serving.offline.evaluation import Evaluation
    from stream_ftrl.tools.evaluation import add_files, join_labels, summary
    from stream_ftrl.tools.inputs import LogSpan

    if bool(weights) == bool(models):
        raise SettingsError("give either --weights FILE, or else --model NAME=FILE")
    if (impressions or clicks or only_if or flush) and not config:
        raise SettingsError("give -c FILE too, whose settings say how to join the clicks")
    if uniform and not explore:
        raise SettingsError("--uniform is a part of exploration, so give --explore too")
    settings = load_settings(config, overrides) if config else None
    options.configure_logs(settings.logs if settings else LogSettings())
    named = [(weights.stem, str(weights), False)] if weights else map(_parse_model, models or [])
    served = _current_models(named, overrides)
    formula = Formula(score, list(served))
    check_all_used(list(served), [formula])

    id_parts = len(settings.impressions.id_parts) if settings else 0
    evaluation = Evaluation(formula, served, explore, checked_share(uniform), id_parts)
    add_files(evaluation, decisions)
    log = LogSpan(
        impressions=impressions or (), clicks=clicks or (), only_if=only_if or (), flush=flush
    )
    result = evaluation.estimate(partial(join_labels, settings, log) if settings else None)
    print(msgspec.json.encode(result).decode() if as_json else summary(result))
    if not result.decisions:
        raise StreamFtrlError(f"{result.reason}.")


def _current_models(
    named: Iterable[tuple[str, str, bool]], overrides: list[str] | None
) -> dict[str, "ServedModel"]:
    """Return each model by its name: that of a file, or the version that is now published."""
    models = {}
    for name, file, follows in named:
        if name in models:
            raise SettingsError(f"two models are named {name!r}")
        with closing(_open(Path(file), follows, overrides)) as source:
            models[name] = source.model
    return models


def _open(file: Path, follows: bool, overrides: list[str] | None) -> "ModelSource":
    """Open a weights file, or the topic of the settings that it `follows`."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.serving.source import FollowingSource, ModelSource
    from stream_ftrl.snapshots.weights.file import read_weights

    if not follows:
        return ModelSource(read_weights(file))
    settings = load_settings(file, overrides)
    return FollowingSource(settings.topic("weights"), settings.client, timeout=0)


def _parse_model(text: str) -> tuple[str, str, bool]:
    """Return the name and the file of `NAME=FILE`, and whether that holds settings to follow."""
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
    return name, file, not holds_weights
