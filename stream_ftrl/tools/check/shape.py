"""Turns what the search finds into each side's `where`, `each`, id and time."""

import json
import shlex
from typing import Any, NamedTuple

from stream_ftrl.batches import Side
from stream_ftrl.config.events import OnlyIfSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.timing import NOUNS
from stream_ftrl.sources.samples import Samples, SourceSample
from stream_ftrl.tools.check.fields import Fields
from stream_ftrl.tools.check.kinds import Kind
from stream_ftrl.tools.check.search import Funnel, Search, winners
from stream_ftrl.tools.check.times import holds_times
from stream_ftrl.tools.check.vocabulary import Word


class Shape(NamedTuple):
    """The settings under which a sample joins, and what is in doubt about them."""

    settings: Settings
    samples: Samples
    """With a third side, if one was found in the source of another."""
    doubts: list[str]
    """What could not be worked out, each with its remedy."""
    funnel: Funnel | None = None
    notes: tuple[str, ...] = ()


def find_shape(settings: Settings, samples: Samples) -> Shape:
    """Return the settings under which the sample joins, as far as they can be worked out."""
    search = Search(settings, samples)
    wholes = [search.whole(side) for side in settings.sides]
    for side, whole in zip(settings.sides, wholes, strict=True):
        if cause := _unreadable(side, whole, samples.sides[side]):
            return Shape(settings, samples, [f"the {NOUNS[side]}: {cause}"])
    funnel = search.best()
    for side, whole in zip(settings.sides, wholes, strict=True):
        if cause := _envelope(whole, is_linked=bool(funnel)):
            return Shape(settings, samples, [f"the {NOUNS[side]}: {cause}"])
    if not funnel:
        return _without_funnel(settings, samples, wholes)

    kinds = list(filter(None, (funnel.shown, funnel.clicked, funnel.confirming)))
    changes, doubts = _where_and_time(kinds)
    changes[Side.IMPRESSIONS] |= {"id": funnel.first.id(0), "each": funnel.first.each}
    changes[Side.CLICKS]["id"] = funnel.link.id(1)
    if "only_if" not in settings.model_fields_set:
        changes[Side.IMPRESSIONS]["where"] = winners(funnel) | funnel.shown.where
    if funnel.confirming:
        label_id = funnel.link.id(0) if funnel.by_label else None
        changes[Side.ONLY_IF] |= {"id": funnel.first.id(1), "label_id": label_id}
    notes = [
        f"For a model of {kind}, draft again with that as clicks.where."
        for kind in search.others(funnel.shown, funnel.clicked)
        if kind.is_called(Word.OUTCOME)
    ]
    if funnel.confirming and not settings.only_if:
        source = settings.events(funnel.confirming.source)
        only_if = OnlyIfSettings(topic=source.topic, format=source.format)
        settings = settings.model_copy(update={"only_if": only_if})
        samples = samples.with_only_if(funnel.confirming.source)
        notes.append(f"An impression is learnt only if an event of {funnel.confirming} names it.")
        notes.append("To replay or check files, give the file that has those with --only-if too.")
    doubts += search.doubts
    return Shape(with_changes(settings, changes), samples, doubts, funnel, tuple(notes))


def with_changes(settings: Settings, changes: list[dict[str, Any]]) -> Settings:
    """Return the settings with these keys set for each of the first sides."""
    sections = {}
    for side, change in zip(settings.sides, changes, strict=False):
        events = settings.events(side)
        sections[side.label] = events.model_validate(events.model_dump(exclude_unset=True) | change)
    return settings.model_copy(update=sections)


def _where_and_time(kinds: list[Kind]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each side's `where` and time as its kind has them, and the doubts about the times."""
    changes = []
    doubts = []
    for side, kind in zip(Side, kinds, strict=False):
        times = kind.times
        changes.append({"where": kind.where} | (times.settings if times else {}))
        remedy = f"set {side.label}.time and {side.label}.time_format"
        if not times:
            doubts.append(f"the time of the {NOUNS[side]}: {remedy}")
        elif times.rival:
            choice = f"{times.path!r} is {times.pattern!r} or {times.rival!r}"
            doubts.append(f"whether the {NOUNS[side]}' time {choice}: {remedy}")
    return changes, doubts


def _without_funnel(settings: Settings, samples: Samples, wholes: list[Kind]) -> Shape:
    """Keep what was found all the same, and say what is missing."""
    changes, doubts = _where_and_time(wholes)
    ids = ", ".join(f"{side.label}.id" for side in settings.sides)
    doubt = f"the id, since no fields of the clicks name the impressions: set {ids}"
    if wholes[Side.IMPRESSIONS].overlaps(wholes[Side.CLICKS]):
        doubt = (
            "which events are impressions and which are clicks, since no type shares ids with "
            "another: set impressions.where and clicks.where"
        )
    return Shape(with_changes(settings, changes), samples, doubts or [doubt])


def _unreadable(side: Side, whole: Kind, sample: SourceSample) -> str | None:
    """Return why a side's events cannot be read at all, if they cannot."""
    if not sample.records.size:
        return f"{sample.name} has no records in the sampled span"
    if not whole.rows and sample.undecodable.any():
        return f"none of the sample can be read, as {sample.cause}: check {side.label}.format"
    if not whole.rows:
        remedy = f": for Avro or Protobuf, set {side.label}.format and schema_registry.url"
        return "none of the sample is a JSON object" + (remedy if sample.partitions else "")
    return None


def _envelope(whole: Kind, is_linked: bool) -> str | None:
    """Return why events cannot be read, if they are JSON text. Such text has an id and a time."""
    for path, field in whole.fields.items():
        inner = field.packed if field.presence > 0.9 else Fields([])
        times = [each for each in inner.values() if holds_times(each, None)]
        has_id = any(len(each.texts) == inner.size for each in inner.values() if each not in times)
        if inner and (not is_linked or (has_id and times)):
            steps = "".join(
                f".{key if key.isidentifier() else json.dumps(key)}" for key in path.split(".")
            )
            return (
                f"each is JSON text under {path!r}, inside an envelope. Unpack a file with "
                f"`jq -c {shlex.quote(f'{steps} | fromjson')}`, or dump its topic without "
                "kcat's -J. On Kafka, have the producer write the event itself"
            )
    return None
