"""Samples the two topics for `check`, and drafts settings for them. It writes nothing."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Events, Ints, Records, Side
from stream_ftrl.check import survey
from stream_ftrl.config.base import HOUR, format_duration
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.feed.decoding import topic_decoder
from stream_ftrl.kafka.inputs import InputTopics, TopicOffsets

LOOK_BACK = 2 * HOUR
_MOST = (100_000, 1_000_000)  # records of each side
_PROFILED = 5000


class TopicSample(NamedTuple):
    topic: str
    partitions: int
    retention: int | None
    records: Records
    """As JSON."""
    events: Events
    """Under the user's settings."""
    fields: dict[str, survey.FieldProfile]
    profiled: int


class Findings(NamedTuple):
    samples: list[TopicSample]
    drafted: Settings
    """The user's settings, with the id and time fields that the samples suggest."""
    matching: survey.Matching


def examine(settings: Settings) -> Findings:
    cluster = InputTopics.connect(settings.client)
    both = [cluster.extent(settings.events(side).topics, stable=True) for side in Side]
    if (newest := cluster.newest_time(both[0])) < 0:
        raise StreamFtrlError(f"the topic {both[0].topic} is empty, so there is nothing to check.")
    since = newest - max(LOOK_BACK, 3 * settings.join.window)
    starts = [cluster.offsets_at(each, since) for each in both]
    samples = [_sample(settings, cluster, side, both[side], starts[side]) for side in Side]

    drafted = settings
    if any(np.count_nonzero(sample.events.faults) > sample.records.size / 2 for sample in samples):
        drafted = _with_guessed_fields(settings, samples)
    shown, clicked = (_decode(drafted, side, samples[side].records) for side in Side)
    whole = (both[0].ends - starts[0]).sum() <= _MOST[0]
    from_start = not both[0].firsts.any() and not starts[0].any()
    return Findings(samples, drafted, survey.match(shown, clicked, bool(whole), from_start))


def draft(findings: Findings) -> dict[str, Any]:
    """Settings as plain data. Client properties are left out: they may hold secrets."""
    settings, fields = findings.drafted, findings.samples[Side.IMPRESSIONS].fields
    events = settings.impressions
    inner = f"{events.features}."
    nested = any(path.startswith(inner) for path in fields)
    features = {
        path.removeprefix(inner): found.kind
        for path, found in fields.items()
        if (
            path.startswith(inner)
            if nested
            else path not in (events.id, events.time, events.request_id)
        )
    }
    tree: dict[str, Any] = {"name": settings.name}
    tree["kafka"] = {"bootstrap.servers": settings.kafka.get("bootstrap.servers")}
    for side in Side:
        tree[side.label] = settings.events(side).model_dump(
            include={"topic", "format", "id", "time"}
        )
    tree["impressions"]["features"] = events.features if nested else WHOLE_EVENT
    tree["features"] = features or {"*": "category"}
    if len(delays := findings.matching.delays):
        tree["join"] = {"window": format_duration(survey.suggest_window(delays))}
    return tree


def _sample(
    settings: Settings, cluster: InputTopics, side: Side, extent: TopicOffsets, starts: Ints
) -> TopicSample:
    """Every partition gives the same share of its records, so all reach about the same time."""
    share = min(_MOST[side] / max((extent.ends - starts).sum(), 1), 1)
    ends = starts + np.ceil((extent.ends - starts) * share).astype(np.int64)
    batches = [Records.none()]
    with closing(cluster.source(extent.topic, len(starts), keys=True, bounded=True)) as source:
        source.add(range(len(starts)), starts, ends)
        while not source.exhausted.all():
            batches.append(source.read(0.1))
    raw = Records.joined(batches)
    records, events = topic_decoder(settings, side)(raw)
    head = records.take(np.argsort(records.timestamps, kind="stable")[:_PROFILED])
    retention = cluster.retention(extent.topic)
    return TopicSample(
        extent.topic, len(starts), retention, records, events, survey.profile(head), head.size
    )


def _with_guessed_fields(settings: Settings, samples: list[TopicSample]) -> Settings:
    shown, clicked = samples
    first, second = (
        survey.guess_time(
            sample.records.take(slice(500)), sample.fields, settings.events(side).time
        )
        for side, sample in zip(Side, samples, strict=True)
    )
    ids = survey.guess_ids(shown.fields, clicked.fields, (first, second))
    sections = {
        side.label: settings.events(side).model_copy(update={"id": ids[side], "time": time})
        for side, time in zip(Side, (first, second), strict=True)
    }
    return settings.model_copy(update=sections)


def _decode(settings: Settings, side: Side, records: Records) -> Events:
    return Decoder(settings.events(side)).decode(records)
