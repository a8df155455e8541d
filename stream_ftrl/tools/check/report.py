"""What `check` prints."""

from collections import Counter

import numpy as np

from stream_ftrl.batches import FILTERED, Ints, Side
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.events import TIMESTAMP, EventSettings, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.timing import NOUNS, Disorder, Matching
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.recent import spread
from stream_ftrl.metrics.terminal import print_table
from stream_ftrl.sources.kafka.acls import acls
from stream_ftrl.sources.samples import Samples
from stream_ftrl.tools.check.fields import Fields, Objects, rows_of
from stream_ftrl.tools.check.findings import examine, restart_needs
from stream_ftrl.tools.check.personal import is_keyed_by_person, personal_fields
from stream_ftrl.tools.check.roles import features_path
from stream_ftrl.tools.check.shape import find_shape
from stream_ftrl.tools.check.table import TableSample, examine_table

_PROFILED = 5000
_TYPES = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "list",
    Objects: "objects",
}
_UNITS = {3: "seconds", 4: "milliseconds", 5: "microseconds", 6: "nanoseconds"}


def print_findings(settings: Settings, samples: Samples) -> list[str]:
    """Print what a sample of events holds. Return what would keep a model from learning."""
    findings = examine(settings, samples)
    problems = findings.problems
    for side, sample, (records, events) in zip(
        settings.sides, samples.sides, findings.sides, strict=True
    ):
        parts = f"{sample.partitions} partitions of " if sample.partitions else ""
        print(f"{side.label}: {sample.records.size:,} records from {parts}{sample.name}")
        is_read = ~np.isin(events.parse_errors, (FILTERED, ParseError.UNDECODABLE))
        fields = Fields(list(rows_of(records.take(spread(np.flatnonzero(is_read), _PROFILED)))))
        _print_fields(fields)
        _print_id_and_time(settings.events(side), fields)
        usable, filtered = (np.count_nonzero(events.parse_errors == each) for each in (0, FILTERED))
        print(f"usable: {usable:,}. filtered: {filtered:,}.")
        _print_malformed(findings.malformed[side])
        _print_disorder(settings.join.grace, findings.disorders[side])
        if sample.partitions:
            needed = format_duration(restart_needs(settings))
            kept = (
                format_duration(sample.retention)
                if sample.retention
                else "unlimited, or not visible"
            )
            print(f"retention: {kept}. A restart needs {needed}, plus the time it was down.")
        print()
        if side is Side.IMPRESSIONS:
            problems += _personal_by_default(settings, fields)
    if settings.only_if:
        _print_confirmed(findings.stats)
        _print_matching(findings.matchings[Side.ONLY_IF], "only_if.window", settings.only_if_window)
        print()
    _print_matching(findings.matchings[Side.CLICKS], "window", settings.join.window)
    if samples.sides[0].partitions:
        print("\nACLs, where the cluster has them:")
        heads = ("resource", "name", "operations", "for")
        print_table([dict(zip(heads, row, strict=True)) for row in acls(settings)])
    return problems + (_hints(settings, samples) if findings.misshapen else [])


def print_table_findings(sample: TableSample) -> list[str]:
    """Print what a sample of a table holds. Return what would keep a model from learning."""
    learnt = examine_table(sample.settings, sample)
    fields = sample.profile()
    print(f"table: {sum(batch.size for batch in sample.examples):,} rows from {sample.table.name}")
    _print_fields(fields)
    time = repr(sample.settings.impressions.time) if sample.timed else "none (see --time)"
    print(f"label: {sample.label!r}. time: {time}.")
    print(f"usable: {learnt.size:,}. clicked: {learnt.clicks:,}.")
    _print_malformed(learnt.malformed)
    return learnt.problems + _personal_by_default(sample.settings, fields)


def _hints(settings: Settings, samples: Samples) -> list[str]:
    """Return what a draft would make of events that these settings cannot join."""
    shape = find_shape(settings, samples)
    pairs = (
        (NOUNS[side], settings.events(side), shape.settings.events(side)) for side in settings.sides
    )
    return [f"--draft cannot work out {doubt}" for doubt in shape.doubts] + [
        f"the {noun}' id and time seem to be {found.id!r} and {found.time!r} (see --draft)"
        for noun, given, found in pairs
        if (given.id, given.time) != (found.id, found.time)
    ]


