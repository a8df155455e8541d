"""From a topic's records, in whatever format, to JSON and what the join needs of it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stream_ftrl.batches import Events, Records, Side
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.kafka.registry import Transcoder

Decode: TypeAlias = Callable[[Records], tuple[Records, Events]]


def json_decoder(settings: Settings, side: Side) -> Decode:
    decoder = Decoder(settings.events(side), FeatureSpec.of(settings).needs_positions)
    return lambda records: decoder.split(records, wall_time())


def topic_decoder(settings: Settings, side: Side) -> Decode:
    split, format = json_decoder(settings, side), settings.events(side).format
    if format == "json":
        return split
    transcoder = Transcoder(format, settings.schema_registry)

    def decode(raw: Records) -> tuple[Records, Events]:
        records, failed = transcoder.to_json(raw)
        records, events = split(records)
        rows = np.cumsum(events.items == 0) - 1  # each record has one first item
        events.faults[failed[rows]] = Fault.UNDECODABLE
        return records, events

    return decode
