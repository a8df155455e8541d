"""What a feed reads, and how the records of each input are decoded.

The core reads JSON events. Avro and Protobuf need a transcoder to be handed in, and workers
describe their topic of examples in the same terms.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from stream_ftrl.batches import Bytes, Events, Records, Side, Span, State
from stream_ftrl.config.events import KEY, TIMESTAMP, as_tuple
from stream_ftrl.config.settings import Properties, Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.arrays import decode_with_arrays
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.gathering import whole
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.feed import Bounds, Input, LogFeed
from stream_ftrl.join.interfaces import Decode, Join, Locate
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.sources.files import FileSource, expand
from stream_ftrl.sources.kafka.source import TopicSource


class Transcoder(Protocol):
    causes: Counter[str]
    """Why records of the last batch were undecodable, and how many for each cause."""

    def to_json(
        self, records: Records, topics: Sequence[str], most_bytes: int | None
    ) -> tuple[Records, Bytes]:
        """Return the records as JSON, and the parse error of each, given each partition's topic."""

    def schema_after(self, events: Events) -> Schema:
        """Return the schema of all valid events so far, given those of the last batch."""


NewTranscoder: TypeAlias = Callable[[str, Properties], Transcoder]
"""Makes a transcoder for a format, given the Schema Registry's properties."""


class InputTopic(NamedTuple):
    """One input of a feed over Kafka."""

    name: str
    """Several topics that are read as one have their names joined by commas."""
    side: Side | None
    new_decoder: Callable[[], Decode]
    needs_keys: bool
    has_schemas: bool = False


class FeedSpec(NamedTuple):
    """The topics that a feed reads, and the join that it puts them into."""

    settings: Settings
    inputs: list[InputTopic]
    new_join: Callable[[Span, State | None, bool], Join]
    """Takes the span to release, a checkpoint's state, and whether `--accept-gap` was given."""
    locate: Locate | None = None


def event_topics(
    settings: Settings, new_transcoder: NewTranscoder, early: bool = False
) -> FeedSpec:
    """Describe the feed that joins impressions, clicks and any confirmations.

    With `early`, its examples have early labels too.
    """
    sides = {side: settings.events(side) for side in settings.sides}
    settings.check_sides_differ(
        [[f"the topic {name}" for name in as_tuple(events.topic)] for events in sides.values()]
    )
    inputs = [
        InputTopic(
            name=events.topics,
            side=side,
            new_decoder=partial(topic_decoder, settings, side, new_transcoder),
            # Outages are judged by whether label events have keys.
            needs_keys=events.uses_key or side is not Side.IMPRESSIONS,
            has_schemas=events.format != "json",
        )
        for side, events in sides.items()
    ]
    return FeedSpec(settings, inputs, lambda span, state, _: Joiner(settings, span, state, early))


def file_feed(
    settings: Settings,
    bounds: Bounds,
    impressions: Sequence[Path],
    clicks: Sequence[Path],
    only_if: Sequence[Path] = (),
    early: bool = False,
) -> LogFeed[FileSource]:
    """Open the feed that joins JSON Lines files, each of which stands for a partition."""
    settings = settings.for_files(only_if_given=bool(only_if))
    for events in map(settings.events, settings.sides):
        if KEY in events.id_parts or events.time == TIMESTAMP:
            raise SettingsError(
                f"files have no {KEY} or {TIMESTAMP}: set `id` and `time` to fields"
            )
    files = [expand(paths) for paths in (impressions, clicks, only_if) if paths]
    settings.check_sides_differ(
        [[str(path.resolve()) for path in paths if path.stat().st_size] for paths in files]
    )
    joiner = Joiner(settings, bounds.span, early=early)
    inputs = []
    for side, paths, queue in zip(settings.sides, files, joiner.queues, strict=True):
        source = FileSource(*paths)
        queue.extend(source.positions)
        inputs.append(Input(side, source, json_decoder(settings, side), queue))
    return LogFeed(joiner, inputs, DeadLetters(settings, copy=False), bounds)


