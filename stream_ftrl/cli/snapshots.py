"""`snapshots`: look at what a model has stored, and steer its running writer.

`list`, `show` and `export` only read the model's topics, and `delete` removes them. The others
send a request through Kafka to the trainer, which is the model's one writer, and wait for the
checkpoint that records it.
"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_ftrl.cli import options
from stream_ftrl.cli.options import AsJson, Command, ConfigFile, Force, Overrides, Skips
from stream_ftrl.errors import SettingsError, StreamFtrlError

if TYPE_CHECKING:
    from stream_ftrl.config.settings import Settings

app = typer.Typer(
    help="List, take, export, pin, roll back, forget and delete.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _load(config: Path, overrides: list[str] | None) -> "Settings":
    """Return the settings, and set up logging by them."""
    from stream_ftrl.config.loading import load_settings

    settings = load_settings(config, overrides)
    options.configure_logs(settings.logs)
    return settings


def _ask(settings: "Settings", **request: Any) -> None:
    """Send a request to the model's writer, wait until it is carried out, and say so."""
    from stream_ftrl.snapshots.manifests import Request
    from stream_ftrl.trainer.operations import ask_writer

    print(ask_writer(settings, Request(**request)))


@app.command("list", cls=Command)
def list_snapshots(
    config: ConfigFile,
    overrides: Overrides = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="List published versions instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the checkpoints, oldest first."""
    from stream_ftrl.metrics.terminal import print_table
    from stream_ftrl.trainer import operations

    settings = _load(config, overrides)
    rows = operations.list_weights(settings) if weights else operations.list_checkpoints(settings)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(rows, f"The model {settings.name} has none yet.")


@app.command(cls=Command)
def show(
    config: ConfigFile,
    generation: Annotated[int | None, typer.Argument(help="By default, the newest.")] = None,
    overrides: Overrides = None,
) -> None:
    """Print all about a checkpoint, and what is being served, as JSON."""
    from stream_ftrl.trainer.operations import describe

    print(json.dumps(describe(_load(config, overrides), generation), indent=2))


@app.command(cls=Command)
def export(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    generation: Annotated[
        int | None, typer.Option(help="Take a checkpoint's weights instead.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write the weights that are being served to a file."""
    from stream_ftrl.tools.outputs import check_outputs
    from stream_ftrl.trainer.operations import export_weights

    check_outputs([file], inputs=[config])
    print(export_weights(_load(config, overrides), file, generation))


@app.command(cls=Command)
def checkpoint(config: ConfigFile, overrides: Overrides = None) -> None:
    """Have the running trainer write a checkpoint now, and print its generation."""
    from stream_ftrl.trainer.operations import take_checkpoint

    print(take_checkpoint(_load(config, overrides)))


@app.command(cls=Command)
def pin(
    config: ConfigFile,
    version: Annotated[int, typer.Argument(help="From `snapshots list --weights`.")],
    overrides: Overrides = None,
) -> None:
    """Serve an earlier version of the weights, and freeze."""
    _ask(_load(config, overrides), action="pin", target=version)


@app.command(cls=Command)
def freeze(config: ConfigFile, overrides: Overrides = None) -> None:
    """Stop publishing. Learning goes on."""
    _ask(_load(config, overrides), action="freeze")


@app.command(cls=Command)
def resume(config: ConfigFile, overrides: Overrides = None) -> None:
    """End a freeze. The gate still judges each version."""
    _ask(_load(config, overrides), action="resume")


@app.command(cls=Command)
def accept(config: ConfigFile, overrides: Overrides = None) -> None:
    """Accept the labels that the gate holds back. Only if you know that they are right."""
    _ask(_load(config, overrides), action="accept")


@app.command(cls=Command)
def rollback(
    config: ConfigFile,
    generation: Annotated[int, typer.Argument(help="From `snapshots list`.")],
    skips: Skips = None,
    overrides: Overrides = None,
    force: Force = False,
) -> None:
    """Go back to a checkpoint, serve it, and learn on from there."""
    from stream_ftrl.config.times import parse_span, wall_time
    from stream_ftrl.trainer.requests import check_over

    spans = [parse_span(text, wall_time()) for text in skips or ()]
    if not force:
        check_over(spans, wall_time())
    _ask(_load(config, overrides), action="rollback", target=generation, skips=spans)


@app.command(cls=Command)
def unskip(
    config: ConfigFile,
    span: Annotated[str, typer.Argument(metavar="FROM..TO", help="From `snapshots show`.")],
    overrides: Overrides = None,
) -> None:
    """Remove the skips that overlap a span. A rollback then learns what they left out."""
    from stream_ftrl.config.times import parse_span, wall_time

    _ask(_load(config, overrides), action="unskip", skips=[parse_span(span, wall_time())])


@app.command(cls=Command)
def forget(
    config: ConfigFile,
    features: Annotated[list[str], typer.Argument(metavar="FIELD=VALUE...")],
    overrides: Overrides = None,
) -> None:
    """Take features out of the model and the served weights, for good."""
    from stream_ftrl.events.features import FeatureSpec
    from stream_ftrl.trainer.operations import hashed_features

    settings = _load(config, overrides)
    hashed = hashed_features(features)
    _ask(settings, action="forget", features=hashed)
    spec = FeatureSpec.of(settings)
    for name, cross in spec.fields.items():
        unlisted = {part for part in cross.of if not spec.reading(part)}
        forgotten = hashed.keys() & cross.of
        if any(unlisted - {field} for field in forgotten):
            print(f"The cross {name} keeps its weights until they expire: a part is no feature.")


@app.command(cls=Command)
def delete(
    config: ConfigFile,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a stopped model's own topics and consumer groups, for good."""
    from stream_ftrl.tools.deletion import Deletion

    settings = _load(config, overrides)
    deletion = Deletion(settings)
    deletion.check_stopped()
    belongings = deletion.belongings()
    for topic, reason in belongings.spared.items():
        print(f"The topic {topic} stays: {reason}.")
    if not (belongings.topics or belongings.groups):
        print(f"The model {settings.name} has nothing to delete.")
        return
    print("To delete:")
    for topic in belongings.topics:
        print(f"  topic {topic}")
    for group in belongings.groups:
        print(f"  group {group}")
    if not yes:
        _confirm(settings.name)
        deletion.check_stopped()  # the question may have stood for long
    deletion.delete(belongings)
    print(f"Deleted the model {settings.name}.")


def _confirm(name: str) -> None:
    """Raise unless a person types the model's name."""
    sys.stdout.flush()  # the list comes first, through a pipe too
    if not (sys.stdin and sys.stdin.isatty()):
        raise SettingsError("nothing was deleted: there is no terminal to confirm in. Pass --yes.")
    print(f"This cannot be undone. Type {name} to go on: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != name:
        raise StreamFtrlError("nothing was deleted: that is not the model's name.")
