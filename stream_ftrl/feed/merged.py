"""The feed that merges the examples that workers have written."""

import numpy as np

from stream_ftrl.batches import Examples, Ints, Records, State
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.feed.log_feed import AnySource, Bounds, Input, LogFeed, Origin
from stream_ftrl.feed.stored_fields import FieldCheck
from stream_ftrl.join import frames
from stream_ftrl.join.merger import Merger
from stream_ftrl.join.stats import JoinStats, Wait
from stream_ftrl.kafka.slots import partition_at


class MergedFeed(LogFeed[AnySource]):
    def __init__(
        self,
        merger: Merger,
        source: AnySource,
        impressions: ImpressionSettings,
        dead_letters: DeadLetters,
        bounds: Bounds | None,
        origin: Origin,
        fields: FieldCheck,
    ) -> None:
        self._merger, self._impressions_topic = merger, impressions.topics
        self._decoder, self.fields = Decoder(impressions), fields
        super().__init__([Input("examples", source, merger.queue)], dead_letters, bounds, origin)

    def _add(self, number: int, records: Records) -> None:
        self.fields.note(records)
        bad, each = records.take(~self._merger.add(records)), self.inputs[number]
        faults = np.full(bad.size, Fault.UNDECODABLE, np.uint8)
        self.dead_letters.note(each.name, records.size - bad.size, bad, faults, each.source.place)

    def _release(self) -> Examples:
        examples = self._merger.release()
        self.fields.check(examples.values)
        return examples._replace(requests=self._decoder.requests(examples.keys, examples.values))

    def _wait(self) -> Wait:
        return self._merger.wait()

    def _times(self, number: int, records: Records) -> tuple[Ints, dict[str, int]]:
        headers, framed = frames.read_headers(records.values)
        examples = framed & (headers["kind"] < frames.MARK)
        return headers["clock"][examples], {"malformed": int((~framed).sum())}

    def _clock(self) -> int:
        return self._merger.clock

    def place(self, partition: int, offset: int) -> str:
        topic, number = partition_at(self._impressions_topic, partition)
        return f"{topic}, partition {number}, offset {offset}"

    def stats(self) -> JoinStats:
        return self._merger.stats().plus(self.inputs[0].left_over)

    def state(self) -> State:
        return self._merger.state()
