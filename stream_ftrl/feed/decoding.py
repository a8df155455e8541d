"""From a topic's records, in whatever format, to JSON and what the join needs of it."""

from collections.abc import Callable
from typing import TypeAlias

from stream_ftrl.batches import Events, Records, Side
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.kafka.registry import Transcoder

Decode: TypeAlias = Callable[[Records], tuple[Records, Events]]


def json_decoder(settings: Settings, side: Side) -> Decode:
    decoder = Decoder(settings.events(side))
    return lambda records: (records, decoder.decode(records))


def topic_decoder(settings: Settings, side: Side) -> Decode:
    if (format := settings.events(side).format) == "json":
        return json_decoder(settings, side)
    transcoder = Transcoder(format, settings.schema_registry)
    decoder = Decoder(settings.events(side))

    def decode(records: Records) -> tuple[Records, Events]:
        records, failed = transcoder.to_json(records)
        decoded = decoder.decode(records)
        decoded.faults[failed] = Fault.UNDECODABLE
        return records, decoded

    return decode
