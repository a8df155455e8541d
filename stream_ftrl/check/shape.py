"""Works out `where`, `each`, the id, the request and the time of both sides from a sample."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import FILTERED, Records, Side
from stream_ftrl.check import kinds
from stream_ftrl.check.fields import Flat, flat_rows
from stream_ftrl.check.kinds import EventKind
from stream_ftrl.check.linking import Link, find_link, timed
from stream_ftrl.check.sampling import Samples, SourceSample
from stream_ftrl.check.timing import TimeField, find_time
from stream_ftrl.config.events import EventSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder

SEARCHED = 20_000  # records of each side


class Guess(NamedTuple):
    settings: Settings
    doubts: list[str]
    """What could not be worked out, each with its remedy."""


class _Pairing(NamedTuple):
    kinds: tuple[EventKind, EventKind]
    times: tuple[TimeField, TimeField]
    link: Link


def guess_shape(settings: Settings, samples: Samples) -> Guess:
    bases = [
        _passing(settings.events(side), samples.sides[side].decoded())
        for side in (Side.IMPRESSIONS, Side.CLICKS)
    ]
    for side in (Side.IMPRESSIONS, Side.CLICKS):
        if not bases[side].rows:
            return Guess(settings, [f"the {side.label}: {_unread(side, samples.sides[side])}"])
    shown, clicked = (base.rows for base in bases)
    mixed = bool(samples.shared) and not _apart(shown, clicked, bases)
    if mixed:
        options = list(kinds.of_shared_source(shown, clicked))
    else:
        first, second = (
            kinds.of_own_source(bases[side].rows, side) for side in (Side.IMPRESSIONS, Side.CLICKS)
        )
        options = [(first, second)]
    for candidates in options:
        if pairings := _pairings(settings, candidates, mixed):
            best = _best(pairings)
            return Guess(_applied(settings, bases, best), _doubts(best, pairings))
    return _without_link(settings, bases, mixed)


def _unread(side: Side, sample: SourceSample) -> str:
    if not sample.records.size:
        return f"{sample.name} has no records in the sampled span"
    if sample.undecodable.any():
        return f"none of the sample fits a schema of the registry: check {side.label}.format"
    remedy = f": for Avro or Protobuf, set {side.label}.format and schema_registry.url"
    return "none of the sample is a JSON object" + (remedy if sample.partitions else "")


def _passing(events: EventSettings, records: Records) -> EventKind:
    """The records that the user's `where` lets through, unless that is none."""
    head, where = records.take(slice(SEARCHED)), {}
    if events.where:
        found = Decoder(events).decode(records, wall_time())
        kept = np.unique((np.cumsum(found.items == 0) - 1)[found.faults != FILTERED])
        if len(kept):
            head, where = records.take(kept[:SEARCHED]), events.where
    new = kinds.inserts(flat_rows(head))
    return EventKind(new.where | where, new.rows)


def _apart(shown: list[Flat], clicked: list[Flat], bases: list[EventKind]) -> bool:
    """Whether the conditions so far give each side its own events."""

    def content(row: Flat) -> str:
        return repr([item for item in row.items() if not item[0].startswith("$")])

    filtered = all(base.where for base in bases)
    return filtered and set(map(content, shown)).isdisjoint(map(content, clicked))


def _pairings(
    settings: Settings, candidates: tuple[list[EventKind], list[EventKind]], mixed: bool
) -> list[_Pairing]:
    given = {
        path for side in (Side.IMPRESSIONS, Side.CLICKS) for path in settings.events(side).id_parts
    }
    shown, clicked = (
        [
            (kind, time, timed(kind.rows, time))
            for kind in candidates[side]
            if (time := find_time(kind.rows, settings.events(side)))
        ]
        for side in (Side.IMPRESSIONS, Side.CLICKS)
    )
    return [
        _Pairing((a, b), (a_time, b_time), link)
        for (a, a_time, a_rows), (b, b_time, b_rows) in product(shown, clicked)
        if not mixed or (a.where != b.where and (b.hint or len(a.rows) > len(b.rows)))
        if (link := find_link(a_rows, b_rows, given))
    ]


def _best(pairings: list[_Pairing]) -> _Pairing:
    def share(pairing: _Pairing) -> float:
        return pairing.link.matched / len(pairing.kinds[1].rows)

    most = max(map(share, pairings))
    return max(
        (pairing for pairing in pairings if share(pairing) > 0.7 * most),
        key=lambda p: (p.kinds[0].hint, p.kinds[1].hint, -len(p.link.parts), p.link.promptness),
    )


def _doubts(best: _Pairing, pairings: list[_Pairing]) -> list[str]:
    doubts = [
        f"whether the {side.label}' time {time.path!r} is {time.pattern!r} or {time.rival!r}: "
        f"set {side.label}.time and {side.label}.time_format"
        for side, time in zip((Side.IMPRESSIONS, Side.CLICKS), best.times, strict=True)
        if time.rival
    ]
    rivals = [
        pairing.kinds[1].where
        for pairing in pairings
        if pairing.kinds[0] is best.kinds[0]
        and pairing.kinds[1].hint == best.kinds[1].hint
        and [path for path, _ in pairing.link.parts] == [path for path, _ in best.link.parts]
    ]
    if rivals[1:]:
        doubts.append(f"which of {' and '.join(map(str, rivals))} are clicks: set clicks.where")
    return doubts


def _applied(settings: Settings, bases: list[EventKind], best: _Pairing) -> Settings:
    changes = []
    for side in (Side.IMPRESSIONS, Side.CLICKS):
        parts, time = tuple(pair[side] for pair in best.link.parts), best.times[side]
        change: dict[str, Any] = {
            "where": bases[side].where | best.kinds[side].where,
            "id": parts if parts[1:] else parts[0],
            "time": time.path,
            "time_format": None if time.rival else time.pattern,
        }
        if best.link.request and "request_id" not in settings.events(side).model_fields_set:
            change["request_id"] = best.link.request[side]
        changes.append(change)
    changes[Side.IMPRESSIONS]["each"] = best.link.each
    return _changed(settings, changes)


def _without_link(settings: Settings, bases: list[EventKind], mixed: bool) -> Guess:
    """Keeps what was found all the same."""
    changes, doubts = [], []
    for side, base in zip((Side.IMPRESSIONS, Side.CLICKS), bases, strict=True):
        change: dict[str, Any] = {"where": base.where}
        if time := find_time(base.rows, settings.events(side)):
            change |= {"time": time.path, "time_format": None if time.rival else time.pattern}
        else:
            doubts.append(
                f"the time of the {side.label}: set {side.label}.time, "
                f"and {side.label}.time_format if it is not ISO 8601 or an epoch time"
            )
        changes.append(change)
    if mixed and not doubts:
        doubts.append(
            "which events are impressions and which are clicks, since no type shares ids with "
            "another: set impressions.where and clicks.where"
        )
    unlinked = (
        "the id, since no fields of the clicks pick out one impression each: "
        "set impressions.id and clicks.id"
    )
    return Guess(_changed(settings, changes), doubts or [unlinked])


def _changed(settings: Settings, changes: list[dict[str, Any]]) -> Settings:
    sections = {}
    for side in (Side.IMPRESSIONS, Side.CLICKS):
        events = settings.events(side)
        sections[side.label] = type(events).model_validate(events.model_dump() | changes[side])
    return settings.model_copy(update=sections)
