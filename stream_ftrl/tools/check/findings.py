"""Reads a sample under some settings, as training would, and finds what is wrong."""

import difflib
from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import (
    FILTERED,
    Blobs,
    Bytes,
    Events,
    Features,
    Hashes,
    LabelledRows,
    Records,
    Side,
)
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.inputs import decode_all, json_decoder
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.label_watch import LabelWatch
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.tools.check.fields import Flat, columns, flat_rows
from stream_ftrl.tools.check.matching import (
    NOUNS,
    Confirmation,
    Disorder,
    Matching,
    confirm,
    match,
    measure_disorder,
    round_window,
    through_labels,
)
from stream_ftrl.tools.check.sampling import Samples, SourceSample
from stream_ftrl.trainer.leaks import Leak, LeakWatch

_BATCH = 4096


def sampled_leaks(
    settings: Settings, records: Blobs, features: Features, ids: Hashes, clicks: Events
) -> list[Leak]:
    """Label a sample's valid impressions, and apply training's test of leaks to them."""
    spec = FeatureSpec.of(settings)
    names = Names(spec)
    names.learn_fields(records, features)
    labels, weights = (
        np.isin(ids, clicks.ids[clicks.parse_errors == 0]),
        np.ones(len(ids), np.float32),
    )
    rows = LabelledRows.unlabelled(features)._replace(labels=labels, weights=weights)
    recent = RecentExamples()
    watch = LeakWatch(settings, names.field, recent)
    found: dict[str, Leak] = {}
    for start in range(0, rows.size, _BATCH):
        recent.add(rows.between(start, start + _BATCH))
        found |= {leak.name: leak for leak in watch.leaks() if leak.sure}
    return list(found.values())


PROFILED = 5000
# Shares of the impressions. A few retries differ, and many may differ in when they were sent.
_OTHER_FEATURES, _OTHER_CONTENT = 0.02, 0.25


class SideReading(NamedTuple):
    records: Records
    """One for each impression or click."""
    events: Events
    parse_errors: Bytes
    """The events' own, and those of their features."""
    disorder: Disorder
    undecodable_cause: str

    def rows(self) -> list[Flat]:
        """The first that are in the topic's format, and not filtered."""
        kept = ~np.isin(self.parse_errors, (FILTERED, ParseError.UNDECODABLE))
        return flat_rows(self.records.take(np.flatnonzero(kept)[:PROFILED]))


class Findings(NamedTuple):
    readings: list[SideReading]
    matching: Matching
    absent: list[str]
    """The listed features that never occur."""
    misshapen: bool
    """Whether a problem lies in `where`, `each`, the id or the time."""
    problems: list[str]
    """What would keep a model from learning, each with its remedy. See `all_problems`."""
    leaks: list[Leak]
    confirmation: Confirmation | None


