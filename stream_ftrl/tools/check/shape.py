"""Works out `where`, `each`, the id, the request and the time of each side from a sample."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import FILTERED, Records, Side
from stream_ftrl.config.events import ClickSettings, EventSettings, OnlyIfSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.tools.check import funnel
from stream_ftrl.tools.check.fields import RECORD, Flat, TimeField, find_time, flat_rows
from stream_ftrl.tools.check.funnel import EventKind, Funnel, Stage
from stream_ftrl.tools.check.linking import Link, find_link
from stream_ftrl.tools.check.matching import NOUNS
from stream_ftrl.tools.check.sampling import Samples, SourceSample

SEARCHED = 20_000  # records of each side


_TWO = (Side.IMPRESSIONS, Side.CLICKS)


class Guess(NamedTuple):
    settings: Settings
    samples: Samples
    """With a third side, if one was found in the source of another."""
    doubts: list[str]
    """What could not be worked out, each with its remedy."""
    staged: bool = False
    """Whether there is, or may be, a kind of event that confirms impressions."""
    notes: str = ""


def guess_shape(settings: Settings, samples: Samples) -> Guess:
    bases = [
        _passing(settings.events(side), samples.sides[side].decoded())._replace(
            source=samples.first_with(side)
        )
        for side in settings.sides
    ]
    for side in settings.sides:
        if not bases[side].rows:
            doubt = f"the {NOUNS[side]}: {_unread(side, samples.sides[side])}"
            return Guess(settings, samples, [doubt])
    shown, clicked = (bases[side].rows for side in _TWO)
    mixed = bool(samples.shared) and not _apart(shown, clicked, bases[:2])
    given = {path for side in settings.sides for path in settings.events(side).id_parts}
    tried = []
    for candidates in _options(bases, mixed):
        first, second = (
            funnel.stages(_within(bases[side], candidates[side]), settings.events(side))
            for side in _TWO
        )
        tried.append((first, second))
        if pairings := _pairings(first, second, mixed, given):
            best = _best(pairings)
            return _completed(settings, samples, bases, best, _rivals(best, pairings), given)
    # The clicks may name nothing but a confirmation.
    for first, second in tried[:1]:
        funnels = [
            found
            for a, c in product(first, second)
            for b in _confirming(settings, samples, bases, a, c)
            if not a.kind.overlaps(c.kind) and (found := funnel.chain(a, b, c, given))
        ]
        if funnels:
            return _applied(settings, samples, *funnel.choose(funnels))
    return _without_link(settings, samples, bases, mixed)


def _options(
    bases: list[EventKind], mixed: bool
) -> Iterator[tuple[list[EventKind], list[EventKind]]]:
    """The candidates for the impressions and for the clicks, the likeliest first."""
    shown, clicked = (bases[side].rows for side in _TWO)
    if mixed:
        yield from funnel.of_shared_source(shown, clicked)
        if bases[Side.CLICKS].where:
            yield _possibly_shown(shown, bases[Side.CLICKS].type_paths), [EventKind({}, clicked)]
        return
    second = funnel.of_own_source(clicked, Side.CLICKS)
    yield funnel.of_own_source(shown, Side.IMPRESSIONS), second
    if funnel.has_types(shown):
        yield _possibly_shown(shown, []), second


def _possibly_shown(rows: list[Flat], paths: list[str]) -> list[EventKind]:
    return [kind for kind in funnel.of_any_type(rows, paths) if not funnel.is_outcome(kind)]


def _within(base: EventKind, parts: list[EventKind]) -> list[EventKind]:
    amounts = base.where.keys() - base.type_paths
    return [
        kind._replace(where=base.where | kind.where, source=base.source)
        for kind in parts
        if amounts.isdisjoint(kind.where)
    ]


def _completed(
    settings: Settings,
    samples: Samples,
    bases: list[EventKind],
    found: Funnel,
    doubts: list[str],
    given: set[str],
) -> Guess:
    """Looks for a third kind of event, before the impressions or between them and the clicks."""
    if doubts or (not settings.only_if and "only_if" in settings.model_fields_set):
        return _applied(settings, samples, found, doubts)
    shown, clicked = found.shown, found.clicked
    if not settings.only_if or bases[Side.ONLY_IF].source is shown.kind.source:
        earlier = _others(bases[Side.IMPRESSIONS], settings.impressions, shown, clicked)
        longer = funnel.with_origin(found, earlier, given)
        if longer.confirming and not (settings.only_if and settings.only_if.where):
            return _applied(settings, samples, longer, [])
        shown = longer.shown
    others = _confirming(settings, samples, bases, shown, clicked)
    if not settings.only_if:
        found, doubts = funnel.with_confirmation(found, others, given)
        guess = _applied(settings, samples, found, doubts)
        return guess._replace(staged=guess.staged or bool(doubts), notes=_purchases(others))
    if funnels := [f for other in others if (f := funnel.chain(shown, other, clicked, given))]:
        return _applied(settings, samples, *funnel.choose(funnels))
    doubt = (
        "only_if.id, since no fields of the confirmations name the impressions as the clicks do: "
        "set only_if.id and only_if.time"
    )
    return _applied(settings, samples, found, [doubt])


def _purchases(others: list[Stage]) -> str:
    return "".join(
        f"# For a model of {other.kind.where!a}, draft again with that as clicks.where.\n"
        for other in others
        if funnel.is_outcome(other.kind) and not funnel.is_loss(other.kind)
    )


def _confirming(
    settings: Settings, samples: Samples, bases: list[EventKind], shown: Stage, clicked: Stage
) -> list[Stage]:
    """The kinds of the third source, or without one, those that the two sides leave over."""

    def unfiltered(side: Side) -> EventKind:
        if not settings.events(side).where:
            return bases[side]
        return _passing(ClickSettings(), samples.sides[side].decoded())._replace(source=side)

    if not settings.only_if:
        return [
            stage
            for side in {samples.first_with(side) for side in _TWO}
            for stage in _others(unfiltered(side), settings.events(side), shown, clicked)
        ]
    base = bases[Side.ONLY_IF]
    if settings.only_if.where and base.where:
        return funnel.stages([base], settings.only_if)
    if base.source is not Side.ONLY_IF:
        found = _others(base, settings.only_if, shown, clicked)
        return [stage for stage in found if funnel.may_confirm(stage.kind)]
    # Its own source is taken whole, unless it also has events such as lost auctions.
    parts = _within(base, funnel.of_any_type(base.rows, []))
    named = [kind for kind in parts if funnel.confirmation_hint(kind) and funnel.may_confirm(kind)]
    apart = named[1:] or not all(map(funnel.may_confirm, parts))
    return funnel.stages(named if named and apart else [base], settings.only_if)


def _others(base: EventKind, events: EventSettings, *taken: Stage) -> list[Stage]:
    own = [stage.kind for stage in taken if stage.kind.source is base.source]
    paths = [path for kind in own[::-1] for path in kind.type_paths if path not in base.where]
    if not paths:
        return []
    parts = _within(base, funnel.of_any_type(base.rows, paths))
    return funnel.stages((k for k in parts if not any(map(k.overlaps, own))), events)


def _unread(side: Side, sample: SourceSample) -> str:
    if not sample.records.size:
        return f"{sample.name} has no records in the sampled span"
    if sample.undecodable.any():
        return f"none of the sample can be read, as {sample.cause}: check {side.label}.format"
    remedy = f": for Avro or Protobuf, set {side.label}.format and schema_registry.url"
    return "none of the sample is a JSON object" + (remedy if sample.partitions else "")


def _passing(events: EventSettings, records: Records) -> EventKind:
    """The records that the user's `where` lets through, unless that is none."""
    chosen, where = np.arange(min(records.size, SEARCHED)), {}
    if events.where:
        found = Decoder(events).decode(records, wall_time())
        kept = np.unique(found.record_rows()[found.parse_errors != FILTERED])
        if len(kept):
            chosen, where = kept[:SEARCHED], events.where
    rows = flat_rows(records.take(chosen))
    new = funnel.inserts([row | {RECORD: int(chosen[row[RECORD]])} for row in rows])
    return EventKind(new.where | where, new.rows)


