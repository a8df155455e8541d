"""Reads a sample under some settings, as training would, and finds what is wrong."""

import difflib
from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Examples, Features, Side
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.label_watch import LabelWatch
from stream_ftrl.join.rehearsal import Decoded, decode, join
from stream_ftrl.join.timing import NOUNS, Disorder, Matching, match, measure_disorder, round_window
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.sources.samples import Samples
from stream_ftrl.trainer.featurizer import Featurizer
from stream_ftrl.trainer.leaks import Leak, LeakWatch

_BATCH = 16_384  # examples between two looks for leaks
# Shares of the impressions. A few retries differ, and many may differ in when they were sent.
_FEW = 0.02
_MANY = 0.25
_NO_MATCH = {
    Side.CLICKS: "no sampled click matches a sampled impression",
    Side.ONLY_IF: "no impression is confirmed, since no sampled event of only_if names one",
}


class Learnt:
    """What a pass would make of some examples."""

    def __init__(self, settings: Settings, examples: list[Examples]) -> None:
        featurizer = Featurizer(settings)
        absences = np.array(list(featurizer.absences.values()), np.uint64)
        recent = RecentExamples()
        watch = LeakWatch(settings, featurizer.names.field, recent)
        # Whole batches keep more of the sample in view, so its start shows the usual labels.
        whole = RecentExamples()
        self.labels = LabelWatch(settings, whole)
        leaks: list[Leak] = []
        self.malformed = Counter[str]()
        """How many were left out for their features, by cause."""
        self.size = 0
        self.clicks = 0
        present = set[int]()
        for batch in map(featurizer.hash, examples):
            featurizer.count(batch)
            whole.add(batch.rows)
            self.labels.keep(batch.examples.values)
            for start in range(0, batch.rows.size, _BATCH):
                looks = recent.seen // _BATCH
                recent.add(batch.rows.between(start, start + _BATCH))
                leaks += watch.leaks() if recent.seen // _BATCH > looks else []
            self.malformed += _causes(settings, batch.rejected.values, batch.parse_errors)
            self.size += batch.examples.size
            self.clicks += int(batch.examples.labels.sum())
            is_given = ~np.isin(batch.features.keys, absences)
            present.update(np.unique(batch.features.fields[is_given]).tolist())
        self.leaks = {leak.name: leak for leak in leaks + watch.leaks() if leak.sure}
        listed = featurizer.spec.listed if self.size else ()
        self.absent = [name for name in listed if field_id(name) not in present]
        self.problems = [leak.problem for leak in self.leaks.values()]
        if self.malformed.total() > self.size:
            self.problems.append(_mostly_malformed(Side.IMPRESSIONS, self.malformed))
        elif self.absent:
            self.problems.append(_never_occur(self.absent, featurizer.spec, examples[0].values))


class Findings(NamedTuple):
    """What the decoder, the join and the hasher make of a sample."""

    sides: list[Decoded]
    malformed: list[Counter[str]]
    """For each side: how many events cannot be read, by cause."""
    disorders: list[Disorder]
    matchings: dict[Side, Matching]
    stats: JoinStats
    misshapen: bool
    """Whether a problem lies in `where`, `each`, the id or the time."""
    problems: list[str]
    """What would keep a model from learning, each with its remedy."""


def examine(settings: Settings, samples: Samples) -> Findings:
    """Decode, join and hash a sample."""
    sides = decode(settings, samples)
    joined = join(settings, sides)
    stats = joined.evidence.stats
    learnt = Learnt(settings, joined.examples)
    matchings = match(settings, samples, sides)
    graces = {"join.grace": settings.join.grace}
    graces |= {"fresh.grace": settings.fresh.grace} if settings.fresh.enabled else {}
    shape = _overlap(settings, samples, sides) or _shared_ids(settings, sides[0], stats)
    problems = _never_confirmed(settings, matchings.get(Side.ONLY_IF), stats)
    malformed = []
    disorders = []
    for side, (records, events) in zip(settings.sides, sides, strict=True):
        errors = events.parse_errors
        malformed.append(_causes(settings, records.values, errors, side, samples.sides[side].cause))
        if len(errors) and (errors == FILTERED).all():
            shape.append(f"{side.label}.where leaves out every sampled record (see --draft)")
        elif malformed[side].total() > np.count_nonzero(errors == 0):
            shape.append(_mostly_malformed(side, malformed[side]))
        disorders.append(measure_disorder(side, sides[side], settings.join.grace))
        problems += disorders[side].problems(graces)
    for side, matching in matchings.items():
        problems += matching.problems
        if not len(matching.delays):
            shape.append(f"{_NO_MATCH[side]} (see --draft)")
    problems += (shape or learnt.problems) + _short_retention(settings, samples)
    evidence = joined.evidence._replace(from_files=not samples.sides[0].partitions)
    if not problems and (distrust := learnt.labels.problem(evidence)):
        problems.append(distrust.detail)
    malformed[Side.IMPRESSIONS] += learnt.malformed
    return Findings(sides, malformed, disorders, matchings, stats, bool(shape), problems)