def examine(settings: Settings, samples: Samples) -> Findings:
    spec = FeatureSpec.of(settings)
    readings = [_read(settings, side, samples.sides[side]) for side in settings.sides]
    shown, clicks, confirmation = readings[0], readings[Side.CLICKS].events, None
    valid = np.flatnonzero(shown.parse_errors == 0)
    features, parse_errors = Hasher(spec).hash(shown.records.values.take(valid))
    shown.parse_errors[valid] = parse_errors
    if settings.only_if:
        confirmations = readings[Side.ONLY_IF].events
        clicks = through_labels(clicks, confirmations) if settings.only_if.label_id else clicks
        confirmation = confirm(settings, samples, shown.events, clicks, confirmations)
    matching = match(shown.events, clicks, samples.sides[0].whole, samples.from_start)

    shape = _overlap(settings, samples, readings) or _shared_ids(settings, shown, features)
    if confirmation and not len(confirmation.matching.delays):
        shape.append(
            "no impression is confirmed, since no sampled event of only_if names one (see --draft)"
        )
    if not len(matching.delays):
        through = " through only_if.label_id" * bool(settings.only_if and settings.only_if.label_id)
        shape.append(f"no sampled click matches a sampled impression{through} (see --draft)")
    problems, misshapen = _never_in_time(settings, confirmation), bool(shape)
    problems += matching.problems
    for side, reading in zip(settings.sides, readings, strict=True):
        misshapen |= _mostly_malformed(reading.events.parse_errors)
        if len(reading.parse_errors) and (reading.parse_errors == FILTERED).all():
            problems.append(f"{side.label}.where leaves out every sampled record (see --draft)")
        elif _mostly_malformed(reading.parse_errors):
            cause = malformed(settings, side, reading)[0][1]
            problems.append(f"most {NOUNS[side]} are malformed under these settings, as {cause}")
    graces = {"join.grace": settings.join.grace}
    graces |= {"fresh.grace": settings.fresh.grace} if settings.fresh.enabled else {}
    problems += [problem for reading in readings for problem in reading.disorder.problems(graces)]
    valid = valid[parse_errors == 0]
    if confirmation and len(confirmation.ids):  # only these are learnt
        valid = valid[np.isin(shown.events.ids[valid], confirmation.ids)]
        features, _ = Hasher(spec).hash(shown.records.values.take(valid))
    present = set(np.unique(features.fields).tolist())
    absent = [name for name in spec.listed if field_id(name) not in present]
    if absent and features.size:
        problems.append(never_occur(absent, spec, shown.rows()))
    problems += shape + _short_retention(settings, samples)
    values, ids = shown.records.values.take(valid), shown.events.ids[valid]
    leaks = [] if misshapen else sampled_leaks(settings, values, features, ids, clicks)
    problems += [leak.problem for leak in leaks]
    return Findings(readings, matching, absent, misshapen, problems, leaks, confirmation)


def all_problems(settings: Settings, samples: Samples, findings: Findings) -> list[str]:
    """Return the problems that were found, or else those that only a join of the sample shows."""
    return findings.problems or _untrusted_labels(settings, samples, findings.readings)


def _untrusted_labels(
    settings: Settings, samples: Samples, readings: list[SideReading]
) -> list[str]:
    """Join the sample as a replay would, and return what the rules of trust find in its labels."""
    joiner = Joiner(settings)
    for side, queue, (records, events, *_) in zip(
        settings.sides, joiner.queues, readings, strict=True
    ):
        order = np.lexsort((events.items, records.offsets, records.partitions))
        queue.extend(np.zeros(records.partitions.max(initial=0) + 1, np.int64))
        joiner.add(side, records.take(order), Events._make(column[order] for column in events))
        queue.finish(queue.everywhere)
    hasher = Hasher(FeatureSpec.of(settings))
    recent = RecentExamples()
    watch = LabelWatch(settings, recent)
    has_more = True
    while has_more:
        examples = joiner.release()
        has_more = joiner.wait().has_more
        features, parse_errors = hasher.hash(examples.values)
        examples = examples.take(parse_errors == 0)
        recent.add(LabelledRows.of(examples, features))
        watch.keep(examples.values)
    problem = watch.problem(joiner.evidence()._replace(from_files=not samples.sides[0].partitions))
    return [problem.detail] if problem else []


def malformed(settings: Settings, side: Side, reading: SideReading) -> list[tuple[int, str]]:
    """A count and a cause for each parse error, the most common first."""
    parse_errors, spec = reading.parse_errors, FeatureSpec.of(settings)
    causes = []
    for parse_error, count in Counter(
        parse_errors[(parse_errors != 0) & (parse_errors != FILTERED)].tolist()
    ).items():
        if parse_error == ParseError.UNDECODABLE:
            cause = reading.undecodable_cause
        else:
            record = reading.records.values.item(int(np.argmax(parse_errors == parse_error)))
            events = settings.events(side)
            cause = explain_parse_error(ParseError(parse_error), record, spec, events)
        causes.append((count, cause))
    return sorted(causes, reverse=True)


def restart_needs(settings: Settings) -> int:
    return settings.lag + 2 * settings.join.grace + settings.checkpoints.interval


def _read(settings: Settings, side: Side, sample: SourceSample) -> SideReading:
    decode = json_decoder(settings, side, scans_all=True)
    records, events = decode_all(decode, sample.records)
    events.parse_errors[sample.undecodable[events.record_rows()]] = ParseError.UNDECODABLE
    disorder = measure_disorder(side, records, events, settings.join.grace)
    return SideReading(records, events, events.parse_errors.copy(), disorder, sample.cause)