def _apart(shown: list[Flat], clicked: list[Flat], bases: list[EventKind]) -> bool:
    """Whether the conditions so far give each side its own events."""

    def content(row: Flat) -> str:
        return repr([item for item in row.items() if not item[0].startswith("$")])

    filtered = all(base.where for base in bases)
    return filtered and set(map(content, shown)).isdisjoint(map(content, clicked))


def _pairings(
    shown: list[Stage], clicked: list[Stage], mixed: bool, given: set[str]
) -> list[Funnel]:
    return [
        Funnel(a, b, link)
        for a, b in product(shown, clicked)
        if not mixed
        or (
            a.kind.where != b.kind.where
            and not a.kind.overlaps(b.kind)
            and (b.kind.hint or len(a.rows) > len(b.rows))
        )
        if (link := find_link(a.rows, b.rows, given))
    ]


def _best(pairings: list[Funnel]) -> Funnel:
    def share(pairing: Funnel) -> float:
        return pairing.link.matched / len(pairing.clicked.rows)

    most = max(map(share, pairings))
    return max(
        (pairing for pairing in pairings if share(pairing) > 0.7 * most),
        key=lambda p: (
            p.shown.kind.hint,
            p.clicked.kind.hint,
            -len(p.link.parts),
            p.link.promptness,
        ),
    )


