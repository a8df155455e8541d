"""The feed that joins impressions with clicks, and with confirmations if there are any."""

from collections.abc import Sequence

import numpy as np

from stream_ftrl.batches import FILTERED, Examples, Ints, Records, Side, State
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.feed.decoding import Decode
from stream_ftrl.feed.log_feed import AnySource, Bounds, Input, LogFeed, Origin
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.stats import JoinStats, Wait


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
        bad = np.flatnonzero(new & (events.faults != 0) & (events.faults != FILTERED))
        sound, place = int(np.count_nonzero(new & (events.faults == 0))), each.source.place
        self.dead_letters.note(each.name, sound, records.take(bad), events.faults[bad], place)

    def _release(self) -> Examples:
        return self._joiner.release()

    def _wait(self) -> Wait:
        return self._joiner.wait()

    def _times(self, number: int, records: Records) -> tuple[Ints, dict[str, int]]:
        _, events = self._decoders[number](records)
        filtered = int(np.count_nonzero(events.faults == FILTERED))
        malformed = int(np.count_nonzero(events.faults)) - filtered
        return events.times[events.faults == 0], {"malformed": malformed, "filtered": filtered}

    def _clock(self) -> int:
        return self._joiner.clock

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
        impressions, *reactions = self.inputs
        read = [each.source.positions.copy() for each in reactions]
        return [impressions.queue.resume_offsets(), *read]
