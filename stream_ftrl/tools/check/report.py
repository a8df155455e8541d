"""What `check` prints."""

import numpy as np

from stream_ftrl.batches import FILTERED, Side
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.events import TIMESTAMP, EventSettings, as_tuple, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.metrics.terminal import print_table
from stream_ftrl.tools.check.fields import (
    FieldProfile,
    Flat,
    profile,
    time_unit,
    with_sole_elements,
)
from stream_ftrl.tools.check.findings import (
    SideReading,
    all_problems,
    examine,
    malformed,
    restart_needs,
)
from stream_ftrl.tools.check.matching import NOUNS, Confirmation, Disorder, Matching
from stream_ftrl.tools.check.personal import is_keyed_by_person, personal_fields
from stream_ftrl.tools.check.sampling import Samples, SourceSample
from stream_ftrl.tools.check.shape import Guess, guess_shape
from stream_ftrl.tools.check.table import TableSample, examine_table


def print_findings(settings: Settings, samples: Samples) -> list[str]:
    """Returns the problems that would keep a model from learning."""
    findings = examine(settings, samples)
    guess = guess_shape(settings, samples) if findings.misshapen else Guess(settings, samples, [])
    guessed = guess.settings
    hints = []
    for side, sample, reading in zip(settings.sides, samples.sides, findings.readings, strict=True):
        parts = f"{sample.partitions} partitions of " if sample.partitions else ""
        print(f"{side.label}: {sample.records.size:,} records from {parts}{sample.name}")
        ours, theirs = settings.events(side), guessed.events(side)
        _print_reading(theirs, _print_fields(with_sole_elements(reading.rows())))
        _print_counts(settings, side, reading)
        _print_disorder(settings.join.grace, reading.disorder)
        if sample.partitions:
            _print_retention(settings, sample)
        if (ours.id, ours.time) != (theirs.id, theirs.time):
            hints.append(
                f"the {NOUNS[side]}' id and time seem to be {theirs.id!r} and {theirs.time!r}"
            )
        print()
    as_guessed = findings if guessed is settings else examine(guessed, guess.samples)
    if settings.only_if and as_guessed.confirmation:
        _print_confirmation(settings, as_guessed.confirmation)
    _print_matching(as_guessed.matching, "click", "window", settings.join.window)
    if samples.sides[0].partitions:
        print("\nACLs, where the cluster has them:")
        heads = ("resource", "name", "operations", "for")
        print_table([dict(zip(heads, row, strict=True)) for row in acls(settings)])
    personal = _personal_by_default(settings, findings.readings[0].rows())
    problems = all_problems(settings, samples, findings) + personal
    return problems + ([f"{', and '.join(hints)} (see --draft)"] if hints else [])


def print_table_findings(sample: TableSample) -> list[str]:
    settings = sample.settings
    findings, events = examine_table(settings, sample), settings.impressions
    print(f"table: {sample.size:,} rows from {sample.name}")
    made_up = (events.request_id, *events.id_parts)
    _print_fields([{p: v for p, v in row.items() if p not in made_up} for row in sample.rows])
    time = repr(events.time) if sample.timed else "none (see --time)"
    print(f"label: {sample.label!r}. time: {time}.")
    print(f"usable: {findings.usable:,}. clicked: {findings.clicked:,}.")
    if unlearnt := sample.size - findings.usable - sum(count for count, _ in findings.malformed):
        print(f"filtered or repeated: {unlearnt:,}.")
    for count, cause in findings.malformed:
        print(f"malformed under these settings: {count:,}, as {cause}")
    return findings.problems + _personal_by_default(settings, sample.rows)


def acls(settings: Settings) -> list[tuple[str, str, str, str]]:
    prefix, reading = f"stream-ftrl.{settings.name}", "Describe, DescribeConfigs, Read"
    inputs = dict.fromkeys(
        name for side in settings.sides for name in as_tuple(settings.events(side).topic)
    )
    rows = [("topic", name, reading, "run, join, replay") for name in inputs]
    rows += [
        ("topic", settings.topic("checkpoints"), f"{reading}, Write", "run, train, snapshots"),
        ("topic", settings.topic("weights"), f"{reading}, Write", "run, train; scorers only read"),
        ("topic", settings.topic("examples"), f"{reading}, Write", "join, train"),
        ("group", f"{prefix} (prefixed)", "Read", "run, join, train"),
        ("transactional id", f"{prefix} (prefixed)", "Describe, Write", "run, join, train"),
    ]
    if settings.fresh.enabled:
        rows.append(("topic", settings.early_topic, f"{reading}, Write", "join, train"))
    if settings.dead_letters.topic:
        rows.append(("topic", settings.dead_letters.topic, "Describe, Write", "run, join, train"))
    return rows


