"""`stream-ftrl status`: puts a trainer's report beside what its model has stored.

The steps to take are those of `metrics.causes`, with this model's generations and times filled in.
"""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stream_ftrl.config.base import HOUR, SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.metrics.causes import ADVICE, RELEARN, SKIP, START, Cause, Level, Step
from stream_ftrl.metrics.logs import escaped, format_seconds
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.log import Log
from stream_ftrl.snapshots.manifests import CheckpointManifest
from stream_ftrl.snapshots.weights.log import WeightsManifest, newest_manifest
from stream_ftrl.trainer.operations import log_if_any
from stream_ftrl.trainer.reports import Report, current_report

_UNNOTICED = HOUR  # a fault may have begun so long before the gate was sure of it
_MAY_BE_SECRET = ("kafka", "schema_registry")


class Item(NamedTuple):
    """A trouble, and what to do about it. The steps' commands are whole."""

    cause: Cause
    detail: str
    since: int | None
    steps: list[Step]


class Overview(NamedTuple):
    """What `status` prints."""

    model: str
    is_learning: bool
    is_publishing: bool
    served: WeightsManifest | None
    items: list[Item]
    """At least one, and the most urgent first."""
    now: int

    @property
    def level(self) -> Level:
        return self.items[0].cause.level

    @property
    def healthy(self) -> bool:
        return self.level is Level.HEALTHY

    def as_text(self) -> str:
        served = "nothing yet"
        if self.served:
            served = f"version {self.served.version}, from {self._when(self.served.published_at)}"
        lines = [
            f"{self.model}: {self.level.name.lower()}",
            f"  learning    {'yes' if self.is_learning else 'no'}",
            f"  publishing  {'yes' if self.is_publishing else 'no'}",
            f"  serving     {served}",
        ]
        for item in self.items:
            if item.cause is not Cause.HEALTHY:
                lines += ["", *self._item_lines(item)]
        return "\n".join(map(escaped, lines))

    def as_json(self) -> str:
        served = self.served
        troubles = [
            {
                "reason": item.cause,
                "level": item.cause.level.name.lower(),
                "meaning": item.cause.meaning,
                "detail": item.detail,
                "since": item.since and format_time(item.since),
                "steps": [step._asdict() for step in item.steps],
            }
            for item in self.items
            if item.cause is not Cause.HEALTHY
        ]
        fields = {
            "model": self.model,
            "healthy": self.healthy,
            "learning": self.is_learning,
            "publishing": self.is_publishing,
            "served_version": served and served.version,
            "served_age_seconds": served and self._age(served.published_at),
            "troubles": troubles,
        }
        return json.dumps(fields, indent=2)

    def _item_lines(self, item: Item) -> list[str]:
        lines = [f"{item.cause}: {item.cause.meaning}"]
        if item.since:
            lines.append(f"  since       {self._when(item.since)}")
        if item.detail:
            lines.append(f"  message     {item.detail}")
        for number, step in enumerate(item.steps, 1):
            lines.append(f"  {number}. {step.text}{':' if step.command else '.'}")
            if step.command:
                lines.append(f"       {step.command}")
        return lines

    def _age(self, time: int) -> float:
        return max(self.now - time, 0) / SECOND

    def _when(self, time: int) -> str:
        return f"{format_time(time)}, {format_seconds(self._age(time))} ago"


def settings_flags(config: Path, overrides: Sequence[str]) -> str:
    """Return the flags that give a command the same settings, without what may be a secret."""
    words = ["-c", str(config)]
    for override in overrides:
        key = override.partition("=")[0]
        is_hidden = key.startswith(_MAY_BE_SECRET) and key != "kafka.bootstrap.servers"
        words += ["--set", f"{key}=..." if is_hidden else override]
    return shlex.join(words)


def look_at(settings: Settings, flags: str) -> Overview:
    """Return the overview of a model on Kafka."""
    with (
        log_if_any(settings, settings.topic("checkpoints")) as checkpoints,
        log_if_any(settings, settings.topic("weights")) as weights,
    ):
        report = current_report(settings) if checkpoints else None
        return overview(settings.name, report, checkpoints, weights, flags, wall_time())


def overview(
    model: str,
    report: Report | None,
    checkpoints: Log | None,
    weights: Log | None,
    flags: str,
    now: int,
) -> Overview:
    """Return the overview of a model with this report and these logs. Commands get the `flags`."""
    served = newest_manifest(weights, *weights.bounds()) if weights else None
    role = report.role if report else "run"
    trusted_until = report.trusted_until if report else None

    def fitted(step: Step) -> list[Step]:
        if step is START:
            return [step._replace(command=role)]
        if step is not SKIP and step is not RELEARN:
            return [step]
        # The examples that workers have written keep their labels.
        must_skip = step is SKIP or role == "train"
        if trusted_until is None or not checkpoints:
            return _start_afresh(role, must_skip)
        return [_go_back(Checkpoints(checkpoints).manifests(), trusted_until, must_skip)]

    def advice(cause: Cause) -> list[Step]:
        steps = [each for step in ADVICE[cause].steps for each in fitted(step)]
        return [Step(text, command and f"stream-ftrl {command} {flags}") for text, command in steps]

    if not report:
        detail = "no trainer of this name has reported to these brokers"
        item = Item(Cause.NO_TRAINER, detail, None, advice(Cause.NO_TRAINER))
        return Overview(model, False, False, served, [item], now)
    items = [Item(*trouble, advice(trouble.cause)) for trouble in report.troubles]
    return Overview(model, report.is_learning, report.is_publishing, served, items, now)


def _start_afresh(role: str, must_skip: bool) -> list[Step]:
    """Return the steps for a model that has never passed the gate, and so has nothing to keep."""
    start = " --from now" if must_skip else ""
    steps = [
        Step("Once that is done, stop the model's processes, and delete it", "snapshots delete")
    ]
    if role == "train":
        steps.append(Step("Start the workers", f"join{start}"))
        return [*steps, Step("Start the trainer", "train")]
    return [*steps, Step("Start the trainer", f"run{start}")]


def _go_back(kept: list[CheckpointManifest], trusted_until: int, must_skip: bool) -> Step:
    """Return the rollback to the last checkpoint that is well before the trouble."""

    def learnt_until(manifest: CheckpointManifest) -> int:
        return manifest.info.learnt_until or 0

    trusted = [each for each in kept if each.info.examples and learnt_until(each) <= trusted_until]
    if not trusted:
        return Step("No checkpoint is from before the trouble. Let the model learn its way back")
    safe_until = trusted_until - _UNNOTICED
    safe = [each for each in trusted if learnt_until(each) < safe_until]
    target = safe[-1] if safe else trusted[0]
    start = (max(safe_until, learnt_until(target)) // SECOND + 1) * SECOND
    step = SKIP if must_skip else RELEARN
    command = step.command.replace("GENERATION", str(target.generation))
    return step._replace(command=command.replace("FROM", format_time(start)))
