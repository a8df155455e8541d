"""Feeds logs of plain events to a joiner, as a reader would."""

from itertools import compress

import numpy as np

from stream_ftrl.batches import ALL_TIME, Blobs, Events, Records, Side
from stream_ftrl.config.loading import build_settings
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
        confirmations=None,
        only_if=None,
        early=None,
    ):
        """A confirmation's `request` is its label id, if `only_if` has one.

        `early` is the window and the grace of the labels in `early_examples`.
        """
        fresh = {"window": f"{early[0]}ms", "grace": f"{early[1]}ms"} if early else {}
        self.logs = (impressions, clicks, confirmations)[: 2 if confirmations is None else 3]
        self.span, self.keyed = span, keyed
        self.settings = build_settings(
            {
                "name": "join",
                "features": {"*": "category"},
                "join": {
                    "window": f"{times[0]}ms",
                    "grace": f"{times[1]}ms",
                    "outage_guard": guard,
                },
                "fresh": fresh,
                "sampling": {"negative_rate": rate},
                "only_if": None if confirmations is None else only_if or {},
            }
        )
        self.sides, self.early = self.settings.sides, bool(early)
        self.joiner = Joiner(self.settings, span, early=self.early)
        self.examples, self.early_examples = [], []
        self._open(starts or [[0] * len(log) for log in self.logs])

    def restart(self):
        self.joiner = Joiner(self.settings, self.span, self.joiner.state(), self.early)
        self._open([[] for _ in self.sides])

    def read(self, side, partition, most=10**9):
        first = self.positions[side][partition]
        events = self.logs[side][partition][first : first + most]
        offsets = np.arange(first, first + len(events))
        values = Blobs.of([b"%d/%d" % (partition, offset) for offset in offsets.tolist()])
        keys = values if self.keyed or side is Side.IMPRESSIONS else Blobs.blank(len(events))
        records = Records(np.full_like(offsets, partition), offsets, offsets, keys, values)
        kinds = {"id": np.uint64, "request": np.uint64, "time": np.int64, "malformed": np.uint8}
        columns = [np.array([getattr(e, name) for e in events], kinds[name]) for name in kinds]
        self.joiner.add(side, records, Events(*columns, np.zeros_like(offsets)))
        self.positions[side][partition] += len(events)

    def read_all(self):
        for side in self.sides:
            for partition in range(len(self.logs[side])):
                self.read(side, partition)
        return self.release()

    def unread(self):
        return [
            (side, partition)
            for side in self.sides
            for partition, events in enumerate(self.logs[side])
            if self.positions[side][partition] < len(events)
        ]

    def observe_ends(self, wall_time):
        ends = tuple(np.array([len(events) for events in log]) for log in self.logs)
        self.joiner.observe_ends(ends, wall_time)

    def believe(self):
        """As a replay does at the end of its input."""
        for queue in self.joiner.queues:
            queue.believe(np.ones(len(queue.table), bool), ALL_TIME.stop)
        return self

    def flush(self):
        """Finish the partitions that are read to their end."""
        for side, log in zip(self.sides, self.logs, strict=True):
            self.joiner.queues[side].finish(np.array(self.positions[side]) == [len(p) for p in log])
        return self.release()

    def release(self):
        out = self.joiner.release()
        sources = list(zip(out.partitions.tolist(), out.offsets.tolist(), strict=True))
        assert _texts(out.values) == _texts(out.keys) == [b"%d/%d" % each for each in sources]
        self.examples += _examples(sources, out.labels, out.weights)
        if out.early:
            early = _examples(sources, out.early.labels, out.early.weights)
            self.early_examples += compress(early, out.early.weights.tolist())
        return self

    def counts(self):
        return {name: count for name, count in self.joiner.stats().impressions.items() if count}

    def _open(self, starts):
        for side in self.sides:
            self.joiner.queues[side].extend(np.array(starts[side], np.int64))
        self.positions = [self.joiner.queues[side].resume_offsets().tolist() for side in self.sides]


def _texts(blobs):
    data = blobs.data.data
    bounds = zip(blobs.starts.tolist(), blobs.ends.tolist(), strict=True)
    return [data[start:end].tobytes() for start, end in bounds]


def _examples(sources, labels, weights):
    rounded = {weight: round(weight, 4) for weight in set(weights.tolist())}
    rows = zip(sources, labels.tolist(), weights.tolist(), strict=True)
    return [(*source, bool(label), rounded[weight]) for source, label, weight in rows]


def as_examples(results):
    """The oracle's results as `Driver.examples` has them."""
    return [
        (shown.partition, shown.offset, outcome == "positive", round(weight, 4))
        for shown, outcome, weight in results
        if outcome in ("positive", "negative")
    ]


def logs_of(widths, records):
    logs = [[[] for _ in range(width)] for width in widths]
    for _, side, partition, event in records:
        logs[side][partition].append(event)
    return logs


def read_at_random(driver, rng):
    while unread := driver.unread():
        driver.read(*rng.choice(unread), rng.choice([1, 3, 40, 500]))
        if rng.random() < 0.6:
            driver.release()
        if rng.random() < 0.03:
            driver.restart()