def _personal_by_default(settings: Settings, rows: list[Flat]) -> list[str]:
    """A field that is listed by name is the user's choice."""
    spec = FeatureSpec.of(settings)
    if not spec.reading(ALL_OTHERS):
        return []
    inner = prefix_of(spec.path)
    ignored = tuple(f"{inner}{n}." for n, field in spec.fields.items() if field.kind == "ignore")
    learnt = [
        f"{name!r} ({what.value})"
        for path, what in personal_fields(rows).items()
        if path.startswith(inner) and not (what.is_id or path.startswith(ignored))
        if (name := path.removeprefix(inner)) not in spec.fields and "[" not in name
    ]
    remedy = "List your features in its place (see --draft), or set these to `ignore`"
    return [f'"*" would learn {", ".join(learnt)}. {remedy}'] if learnt else []


def _print_disorder(grace: int, disorder: Disorder) -> None:
    if len(disorder.lags):
        points = zip((99, 99.9), np.percentile(disorder.lags, (99, 99.9)) / 1000, strict=True)
        needed = disorder.suggested(grace)
        print(
            f"out of order: {', '.join(f'p{rank} {seconds:,.1f}s' for rank, seconds in points)}. "
            f"grace: {format_duration(grace)} takes in {1 - disorder.beyond(grace):.1%}."
            + (f" Suggested: {format_duration(needed)}." if needed > grace else "")
        )


def _print_fields(events: list[Flat]) -> dict[str, FieldProfile]:
    fields = profile(events)
    rows = [
        {
            "field": path,
            "type": ", ".join(found.types),
            "present": f"{found.types.total() / len(events):.0%}",
            f"distinct in {len(events):,}": len(found.values) or None,
        }
        for path, found in list(fields.items())[:500]
        if not is_keyed_by_person(path)
    ]
    print_table(rows, "no fields could be read")
    return fields


def _print_reading(events: EventSettings, fields: dict[str, FieldProfile]) -> None:
    if events.time == TIMESTAMP:
        unit = "the Kafka timestamp"
    elif events.time not in fields:
        unit = "which is absent"
    else:
        unit = events.time_format or time_unit(fields[events.time].values)
    print(f"id: {events.id!r}. time: {events.time!r}, {unit}.")


def _print_counts(settings: Settings, side: Side, reading: SideReading) -> None:
    filtered = np.count_nonzero(reading.parse_errors == FILTERED)
    if filtered or settings.events(side).where or getattr(settings.events(side), "each", None):
        print(f"usable: {np.count_nonzero(reading.parse_errors == 0):,}. filtered: {filtered:,}.")
    for count, cause in malformed(settings, side, reading):
        print(f"malformed under these settings: {count:,}, as {cause}")


def _print_retention(settings: Settings, sample: SourceSample) -> None:
    needed = format_duration(restart_needs(settings))
    kept = format_duration(sample.retention) if sample.retention else "unlimited, or not visible"
    print(f"retention: {kept}. A restart needs {needed}, plus the time it was down.")


def _print_confirmation(settings: Settings, found: Confirmation) -> None:
    print(f"impressions that are confirmed: {found.share:.1%}")
    lost = f"{found.clicked_unconfirmed:,} of {found.clicked:,} clicked impressions"
    print(f"clicked but unconfirmed, and so not learnt: {lost}")
    _print_matching(found.matching, "confirmation", "only_if.window", settings.only_if_window)
    print()


def _print_matching(matching: Matching, event: str, setting: str, window: int) -> None:
    if not len(delays := matching.delays):
        return
    about = "about " if matching.estimated else ""
    print(f"{matching.noun} that match an impression: {about}{matching.share:.1%}")
    points = zip((50, 90, 99), np.percentile(delays, (50, 90, 99)) / 1000, strict=True)
    print(f"{event} delay: " + ", ".join(f"p{rank} {seconds:,.1f}s" for rank, seconds in points))
    advice = f"No window is suggested, since the sample is {matching.shortfall}"
    if matching.window:
        advice = f"Suggested: {format_duration(matching.window)}"
    if matching.fresh_window and event == "click":
        advice += f", and fresh.window: {format_duration(matching.fresh_window)}"
    print(
        f"{setting}: {format_duration(window)} takes in "
        f"{np.mean(delays <= window):.1%} of them. {advice}."
    )