def _mostly_malformed(parse_errors: Bytes) -> bool:
    kept = parse_errors[parse_errors != FILTERED]
    return bool(np.count_nonzero(kept) > len(kept) / 2)


def _never_in_time(settings: Settings, confirmation: Confirmation | None) -> list[str]:
    if confirmation and confirmation.matching.zone:
        return confirmation.matching.problems
    if not confirmation or len(confirmation.ids) or not len(delays := confirmation.matching.delays):
        return []
    if delays.max() < 0:
        return [
            "no impression is confirmed, since the events of only_if are dated before their "
            "impressions. Mend their producer's clock, or choose another only_if.time"
        ]
    needed = format_duration(round_window(float(np.percentile(delays, 99))))
    return [
        f"no impression is confirmed within {format_duration(settings.only_if_window)}. "
        f"Set only_if.window: {needed}"
    ]


def _overlap(settings: Settings, samples: Samples, readings: list[SideReading]) -> list[str]:
    try:
        settings.check_sides_differ(samples.origins)
    except SettingsError as error:
        return [str(error).removesuffix(".")]
    passed = [
        np.unique(side.events.record_rows()[side.events.parse_errors == 0]) for side in readings
    ]
    harms = {
        (Side.IMPRESSIONS, Side.CLICKS): "each would be its own click",
        (Side.IMPRESSIONS, Side.ONLY_IF): "each would confirm itself",
        (Side.CLICKS, Side.ONLY_IF): "a click would count where its confirmation was lost",
    }
    return [
        f"{both:,} records pass both {a.label}.where and {b.label}.where, so {harms[a, b]}. "
        "Make the conditions exclude each other"
        for a, b in combinations(settings.sides, 2)
        if samples.sides[a] is samples.sides[b]
        and (both := len(np.intersect1d(passed[a], passed[b])))
    ]


def _shared_ids(settings: Settings, shown: SideReading, features: Features) -> list[str]:
    """The join keeps the first impression of an id, which is right only for a redelivery."""
    valid = np.flatnonzero(shown.parse_errors == 0)
    _, firsts, groups = np.unique(shown.events.ids[valid], return_index=True, return_inverse=True)
    first, values = firsts[groups], shown.records.values.take(valid)
    entries = features.keys * (features.values.view(np.uint32).astype(np.uint64) * 2 + 1)
    digests = np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(entries)])[features.starts])
    count = int((digests != digests[first]).sum())
    if count <= _OTHER_FEATURES * len(valid):
        repeats = np.flatnonzero(first != np.arange(len(valid))).tolist()
        count = sum(values.item(row) != values.item(first[row]) for row in repeats)
        if count <= _OTHER_CONTENT * len(valid):
            return []
    return [
        f"the id {settings.impressions.id!r} is shared by impressions that differ, so "
        f"{count / len(valid):.0%} of them would be dropped as duplicates. Give an id of several "
        "parts, such as the request and the item, or leave out repeats with `where` (see --draft)"
    ]


def never_occur(absent: list[str], spec: FeatureSpec, rows: list[Flat]) -> str:
    paths = (path.removeprefix(f"{spec.path}.") for path in columns(rows))
    known = {path.lower(): path for path in paths}

    def described(name: str, whole: bool = True) -> str:
        if whole and (parts := spec.fields[name].of):
            return f"{name!r}, of {' and '.join(described(part, False) for part in parts)}"
        close = [known[key] for key in difflib.get_close_matches(name.lower(), known, n=1)]
        return repr(name) + "".join(f" (events have {p!r})" for p in close if p != name)

    return (
        f"a listed feature never occurs: {', '.join(map(described, absent))}. "
        "Correct the name under `features`, or remove it"
    )


def _short_retention(settings: Settings, samples: Samples) -> list[str]:
    return [
        f"the retention of {name} is too short for the window"
        for name, retention in {side.name: side.retention for side in samples.sides}.items()
        if retention is not None and retention <= restart_needs(settings)
    ]