def restart_needs(settings: Settings) -> int:
    """Return how far back a restart reads, but for the time that it was down."""
    return settings.lag + 2 * settings.join.grace + settings.checkpoints.interval


def _causes(
    settings: Settings, values: Blobs, errors: Bytes, side: Side = Side.IMPRESSIONS, other: str = ""
) -> Counter[str]:
    """Count malformed events by their cause. `other` is that of the undecodable ones."""
    causes = Counter[str]()
    spec = FeatureSpec.of(settings)
    for error in map(ParseError, set(np.unique(errors).tolist()) - {ParseError.NONE, FILTERED}):
        rows = np.flatnonzero(errors == error)
        cause = explain_parse_error(error, values.item(rows[0]), spec, settings.events(side))
        causes[other if error is ParseError.UNDECODABLE else cause] += len(rows)
    return causes


def _mostly_malformed(side: Side, causes: Counter[str]) -> str:
    [(cause, _)] = causes.most_common(1)
    return f"most {NOUNS[side]} are malformed under these settings, as {cause}"


def _never_confirmed(settings: Settings, matching: Matching | None, stats: JoinStats) -> list[str]:
    if not matching or matching.zone or not len(matching.delays) or stats.confirmations["matched"]:
        return []
    if matching.delays.max() < 0:
        return [
            "no impression is confirmed, since the events of only_if are dated before their "
            "impressions. Mend their producer's clock, or choose another only_if.time"
        ]
    needed = format_duration(round_window(float(np.percentile(matching.delays, 99))))
    window = format_duration(settings.only_if_window)
    return [f"no impression is confirmed within {window}. Set only_if.window: {needed}"]


def _overlap(settings: Settings, samples: Samples, sides: list[Decoded]) -> list[str]:
    """Return the problems of records that two sides would both read."""
    try:
        settings.check_sides_differ(samples.origins)
    except SettingsError as error:
        return [str(error).removesuffix(".")]
    passed = [events.record_rows()[events.parse_errors == 0] for _, events in sides]
    return [
        f"{both:,} records pass both {a.label}.where and {b.label}.where, so each would count "
        "twice. Make the conditions exclude each other"
        for a, b in combinations(settings.sides, 2)
        if samples.sides[a] is samples.sides[b]
        and (both := len(np.intersect1d(passed[a], passed[b])))
    ]


def _shared_ids(settings: Settings, shown: Decoded, stats: JoinStats) -> list[str]:
    """Return what the join does with impressions that share an id, unless they are redelivered."""
    harms = []
    positives = stats.impressions["positive"]
    if positives > (1 + _FEW) * stats.clicks["matched"]:
        harms.append(
            f"a click counts for every impression with its id in the window before it: "
            f"{positives:,} would be learnt as clicked, though only {stats.clicks['matched']:,} "
            "have a click of their own, and predictions would be too high"
        )
    dropped = stats.impressions["duplicate"] / max(len(shown.times), 1)
    if dropped > _FEW and (share := _differing(settings, shown)):
        harms.append(f"{min(share, dropped):.0%} of them would be dropped as duplicates")
    problem = (
        f"the id {settings.impressions.id!r} is shared by impressions that differ, so "
        f"{'; and '.join(harms)}. Log an id of each impression with its click, give an id of "
        "several parts, such as the request and the item, or leave out repeats with `where`"
    )
    return [problem] if harms else []


def _differing(settings: Settings, shown: Decoded) -> float:
    """Return the share of impressions that differ from the first with their id, if it is large."""
    valid = np.flatnonzero(shown.events.parse_errors == 0)
    values = shown.records.values.take(valid)
    _, firsts, groups = np.unique(shown.events.ids[valid], return_index=True, return_inverse=True)
    features = Features.with_blanks(*Hasher(FeatureSpec.of(settings)).hash(values))
    entries = features.keys * (features.values.view(np.uint32).astype(np.uint64) * 2 + 1)
    digests = np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(entries)])[features.starts])
    if (share := float(np.mean(digests != digests[firsts[groups]]))) > _FEW:
        return share
    share = float(np.mean([values.item(n) != values.item(f) for n, f in enumerate(firsts[groups])]))
    return share if share > _MANY else 0


def _never_occur(absent: list[str], spec: FeatureSpec, events: Blobs) -> str:
    some = map(events.item, range(min(events.size, 200)))
    paths = {path for event in some for path, _ in fields_at(event)}
    known = {name.lower(): name for name in (path.removeprefix(f"{spec.path}.") for path in paths)}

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
