"""What a release made public stays, unless CHANGELOG.md gives the upgrade step."""

import inspect
import json
import re
import zlib
from xml.etree import ElementTree

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typer.testing import CliRunner

import stream_ftrl
from stream_ftrl import Chooser, Scorer, errors
from stream_ftrl.cli import app
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.status import Phase
from stream_ftrl.serving.http.launch import TOKEN
from stream_ftrl.serving.http.metrics import ServerMetrics
from stream_ftrl.serving.http.routes import Guards, Routes, description
from tests.golden import GOLDEN

ROOT = GOLDEN.parents[1]
JAVA = ROOT / "deploy/java"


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


def parameters(name, function):
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}: {each.name}, {each.kind.description}, at {at}"


def members(public_class):
    for name, member in inspect.getmembers(public_class):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield name
            if callable(member):
                yield from parameters(name, member)


def functions():
    for name in ("fit", "replay", "compare", "draft"):
        for each in parameters(name, getattr(stream_ftrl, name)):
            yield re.sub(r"(keyword-only), at \d+", r"\1", each)  # their order is free


def results(result):
    ranking = result.scorer.rank({}, [])
    yield from (f"result.{name}" for name in dir(result) if not name.startswith("_"))
    yield from (f"result.predictions.{name}" for name in result.predictions)
    yield from (f"ranking.{name}" for name in vars(ranking))
    choice = Chooser({"click": result.scorer}).choose({}, [{"features": {"ad": 24}}])
    yield from (f"choice.{name}" for name in vars(choice))


def report_keys(report):
    yield from report
    for name in ("impressions", "clicks", "confirmations"):
        yield from (f"{name}.{key}" for key in report[name])
    for name, figures in report["logged_prediction"].items():
        yield from (f"logged_prediction.{name}.{key}" for key in figures)
    for figures in report["slices"]["site"].values():
        yield from (f"slices.*.*.{key}" for key in figures)


def json_keys(body):
    def keys(schema):
        for name, inner in schema.get("items", schema).get("properties", {}).items():
            yield name
            yield from (f"{name}.{key}" for key in keys(inner))

    return keys(body.get("content", {}).get("application/json", {}).get("schema", {}))


def routes():
    for route in Routes({"x": None}, None, 0, Guards("", 1, 1), None).application().routes:
        yield from (f"{method} {route.path}" for method in sorted(route.methods - {"HEAD"}))
    for path, methods in description(1, guarded=True)["paths"].items():
        if post := methods.get("post"):
            yield from (f"{path} takes {key}" for key in json_keys(post["requestBody"]))
            for code, answer in post["responses"].items():
                yield from (f"{path} answers {code} with {key}" for key in json_keys(answer))


def server_metrics():
    metrics = ServerMetrics({"x": "x"})
    metrics.count_request("/v1/rank", 200, 0)
    metrics.count_values("x", [("site", True), ("site", False)])
    for family in text_string_to_metric_families(metrics.page({"x": (1, 0)}).decode()):
        for name, labels, *_ in family.samples:
            if not name.endswith("_created"):
                shown = (f"{k}={v}" if k in ("outcome", "kind") else k for k, v in labels.items())
                yield f"{family.type} {name}{{{','.join(shown)}}}"


def java_members():
    for path in sorted(JAVA.glob("**/*.java")):
        source = path.read_text()
        if re.search(rf"^public .*(class|record) {path.stem}\b", source, re.MULTILINE):
            name = ".".join([*re.findall(r"^package (.+);", source, re.MULTILINE), path.stem])
            yield name
            yield from (
                f"{name} is {base}"
                for base in re.findall(rf"{path.stem} (?:extends|implements) (\w+)", source)
            )
            for result, method, listed in re.findall(
                r"public ((?:static )?\S+) (\w+)\((.*?)\)", source
            ):
                if method != "main":
                    types = re.sub(r" \w+(,|$)", r"\1", listed)
                    yield f"{result} {name}.{method}({types})"
        yield from (f"logger {name}" for name in re.findall(r'getLogger\("(.+?)"', source))


def java_command():
    """The words of its usage, and the keys of its JSON."""
    texts = re.findall(r'"(.*?)"', next(JAVA.glob("**/Score.java")).read_text())
    return re.findall(r"[-\w]+", " ".join(texts))


def maven_coordinates():
    project = ElementTree.parse(JAVA / "pom.xml")
    return [":".join(project.findtext(f"{{*}}{part}") for part in ("groupId", "artifactId"))]


def replay_with_every_figure():
    tree = yaml.safe_load((GOLDEN / "config.yaml").read_bytes())
    tree |= {
        "metrics": {"slices": ["site"]},
        "impressions": {"logged_prediction": "features.score"},
        "only_if": {"topic": "seen"},
    }
    files = {side: GOLDEN / f"{side}.jsonl" for side in ("impressions", "clicks", "only_if")}
    return stream_ftrl.replay(tree, **files, flush=True, served=True)


def surface():
    settings = build_settings({"name": "x", "features": {"x": "category"}, "only_if": {}})
    result = replay_with_every_figure()
    metrics = [metric for group in CATALOGUE for metric in group.metrics]
    failures = [kind for kind in vars(errors).values() if hasattr(kind, "exit_code")]
    return {
        "commands and flags": list(commands()),
        "settings": [*setting_keys(settings), *setting_keys(FeatureSettings(), "features.*.")],
        "metrics": [f"{m.kind} {m.name}{{{','.join(m.labels)}}}" for m in metrics],
        "states": list(Phase),
        "report": list(report_keys(result.report)),
        "exit codes": [f"{kind.__name__} {kind.exit_code}" for kind in failures],
        "package": stream_ftrl.__all__,
        "Scorer": list(members(Scorer)),
        "Chooser": [*parameters("__init__", Chooser), *members(Chooser)],
        "functions": list(functions()),
        "results": list(results(result)),
        "server routes": list(routes()),
        "server metrics": list(server_metrics()),
        "environment": [TOKEN],
        "Java": list(java_members()),
        "Java command": java_command(),
        "Maven": maven_coordinates(),
    }


@pytest.fixture(scope="module")
def today():
    return surface()


RELEASED = json.loads((GOLDEN / "released.json").read_text())


@pytest.mark.parametrize("part", RELEASED)
def test_a_released_name_goes_only_with_its_upgrade_step(today, part):
    retired = re.findall(
        r"^- `(.+?)` is gone\.\s+\w", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE
    )
    assert [name for name in RELEASED[part] if name not in (*today[part], *retired)] == []


def test_no_name_is_struck_from_the_record():
    """Only a release changes this number, when it adds its names."""
    assert zlib.crc32(json.dumps(RELEASED).encode()) == 3409354837


def test_the_command_the_java_library_and_the_changelog_name_one_version():
    version = stream_ftrl.__version__
    assert CliRunner().invoke(app, ["--version"]).output == f"stream-ftrl {version}\n"
    assert ElementTree.parse(JAVA / "pom.xml").findtext("{*}version") == version
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == version