def _rivals(best: Funnel, pairings: list[Funnel]) -> list[str]:
    """Other kinds that name the impressions as the clicks do, or that name nameless clicks."""

    def is_rival(other: Funnel) -> bool:
        if other.clicked.kind.hint != best.clicked.kind.hint:
            return False
        if other.shown is best.shown:
            return [path for path, _ in other.link.parts] == [path for path, _ in best.link.parts]
        chained = other.shown.kind.overlaps(best.clicked.kind)
        chained |= other.clicked.kind.overlaps(best.shown.kind)
        return chained and not best.clicked.kind.hint

    rivals = dict.fromkeys(str(pairing.clicked) for pairing in pairings if is_rival(pairing))
    doubt = f"which of {' and '.join(rivals)} are clicks: set clicks.where"
    return [doubt] if len(rivals) > 1 else []


def _applied(settings: Settings, samples: Samples, found: Funnel, doubts: list[str]) -> Guess:
    def id_of(link: Link, end: int) -> str | tuple[str, ...]:
        parts = tuple(pair[end] for pair in link.parts)
        return parts if parts[1:] else parts[0]

    first = found.confirmation or found.link
    changes: list[dict[str, Any]] = [
        {"id": id_of(first, 0), "each": first.each},
        {"id": id_of(found.link, 1)},
    ]
    if found.link.request and not found.by_label:
        for side in _TWO:
            if "request_id" not in settings.events(side).model_fields_set:
                changes[side]["request_id"] = found.link.request[side]
    stages = [found.shown, found.clicked]
    if found.confirming:
        stages.append(found.confirming)
        label_id = id_of(found.link, 0) if found.by_label else None
        changes.append({"id": id_of(first, 1), "label_id": label_id})
        if not settings.only_if:
            source = found.confirming.kind.source
            events, samples = settings.events(source), samples.with_only_if(source)
            only_if = OnlyIfSettings(topic=events.topic, format=events.format)
            settings = settings.model_copy(update={"only_if": only_if})
    elif settings.only_if:  # its id is in doubt, but must pair up with the others
        changes.append({"id": id_of(found.link, 1), "label_id": None})
    unclear = []
    for side, stage, change in zip(Side, stages, changes, strict=False):
        change |= {"where": stage.kind.where} | _time(stage.time)
        if (time := stage.time).rival:
            unclear.append(
                f"whether the {NOUNS[side]}' time {time.path!r} is {time.pattern!r} or "
                f"{time.rival!r}: set {side.label}.time and {side.label}.time_format"
            )
    return Guess(_changed(settings, changes), samples, unclear + doubts, bool(found.confirming))


def _time(time: TimeField) -> dict[str, Any]:
    return {"time": time.path, "time_format": None if time.rival else time.pattern}


def _without_link(
    settings: Settings, samples: Samples, bases: list[EventKind], mixed: bool
) -> Guess:
    """Keeps what was found all the same."""
    changes, doubts = [], []
    for side, base in zip(settings.sides, bases, strict=True):
        change: dict[str, Any] = {"where": base.where}
        if time := find_time(base.rows, settings.events(side)):
            change |= _time(time)
        else:
            doubts.append(
                f"the time of the {NOUNS[side]}: set {side.label}.time, "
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
    return Guess(_changed(settings, changes), samples, doubts or [unlinked])


def _changed(settings: Settings, changes: list[dict[str, Any]]) -> Settings:
    sections = {}
    for side in settings.sides:
        events = settings.events(side)
        sections[side.label] = type(events).model_validate(events.model_dump() | changes[side])
    return settings.model_copy(update=sections)
