"""What a release made public, every later release keeps. `golden/released.json` only ever grows."""

import inspect
import json

import pytest
import typer
from pydantic import BaseModel

import stream_ftrl
from stream_ftrl import Scorer, errors
from stream_ftrl.cli import app
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.monitoring.catalogue import CATALOGUE
from stream_ftrl.monitoring.status import Phase
from tests.commands.test_replay import replay
from tests.test_formats import GOLDEN


def commands(command=None, prefix="stream-ftrl"):
    command = command or typer.main.get_command(app)
    yield prefix
    for parameter in command.params:
        yield from (f"{prefix} {name}" for name in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{prefix} {name}")


def setting_keys(section, prefix=""):
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from setting_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def scorer_members():
    for name, member in inspect.getmembers(Scorer):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield name
            if callable(member):
                for at, each in enumerate(inspect.signature(member).parameters.values()):
                    yield f"{name}: {each.name}, {each.kind.description}, at {at}"


def surface(directory):
    settings = build_settings({"name": "x", "features": {"x": "category"}})
    report = replay(directory, GOLDEN / "impressions.jsonl", GOLDEN / "clicks.jsonl")
    metrics = [metric for group in CATALOGUE for metric in group.metrics]
    failures = [kind for kind in vars(errors).values() if hasattr(kind, "exit_code")]
    return {
        "commands and flags": list(commands()),
        "settings": [*setting_keys(settings), *setting_keys(FeatureSettings(), "features.*.")],
        "metrics": [f"{m.kind} {m.name}{{{','.join(m.labels)}}}" for m in metrics],
        "states": list(Phase),
        "report": [*report, *(f"{s}.{k}" for s in ("impressions", "clicks") for k in report[s])],
        "exit codes": [f"{kind.__name__} {kind.exit_code}" for kind in failures],
        "package": stream_ftrl.__all__,
        "Scorer": list(scorer_members()),
    }


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface(tmp_path_factory.mktemp("surface"))


RELEASED = json.loads((GOLDEN / "released.json").read_text())


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_that_was_released_is_gone(today, part):
    assert [name for name in RELEASED[part] if name not in today[part]] == []