def json_decoder(settings: Settings, side: Side, scans_all: bool = False) -> Decode:
    """Return the decoder of a side's JSON records, each of which is an object or an array.

    Unless it `scans_all`, it may read only an impression's head. Hashing reads the rest.
    """
    stops_early = side is Side.IMPRESSIONS and not scans_all
    decode = partial(decode_with_arrays, _object_decoder(settings, side, stops_early))
    if most_bytes := _most_decoded_bytes(settings, side):
        return lambda raw: decode(raw.first_bytes(most_bytes))
    return decode


def _most_decoded_bytes(settings: Settings, side: Side) -> int | None:
    """Return how much JSON is decoded at a time, if it is slates: an item may have two bytes."""
    return MAX_RECORD_BYTES if side is Side.IMPRESSIONS and settings.impressions.each else None


def decode_all(decode: Decode, raw: Records) -> tuple[Records, Events]:
    """Decode a whole batch, however much it grows, and write out its slates' items."""
    records, events = decode(raw)
    all_records = [whole(records)]
    all_events = [events]
    while events.records < raw.size:
        raw = raw.take(slice(events.records, None))
        records, events = decode(raw)
        all_records.append(whole(records))
        all_events.append(events)
    if len(all_records) == 1:
        return all_records[0], events
    columns = zip(*all_events, strict=True)
    return Records.joined(all_records), Events(*map(np.concatenate, columns))


def _object_decoder(settings: Settings, side: Side, stops_early: bool) -> Decode:
    decoder = Decoder(settings.events(side), FeatureSpec.of(settings).needs_positions, stops_early)
    only_if = settings.only_if
    if side is not Side.ONLY_IF or not (only_if and only_if.label_id):
        return lambda records: decoder.read(records, wall_time())
    label_decoder = Decoder(only_if.model_copy(update={"id": only_if.label_id}))

    def decode_with_label_ids(records: Records) -> tuple[Records, Events]:
        labels = label_decoder.decode(records, wall_time())
        records, events = decoder.read(records, wall_time())
        valid = events.parse_errors == ParseError.NONE
        parse_errors = np.where(valid, labels.parse_errors, events.parse_errors)
        return records, events._replace(requests=labels.ids, parse_errors=parse_errors)

    return decode_with_label_ids


def topic_decoder(settings: Settings, side: Side, new_transcoder: NewTranscoder) -> Decode:
    """Return the decoder of a side's records, in the format that the settings give."""
    decode_json = json_decoder(settings, side)
    format = settings.events(side).format
    if format == "json":
        return decode_json
    transcoder = new_transcoder(format, settings.schema_registry)
    return Transcoding(transcoder, decode_json, side, _most_decoded_bytes(settings, side))


class Transcoding:
    """Decodes Avro or Protobuf by way of JSON, and keeps the schema of valid impressions."""

    def __init__(
        self, transcoder: Transcoder, decode_json: Decode, side: Side, most_bytes: int | None
    ) -> None:
        self.schema: Schema = {}
        self.source: TopicSource | None = None
        """Where the records come from, once that is open. It knows their topics."""
        self._transcoder = transcoder
        self._decode_json = decode_json
        self._side = side
        self._most_bytes = most_bytes

    @property
    def causes(self) -> Counter[str]:
        return self._transcoder.causes

    def __call__(self, raw: Records) -> tuple[Records, Events]:
        topics = self.source.topics if self.source else ()
        records, parse_errors = self._transcoder.to_json(raw, topics, self._most_bytes)
        records, events = self._decode_json(records)
        if parse_errors.any():
            parse_errors = parse_errors[events.record_rows()]
            np.copyto(events.parse_errors, parse_errors, where=parse_errors != ParseError.NONE)
        if self._side is Side.IMPRESSIONS:
            self.schema = self._transcoder.schema_after(events)
        return records, events
