"""Writes the reference pages that come from the code: `make docs`."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.causes import ADVICE, Cause
from stream_ftrl.metrics.collector import PREFIX
from stream_ftrl.metrics.status import Phase

SETTINGS_HEAD = """# Settings

Settings are a YAML file, given with `-c`. `--set a.b=value` overrides one, and may be repeated.
`${VAR}` and `${VAR:-default}` come from the environment. Durations are written as `90s` or `1h30m`,
and sizes as `512MiB`. [Checkpoints](checkpoints.md#changed-settings) says which may change for a
model that exists. `make docs` writes this page from the code.
"""
OVERRIDES = """## Overrides

`--set` and `--vary` take a value as it is typed, unless it is `null`, is in quotes, or is a
`[list]` or `{mapping}` for a setting that takes one. Those are YAML. Client properties, and the
values of environment variables, are always plain text. Quote these examples for your shell.

| override | sets |
|---|---|
| `impressions.time_format=%d/%m/%Y %H:%M` | that pattern, which in a file needs quotes |
| `kafka.fetch.wait.max.ms=5` | a client property |
| `features.user.country=ignore` | the whole entry of `user.country` |
| `features.user.age.buckets=[18,30]` | one option of `user.age`, which keeps the others |
| `impressions.where.device.type=[phone,tablet]` | the whole condition on `device.type` |
| `clicks.where.video.ms.above=10000` | one operator of the condition on `video.ms` |
| `features."ad.kind"=ignore` | the entry of `ad.kind` |
| `features.ad.kind=ignore` | the `kind` of `ad`, unless the settings list `ad.kind` |
"""
METRICS_HEAD = f"""# Metrics

`run`, `train` and `join` serve `/metrics`. Every name starts with `{PREFIX}`, and every series has
the label `model`. Counters start from zero at each start. Quality covers the last `metrics.window`
examples, importance-weighted, each predicted before it was learnt. With workers, the join's metrics
come from them. `make docs` writes this page from the code.

The two calibrations, `calibration_ratio` and `slice_calibration_ratio`, and the one in the log, are
of the version that is served when an example's label arrives, with all its corrections. So they
show what scorers get behind a shut gate, in a freeze, or for a held slice. Under heavy traffic they
are of a sample. Until a trainer has caught up and judged enough clicks in this way, they are the
model's own, as the other figures of quality always are.
"""
HEALTH_HEAD = """# What is wrong, and what to do

[`stream-ftrl status`](operations.md#status), the progress lines, the dashboard and the
alerts name one of these reasons. Prefer the steps as `status` prints them, with the model's own
generations, times and settings filled in. `make docs` writes this page from the code.

A rollback needs the input topics to reach back to its generation. `status` goes back well before
the gate's last good version. If you know that the fault began earlier, choose an
[earlier generation](serving.md#a-bad-day). A model that went wrong from its start has nothing to
go back to, so there `status` has you delete it and start again.
"""


def table(columns: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Return each setting's docstring. Pydantic could read them, but would at every start."""
    found = {}
    for each in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        [definition] = ast.parse(inspect.getsource(each)).body
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[statement.target.id] = following.value.value
    return found


def setting_rows(section: BaseModel, prefix: str = "") -> Iterator[list[str]]:
    section.model_rebuild()
    defaults = section.model_dump(mode="json")
    meanings = docstrings(type(section))
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from setting_rows(inner, f"{prefix}{name}.")
            continue
        default = json.dumps(defaults.get(name)).strip('"')
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = " ".join(meanings[name].split())  # a line break would end the table's row
        meaning += f" One of `{'`, `'.join(choices)}`." if choices else ""
        yield [f"`{prefix}{name}`", "required" if field.is_required() else f"`{default}`", meaning]


def settings_page() -> str:
    columns, defaults = (
        ["key", "default", "meaning"],
        build_settings({"name": "x", "features": {"x": "category"}, "only_if": {}}),
    )
    feature = table(columns, list(setting_rows(FeatureSettings())))
    keys = table(columns, list(setting_rows(defaults)))
    return f"{SETTINGS_HEAD}\n{keys}\n## An entry of `features`\n\n{feature}\n{OVERRIDES}"


def metrics_page() -> str:
    page = METRICS_HEAD
    for group in CATALOGUE:
        rows = [[f"`{m.name}`", m.kind, ", ".join(m.labels), m.meaning] for m in group.metrics]
        page += f"\n## {group.title}\n\n{table(['name', 'type', 'labels', 'meaning'], rows)}"
    states = [[f"`{phase}`", phase.meaning] for phase in Phase]
    return f"{page}\n## States\n\n{table(['state', 'meaning'], states)}"


def health_page() -> str:
    page = HEALTH_HEAD
    for cause, (level, meaning, steps) in ADVICE.items():
        if cause is not Cause.HEALTHY:
            page += f"\n## {cause}\n\n**{level.name.capitalize()}:** {meaning}.\n\n"
        for number, (text, command) in enumerate(steps, 1):
            page += f"{number}. {text}" + (f": `stream-ftrl {command}`\n" if command else ".\n")
    return page


PAGES = {"settings.md": settings_page, "metrics.md": metrics_page, "health.md": health_page}

if __name__ == "__main__":
    for file_name, write in PAGES.items():
        Path(__file__).with_name(file_name).write_text(write())
