"""`stream-ftrl status`: puts a trainer's report beside what its model has stored.

The steps to take are those of `metrics.causes`, with this model's generations and times filled in.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stream_ftrl.config.base import HOUR, SECOND
from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.metrics.causes import ADVICE, RELEARN, SKIP, START, Cause, Level, Step
from stream_ftrl.metrics.logs import escaped, format_seconds
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.log import Log
from stream_ftrl.snapshots.manifests import CheckpointManifest
from stream_ftrl.snapshots.weights.log import WeightsManifest, newest_manifest
from stream_ftrl.trainer.operations import log_if_any
from stream_ftrl.trainer.reports import Report, current_report

_WAIT_IT_OUT = Step("No checkpoint is from before the trouble, so let good labels outweigh the bad")
# A longer window or another setting of the workers does not mend the examples that they wrote.
_SPOILS_EXAMPLES = (Cause.SLOW_CLICKS, Cause.LATE_CLICKS, Cause.SAME_INPUTS, Cause.NO_FEATURES)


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
        is_hidden = key.startswith(CLIENT_SECTIONS) and key != "kafka.bootstrap.servers"
        words += ["--set", f"{key}=FILL_IN" if is_hidden else override]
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
    if not report:
        detail = "no trainer of this name has reported to these brokers"
        steps = _typed(ADVICE[Cause.NO_TRAINER].steps, flags)
        item = Item(Cause.NO_TRAINER, detail, None, steps)
        return Overview(model, False, False, served, [item], now)
    items = [
        Item(cause, detail, since, _typed(_fitted_steps(cause, report, checkpoints), flags))
        for cause, detail, since in report.troubles
    ]
    return Overview(model, report.is_learning, report.is_publishing, served, items, now)


def _typed(steps: Iterable[Step], flags: str) -> list[Step]:
    """Return the steps with their commands as they are to be typed."""
    return [Step(text, command and f"stream-ftrl {command} {flags}") for text, command in steps]


def _fitted_steps(cause: Cause, report: Report, checkpoints: Log | None) -> Iterator[Step]:
    """Yield the steps for a cause, fitted to this trainer and its checkpoints."""
    for step in ADVICE[cause].steps:
        if step is START:
            yield step._replace(command=report.role)
        elif step is SKIP or step is RELEARN:
            way_back = SKIP if report.role == "train" and cause in _SPOILS_EXAMPLES else step
            kept = Checkpoints(checkpoints).manifests() if checkpoints else []
            if rollback := _rollback(way_back, kept, report.safe_until):
                yield rollback
            elif kept and kept[0].info.is_seed and not report.safe_until:
                yield _back_to_seed(way_back, kept[0])
            elif report.safe_until and all(each.info.examples for each in kept):
                yield _WAIT_IT_OUT
            else:  # it has never published, or is so young that it still has its empty checkpoint
                yield from _start_afresh(report.role, must_skip=way_back is SKIP)
                return
        else:
            yield step


def _rollback(step: Step, kept: list[CheckpointManifest], safe_until: int | None) -> Step | None:
    """Return the step with its generation and its skip, if a checkpoint is early enough."""
    if safe_until is None or not kept:
        return None
    start = safe_until // SECOND * SECOND
    abandoned = kept[-1].info.abandoned
    learnt = [each for each in kept if each.info.examples and each.generation not in abandoned]
    safe = [each.generation for each in learnt if (each.info.learnt_until or 0) < start]
    if not safe:
        return None
    # The first of each hour is kept for hours. Any other may be gone before the fault is mended.
    firsts = {each.written_at // HOUR: each.generation for each in reversed(kept)}
    target = max(set(safe).intersection(firsts.values()) or safe)
    return _filled_in(step, target, start)


def _back_to_seed(step: Step, seed: CheckpointManifest) -> Step:
    """Return the step that goes back to what a replay or a fit has stored."""
    text = (
        "Once that is done, go back to what a replay or a fit gave the model. "
        "If that has the same fault, make it again instead"
    )
    start = (seed.info.learnt_until or 0) + SECOND
    return _filled_in(step._replace(text=text), seed.generation, start)


def _filled_in(step: Step, generation: int, start: int) -> Step:
    command = step.command.replace("GENERATION", str(generation))
    return step._replace(command=command.replace("FROM", format_time(start)))


def _start_afresh(role: str, must_skip: bool) -> Iterator[Step]:
    """Yield the steps that replace the model by a new one."""
    start = " --from now" if must_skip else ""
    yield Step(
        "Once that is done, stop the model and delete it with any examples, since it has no "
        "checkpoint from well before the trouble. Scorers keep their version",
        "snapshots delete",
    )
    if role == "train":
        yield Step("Start the workers", f"join{start}")
        yield Step("Start the trainer", "train")
    else:
        yield Step("Start the trainer", f"run{start}")
