"""One input of a feed: where its records come from, and how they become events."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from stream_ftrl.batches import Bools, Events, Ints, Records, Side
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.join import frames
from stream_ftrl.kafka.registry import Transcoder

Decode: TypeAlias = Callable[[Records], tuple[Records, Events]]


class Source(Protocol):
    """A file or a topic. Arrays have one element for each partition."""

    name: str
    positions: Ints

    @property
    def exhausted(self) -> Bools: ...

    @property
    def progress(self) -> float | None: ...

    def read(self, patience: float) -> Records:
        """The next batch, for which it waits up to `patience` seconds."""

    def throttle(self, queued: Ints, hungry: Bools) -> None:
        """Hold back the partitions that are far ahead of the others."""

    def place(self, partition: int, offset: int) -> str: ...

    def close(self) -> None: ...


class Input(NamedTuple):
    subject: str
    source: Source
    decode: Decode


def event_input(settings: Settings, side: Side, source: Source, in_kafka: bool) -> Input:
    events = settings.events(side)
    decoder = Decoder(events)
    if events.format == "json" or not in_kafka:
        return Input(side.label, source, lambda records: (records, decoder.decode(records)))
    transcoder = Transcoder(events.format, settings.schema_registry)

    def decode(records: Records) -> tuple[Records, Events]:
        records, failed = transcoder.to_json(records)
        decoded = decoder.decode(records)
        decoded.faults[failed] = Fault.UNDECODABLE
        return records, decoded

    return Input(side.label, source, decode)


def examples_input(source: Source) -> Input:
    def decode(records: Records) -> tuple[Records, Events]:
        headers, framed = frames.read_headers(records.values)
        events = Events.blank(records.size)
        events.times[:], events.faults[~framed] = headers["clock"], Fault.UNDECODABLE
        events.ids[:] = framed & (headers["kind"] < frames.MARK)  # a mark has none
        return records, events

    return Input("examples", source, decode)