def _personal_by_default(settings: Settings, fields: Fields) -> list[str]:
    """Return a problem if `"*"` takes in personal fields. A listed one is the user's choice."""
    spec = FeatureSpec.of(settings)
    if not spec.reading(ALL_OTHERS):
        return []
    inner = prefix_of(features_path(fields, settings.impressions))
    ignored = tuple(f"{inner}{n}." for n, entry in spec.fields.items() if entry.kind == "ignore")
    learnt = [
        f"{name!r} ({what.value})"
        for path, what in personal_fields(fields).items()
        if path.startswith(inner) and not path.startswith(ignored)
        if (name := path.removeprefix(inner)) not in spec.fields and "[" not in name
    ]
    remedy = "List your features in its place (see --draft), or set these to `ignore`"
    return [f'"*" would learn {", ".join(learnt)}. {remedy}'] if learnt else []


def _print_fields(fields: Fields) -> None:
    rows = [
        {
            "field": path,
            "type": ", ".join(name for kind, name in _TYPES.items() if kind in field.types),
            "present": f"{field.presence:.0%}",
            f"distinct in {fields.size:,}": len(field.texts) or None,
        }
        for path, field in fields.items()
        if not is_keyed_by_person(path)
    ]
    print_table(rows, "no fields could be read")


def _print_id_and_time(events: EventSettings, fields: Fields) -> None:
    def unit(text: str) -> str:
        whole = text.partition(".")[0]
        return f"epoch {_UNITS.get(len(whole) // 3, 'units')}" if whole.isdigit() else "ISO 8601"

    form = "the Kafka timestamp" if events.time == TIMESTAMP else "which is absent"
    if events.time in fields:
        form = events.time_format or " and ".join(sorted(set(map(unit, fields[events.time].texts))))
    print(f"id: {events.id!r}. time: {events.time!r}, {form}.")


def _print_malformed(causes: Counter[str]) -> None:
    for cause, count in causes.most_common():
        print(f"malformed under these settings: {count:,}, as {cause}")


def _print_disorder(grace: int, disorder: Disorder) -> None:
    if len(disorder.lags):
        needed = disorder.suggested(grace)
        print(
            f"out of order: {_percentiles(disorder.lags, 99, 99.9)}. "
            f"grace: {format_duration(grace)} takes in {1 - disorder.beyond(grace):.1%}."
            + (f" Suggested: {format_duration(needed)}." if needed > grace else "")
        )


def _print_confirmed(stats: JoinStats) -> None:
    shown = stats.impressions
    confirmed = shown["positive"] + shown["negative"]
    clicked = shown["positive"] + stats.clicked_unconfirmed
    share = confirmed / max(confirmed + shown["unconfirmed"], 1)
    print(f"impressions that are confirmed: {share:.1%}")
    lost = f"{stats.clicked_unconfirmed:,} of {clicked:,} clicked impressions"
    print(f"clicked but unconfirmed, and so not learnt: {lost}")


def _print_matching(matching: Matching, setting: str, window: int) -> None:
    if not len(matching.delays):
        return
    noun = NOUNS[matching.side]
    print(f"{noun} that match an impression: {'about ' * matching.is_estimate}{matching.share:.1%}")
    print(f"{noun.removesuffix('s')} delay: {_percentiles(matching.delays, 50, 90, 99)}")
    advice = f"No window is suggested, since the sample is {matching.shortfall}"
    if matching.window:
        advice = f"Suggested: {format_duration(matching.window)}"
    if matching.fresh_window and matching.side is Side.CLICKS:
        advice += f", and fresh.window: {format_duration(matching.fresh_window)}"
    share = matching.within(window)
    print(f"{setting}: {format_duration(window)} takes in {share:.1%} of them. {advice}.")


def _percentiles(durations: Ints, *ranks: float) -> str:
    return ", ".join(f"p{rank} {np.percentile(durations, rank) / 1000:,.1f}s" for rank in ranks)
