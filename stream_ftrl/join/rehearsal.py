"""Runs the real join on a sample, to its end."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stream_ftrl.batches import Events, Examples, Ints, Records, Side
from stream_ftrl.config.settings import SamplingSettings, Settings
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.inputs import decode_all, json_decoder
from stream_ftrl.join.joiner import Joiner

if TYPE_CHECKING:  # its module reads Avro and Protobuf
    from stream_ftrl.sources.samples import Samples


class Decoded(NamedTuple):
    """A side's sample, with a record for each event, in the order of each partition."""

    records: Records
    events: Events

    @property
    def times(self) -> Ints:
        """Of the valid events."""
        return np.asarray(self.events.times[self.events.parse_errors == 0])


def decode(settings: Settings, samples: "Samples") -> list[Decoded]:
    """Read each side's sample under these settings."""
    sides = []
    for side, sample in zip(settings.sides, samples.sides, strict=True):
        records, events = decode_all(json_decoder(settings, side, scans_all=True), sample.records)
        events.parse_errors[sample.undecodable[events.record_rows()]] = ParseError.UNDECODABLE
        order = np.lexsort((records.offsets, records.partitions))  # stable, for a slate's items
        sides.append(Decoded(records.take(order), Events._make(each[order] for each in events)))
    return sides


class Joined(NamedTuple):
    """What the join makes of a sample, without sampling its negatives."""

    examples: list[Examples]
    evidence: Evidence
    delays: dict[Side, Ints]


def join(settings: Settings, sides: list[Decoded]) -> Joined:
    """Join a sample to its end, as `replay --flush` would."""
    joiner = Joiner(settings.model_copy(update={"sampling": SamplingSettings(negative_rate=1)}))
    for side, queue, (records, events) in zip(settings.sides, joiner.queues, sides, strict=True):
        queue.extend(np.zeros(records.partitions.max(initial=0) + 1, np.int64))
        joiner.add(side, records, events)
        queue.finish(queue.everywhere)
    examples: list[Examples] = []
    delays: dict[Side, list[Ints]] = {side: [] for side in settings.sides[1:]}
    while not examples or joiner.wait().has_more:
        examples.append(joiner.release())
        for side, batches in delays.items():
            batches.append(joiner.delays(side))
    return Joined(examples, joiner.evidence(), {s: np.concatenate(delays[s]) for s in delays})


def examples_of(settings: Settings, samples: "Samples") -> list[Examples]:
    """Return a sample's examples, of which none is skipped for an outage."""
    unguarded = settings.join.model_copy(update={"outage_guard": False})
    settings = settings.model_copy(update={"join": unguarded})
    return join(settings, decode(settings, samples)).examples
