"""What `check` prints."""

from collections import Counter

import numpy as np

from stream_ftrl.batches import Side
from stream_ftrl.check import survey
from stream_ftrl.check.sampling import Findings, TopicSample
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.monitoring.terminal import print_table


def print_findings(settings: Settings, findings: Findings) -> list[str]:
    """Returns the problems that would keep a model from learning."""
    problems = []
    for side, sample in zip(Side, findings.samples, strict=True):
        print(
            f"{side.label}: {sample.records.size:,} records "
            f"from {sample.partitions} partitions of {sample.topic}"
        )
        _print_fields(sample)
        problems += _print_reading(settings, findings.drafted, side, sample)
        problems += _print_retention(settings, sample)
        print()
    problems += _print_matching(settings, findings.matching)
    print("\nACLs, where the cluster has them:")
    print_table(
        [
            dict(zip(("resource", "name", "operations", "for"), row, strict=True))
            for row in acls(settings)
        ]
    )
    return problems


def acls(settings: Settings) -> list[tuple[str, str, str, str]]:
    prefix, reading = f"stream-ftrl.{settings.name}", "Describe, DescribeConfigs, Read"
    rows = [("topic", settings.events(side).topics, reading, "run, join, replay") for side in Side]
    rows += [
        ("topic", settings.topic("checkpoints"), f"{reading}, Write", "run, train, snapshots"),
        ("topic", settings.topic("weights"), f"{reading}, Write", "run, train; scorers only read"),
        ("topic", settings.topic("examples"), f"{reading}, Write", "join, train"),
        ("group", f"{prefix} (prefixed)", "Read", "run, join, train"),
        ("transactional id", f"{prefix} (prefixed)", "Describe, Write", "run, join, train"),
    ]
    if settings.dead_letters.topic:
        rows.append(("topic", settings.dead_letters.topic, "Describe, Write", "run, join, train"))
    return rows


def _print_fields(sample: TopicSample) -> None:
    rows = [
        {
            "field": path,
            "type": ", ".join(found.types),
            "present": f"{found.types.total() / sample.profiled:.0%}",
            f"distinct in {sample.profiled:,}": len(found.values),
        }
        for path, found in list(sample.fields.items())[:500]
    ]
    print_table(rows, "no fields could be read")


def _print_reading(
    settings: Settings, drafted: Settings, side: Side, sample: TopicSample
) -> list[str]:
    ours, theirs, faults = settings.events(side), drafted.events(side), sample.events.faults
    if side is Side.IMPRESSIONS:
        faults = np.where(
            faults, faults, Hasher(FeatureSpec.of(settings)).hash(sample.records.values)[1]
        )
    time = sample.fields.get(theirs.time)
    unit = survey.time_unit(time.values) if time else "the Kafka timestamp"
    print(f"id: {theirs.id!r}. time: {theirs.time!r}, {unit}.")
    for fault, count in Counter(map(Fault, faults[faults != 0].tolist())).most_common():
        print(f"malformed under these settings: {count:,}, as {fault.cause}")
    if np.count_nonzero(faults) <= len(faults) / 2:
        return []
    hint = (
        f"the id and time seem to be {theirs.id!r} and {theirs.time!r}; " if ours != theirs else ""
    )
    return [f"most {side.label} are malformed under these settings ({hint}see --draft)"]


def _print_retention(settings: Settings, sample: TopicSample) -> list[str]:
    needed = settings.join.window + 3 * settings.join.grace + settings.checkpoints.interval
    kept = format_duration(sample.retention) if sample.retention else "unlimited, or not visible"
    print(
        f"retention: {kept}. A restart needs {format_duration(needed)}, plus the time it was down."
    )
    short = sample.retention is not None and sample.retention <= needed
    return [f"the retention of {sample.topic} is too short for the window"] if short else []


def _print_matching(settings: Settings, matching: survey.Matching) -> list[str]:
    if not len(delays := matching.delays):
        return ["no sampled click matches a sampled impression"]
    about = "about " if matching.estimated else ""
    print(f"clicks that match an impression: {about}{matching.share:.1%}")
    marks = zip((50, 90, 99), np.percentile(delays, (50, 90, 99)) / 1000, strict=True)
    print("click delay: " + ", ".join(f"p{mark} {seconds:,.1f}s" for mark, seconds in marks))
    print(
        f"window: {format_duration(settings.join.window)} takes in "
        f"{np.mean(delays <= settings.join.window):.1%} of them. "
        f"Suggested: {format_duration(survey.suggest_window(delays))}."
    )
    return []
