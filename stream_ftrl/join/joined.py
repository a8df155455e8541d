"""The feed that joins impressions with clicks, and with confirmations if there are any."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from stream_ftrl.batches import FILTERED, Events, Examples, Ints, Records, Side, State
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.feed import AnySource, Bounds, Input, LogFeed, Origin
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.metrics.outcomes import JoinStats, Wait
from stream_ftrl.sources.schemas.transcoder import Transcoder

# MERGED: From a topic's records, in whatever format, to JSON and what the join needs of it.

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
        parse_errors = np.where(
            events.parse_errors == ParseError.NONE, own.parse_errors, events.parse_errors
        )
        return records, events._replace(requests=own.ids, parse_errors=parse_errors)

    return with_labels


def topic_decoder(settings: Settings, side: Side) -> Decode:
    split, format = json_decoder(settings, side), settings.events(side).format
    if format == "json":
        return split
    transcoder = Transcoder(format, settings.schema_registry)

    def decode(raw: Records) -> tuple[Records, Events]:
        records, parse_errors = transcoder.to_json(raw)
        records, events = split(records)
        if parse_errors.any():
            parse_errors = parse_errors[events.record_rows()]
            np.copyto(events.parse_errors, parse_errors, where=parse_errors != ParseError.NONE)
        return records, events

    return decode


class JoinedFeed(LogFeed[AnySource]):
    def __init__(
        self,
        joiner: Joiner,
        sources: Sequence[AnySource],
        decoders: Sequence[Decode],
        dead_letters: DeadLetters,
        bounds: Bounds | None,
        origin: Origin,
    ) -> None:
        self._joiner, self._decoders = joiner, decoders
        inputs = [Input(side.label, sources[side], joiner.queues[side]) for side in joiner.sides]
        super().__init__(inputs, dead_letters, bounds, origin)

    def _add(self, number: int, records: Records) -> None:
        records, events = self._decoders[number](records)
        new, each = self._joiner.add(Side(number), records, events), self.inputs[number]
        bad = np.flatnonzero(new & (events.parse_errors != 0) & (events.parse_errors != FILTERED))
        valid, place = int(np.count_nonzero(new & (events.parse_errors == 0))), each.source.place
        self.dead_letters.note(each.name, valid, records.take(bad), events.parse_errors[bad], place)

    def _release(self) -> Examples:
        return self._joiner.release()

    def _wait(self) -> Wait:
        return self._joiner.wait()

    def _times(self, number: int, records: Records) -> tuple[Ints, dict[str, int]]:
        _, events = self._decoders[number](records)
        filtered = int(np.count_nonzero(events.parse_errors == FILTERED))
        malformed = int(np.count_nonzero(events.parse_errors)) - filtered
        return events.times[events.parse_errors == 0], {
            "malformed": malformed,
            "filtered": filtered,
        }

    def _watermark(self) -> int:
        return self._joiner.watermark

    def place(self, partition: int, offset: int) -> str:
        return self.inputs[Side.IMPRESSIONS].source.place(partition, offset)

    def stats(self) -> JoinStats:
        return self._joiner.stats().plus(*(each.left_over for each in self.inputs))

    def state(self) -> State:
        slots = {f"{each.name}.slots": each.source.numbers.copy() for each in self.inputs}
        return self._joiner.state() | slots

    def observe_ends(self, ends: Sequence[Ints], asked_at: int, unbroken: bool) -> None:
        if not unbroken:
            self._joiner.forget_ends()
        self._joiner.observe_ends(tuple(ends), asked_at)

    def group_offsets(self) -> list[Ints]:
        """An impression counts once it has its outcome, and any other record once it is read."""
        impressions, *label_events = self.inputs
        read = [each.source.positions.copy() for each in label_events]
        return [impressions.queue.resume_offsets(), *read]
