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
from stream_ftrl.schemas.transcoder import Transcoder

Decode: TypeAlias = Callable[[Records], tuple[Records, Events]]


def json_decoder(settings: Settings, side: Side) -> Decode:
    decoder = Decoder(settings.events(side), FeatureSpec.of(settings).needs_positions)
    only_if = settings.only_if
    if side is not Side.ONLY_IF or not (only_if and only_if.label_id):
        return lambda records: decoder.split(records, wall_time())
    labels = Decoder(only_if.model_copy(update={"id": only_if.label_id}))

    def with_labels(records: Records) -> tuple[Records, Events]:
        own = labels.decode(records, wall_time())
        records, events = decoder.split(records, wall_time())
        faults = np.where(events.faults == Fault.NONE, own.faults, events.faults)
        return records, events._replace(requests=own.ids, faults=faults)

    return with_labels


def topic_decoder(settings: Settings, side: Side) -> Decode:
    split, format = json_decoder(settings, side), settings.events(side).format
    if format == "json":
        return split
    transcoder = Transcoder(format, settings.schema_registry)

    def decode(raw: Records) -> tuple[Records, Events]:
        records, faults = transcoder.to_json(raw)
        records, events = split(records)
        if faults.any():
            faults = faults[events.record_rows()]
            np.copyto(events.faults, faults, where=faults != Fault.NONE)
        return records, events

    return decode
