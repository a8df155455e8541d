"""Samples of the input topics, and where their events lie."""

import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import confluent_kafka
import numpy as np

from stream_ftrl.batches import NO_REQUEST, Hashes, Ints, Side
from stream_ftrl.config.settings import Settings
from stream_ftrl.feed.decoding import topic_decoder
from stream_ftrl.kafka.inputs import InputTopics, TopicOffsets
from stream_ftrl.kafka.slots import partition_at
from stream_ftrl.kafka.source import TopicSource

_SAMPLED = 128  # a sample has one in so many of its span's records, within these bounds:
_SAMPLE_SIZES = 2048, 131_072
_SAMPLE_SECONDS = 10.0  # a transaction is open meanwhile
_SMALL_FETCHES = {"max.partition.fetch.bytes": 65_536, "queued.max.messages.kbytes": 256}
_PARTITIONERS = "murmur2", "consistent", "fnv1a"  # the defaults of Java, librdkafka and Sarama
_KEYS = 24  # of each partition. With fewer in all, a partitioner might fit by chance.


class Sample(NamedTuple):
    slots: Ints
    ids: Hashes
    requests: Hashes
    """Of confirmations: their label ids."""

    @classmethod
    def joined(cls, parts: Collection["Sample"]) -> "Sample":
        none = cls(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.uint64))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class Sampler:
    """Keeps its client, since making one takes longer than a sample, and may mean a login."""

    def __init__(self, settings: Settings, cluster: InputTopics, side: Side) -> None:
        self._cluster, self._decode = cluster, topic_decoder(settings, side)
        self._events, self._properties = settings.events(side), settings.client | _SMALL_FETCHES
        self._source: TopicSource | None = None
        self.partitioners: frozenset[str] | None = None
        """Those that put the last sample's keys where they are. None if it had too few."""

    def take(self, extent: TopicOffsets, start: int, stop: int) -> Sample | None:
        """The first records of the span, in each partition. None if they cannot be read now."""
        firsts, ends = (self._cluster.offsets_at(extent, t)[extent.slots] for t in (start, stop))
        size = np.clip((ends - firsts).sum() // _SAMPLED, *_SAMPLE_SIZES) // len(firsts) + 1
        if not self._source:
            self._source = TopicSource(self._properties, extent.topic, 1, keys=True, bounded=True)
            self._source.schema_headers = self._events.format != "json"
        source, deadline = self._source, time.monotonic() + _SAMPLE_SECONDS
        source.clear()
        source.add(extent.slots, firsts, np.minimum(ends, firsts + size))
        parts, keyed = [], list[tuple[bytes, int]]()
        while not source.exhausted.all():
            if time.monotonic() > deadline:
                return None
            if (read := source.read(0.05)).size:
                for row in np.flatnonzero(read.offsets < firsts[read.partitions] + _KEYS).tolist():
                    if key := read.keys.item(row):
                        keyed.append((key, int(extent.slots[read.partitions[row]])))
                records, found = self._decode(read)
                sound, slots = found.faults == 0, extent.slots[records.partitions]
                parts.append(Sample(slots[sound], found.ids[sound], found.requests[sound]))
            source.throttle(np.zeros_like(firsts), ~source.exhausted)
        self.partitioners = _fitting(keyed, extent) if len(keyed) >= _KEYS else None
        return Sample.joined(parts)

    def close(self) -> None:
        if self._source:
            self._source.close()


def _fitting(keyed: list[tuple[bytes, int]], extent: TopicOffsets) -> frozenset[str]:
    places = {slot: partition_at(extent.topic, slot) for slot in extent.slots.tolist()}
    counts = Counter(topic for topic, _ in places.values())

    def fits(name: str) -> bool:
        place = getattr(confluent_kafka, name)
        return all(place(key, counts[places[slot][0]]) == places[slot][1] for key, slot in keyed)

    return frozenset(filter(fits, _PARTITIONERS))


def placed(keys: Hashes, slots: Ints, known: Hashes, homes: Ints) -> tuple[int, int]:
    """How many of the keys are known, and how many of those have a home in another slot."""
    order = np.lexsort((homes, known))
    first, after = (np.searchsorted(known[order], keys, side) for side in ("left", "right"))
    found, homes = first < after, homes[order]
    apart = (homes[first[found]] != slots[found]) | (homes[after[found] - 1] != slots[found])
    return int(found.sum()), int(apart.sum())


def crosses_requests(clicks: Sample, shown: Sample) -> bool:
    has = clicks.requests != NO_REQUEST
    return placed(clicks.requests[has], clicks.slots[has], shown.requests, shown.slots)[1] > 0


def relabelled(shown: Sample, confirmations: Sample) -> Sample:
    """The impressions, once under the label id of each of their confirmations."""
    confirmed, order = np.isin(confirmations.ids, shown.ids), np.argsort(shown.ids)
    rows = order[np.searchsorted(shown.ids[order], confirmations.ids[confirmed])]
    return Sample(shown.slots[rows], confirmations.requests[confirmed], shown.requests[rows])
