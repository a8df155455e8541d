"""Feeds logs of plain events to a joiner, as a reader would."""

import numpy as np

from stream_ftrl.batches import ALL_TIME, Blobs, Events, Records, Side
from stream_ftrl.config.join import JoinSettings, SamplingSettings
from stream_ftrl.join.joiner import Joiner

WINDOW, GRACE = 200, 100


class Driver:
    def __init__(
        self,
        impressions,
        clicks,
        rate=1.0,
        guard=True,
        span=ALL_TIME,
        starts=None,
        keyed=True,
        times=(WINDOW, GRACE),
    ):
        self.logs, self.span, self.keyed = (impressions, clicks), span, keyed
        join = JoinSettings(window=f"{times[0]}ms", grace=f"{times[1]}ms", outage_guard=guard)
        self.settings = join, SamplingSettings(negative_rate=rate)
        self.joiner = Joiner(*self.settings, span)
        self.examples = []
        self._open(starts or [[0] * len(log) for log in self.logs])

    def restart(self):
        self.joiner = Joiner(*self.settings, self.span, self.joiner.state())
        self._open([[], []])

    def read(self, side, partition, most=10**9):
        first = self.positions[side][partition]
        events = self.logs[side][partition][first : first + most]
        offsets = np.arange(first, first + len(events))
        values = Blobs.of([b"%d/%d" % (partition, offset) for offset in offsets])
        keys = values if self.keyed or side is Side.IMPRESSIONS else Blobs.blank(len(events))
        records = Records(np.full_like(offsets, partition), offsets, offsets, keys, values)
        kinds = {"id": np.uint64, "request": np.uint64, "time": np.int64, "malformed": np.uint8}
        columns = [np.array([getattr(e, name) for e in events], kinds[name]) for name in kinds]
        self.joiner.add(side, records, Events(*columns, np.zeros_like(offsets)))
        self.positions[side][partition] += len(events)

    def read_all(self):
        for side in Side:
            for partition in range(len(self.logs[side])):
                self.read(side, partition)
        return self.release()

    def unread(self):
        return [
            (side, partition)
            for side in Side
            for partition, events in enumerate(self.logs[side])
            if self.positions[side][partition] < len(events)
        ]

    def probe(self, wall_time):
        ends = tuple(np.array([len(events) for events in log]) for log in self.logs)
        self.joiner.observe_ends(ends, wall_time)

    def believe(self):
        """As a replay does at the end of its input."""
        for queue in self.joiner.queues:
            queue.believe(np.ones(len(queue.table), bool), ALL_TIME.stop)
        return self

    def flush(self):
        """Finish the partitions that are read to their end."""
        for side, log in zip(Side, self.logs, strict=True):
            self.joiner.queues[side].finish(np.array(self.positions[side]) == [len(p) for p in log])
        return self.release()

    def release(self):
        out = self.joiner.release()
        for row in range(out.size):
            place = int(out.partitions[row]), int(out.offsets[row])
            assert out.values.item(row) == out.keys.item(row) == b"%d/%d" % place
            self.examples.append((*place, bool(out.labels[row]), round(float(out.weights[row]), 4)))
        return self

    def counts(self):
        return {name: count for name, count in self.joiner.stats().impressions.items() if count}

    def _open(self, starts):
        for side in Side:
            self.joiner.queues[side].extend(np.array(starts[side], np.int64))
        self.positions = [self.joiner.queues[side].resume_offsets().tolist() for side in Side]


def as_examples(results):
    """The oracle's results as `Driver.examples` has them."""
    return [
        (shown.partition, shown.offset, outcome == "positive", round(weight, 4))
        for shown, outcome, weight in results
        if outcome in ("positive", "negative")
    ]
