"""The live trainer with everything around it in memory, and a clock that the test drives."""

import zlib
from collections import defaultdict

import msgspec
import numpy as np

from stream_ftrl import Scorer
from stream_ftrl.batches import NO_TIMESTAMP, Blobs, Records
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import FencedError
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.manifests import Request
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.sources.kafka.source import TopicSource
from stream_ftrl.sources.kafka.topics import TopicOffsets
from stream_ftrl.sources.kafka.watch import TopicsReading
from stream_ftrl.trainer.assembly import live_feeds, with_optional_parts
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.loop import Trainer
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.session import Dependencies
from stream_ftrl.trainer.start import Start, preflight
from tests.snapshots.memory_log import MemoryLog
from tests.traffic import Traffic

START = 1_700_000_000_000
SETTINGS = {
    "name": "m",
    "features": {"*": "category"},
    "join": {"window": "20s", "grace": "10s", "idle_timeout": "1s"},
    "checkpoints": {"interval": "1m", "keep": {"recent": 100}},
    "weights": {"interval": "10s"},
    "model": {"memory_budget": "64MiB"},
}


def partition_of(key, partitions):
    return zlib.crc32(key) % partitions


class ManualClock:
    def __init__(self):
        self.time = START

    def now(self):
        return self.time

    def monotonic(self):
        return self.time / SECOND


class MemorySource(TopicSource):
    def __init__(self, name, partitions, bounded):
        self.name, self._partitions, self._bounded, self.goals = name, partitions, bounded, None
        self.slots, self.positions, self.ends, self._starts = np.zeros((4, 0), np.int64)
        self._reading, self.committed, self._last_read = np.zeros(0, bool), None, self.ends

    def read(self, _timeout):
        rows, places, offsets = [], [], []
        for place in np.flatnonzero(self._reading).tolist():
            first = int(self.positions[place])
            found = self._partitions[self.slots[place]][first : first + 4096]
            rows += found
            places.append(np.full(len(found), place))
            offsets.append(np.arange(first, first + len(found)))
            self.positions[place] += len(found)
        if not rows:
            return Records.none()
        times, keys, values = ([row[column] for row in rows] for column in range(3))
        numbers = np.concatenate(places), np.concatenate(offsets), np.array(times)
        return Records(*numbers, Blobs.of(keys), Blobs.of(values))

    def _read_only(self, wanted):
        self._reading = wanted

    def commit(self, offsets):
        self.committed = offsets

    def close(self):
        self._reading[:] = False


class MemoryTopics:
    """What `InputTopics` and `TopicWatch` say of a cluster."""

    connected = True

    def __init__(self, clock, partitions):
        self._clock = clock
        self.topics = defaultdict(lambda: [[] for _ in range(partitions)])

    def write(self, topic, messages):
        partitions = self.topics[topic]
        for key, value, time in zip(*messages[:2], messages.times.tolist(), strict=True):
            partitions[partition_of(key, len(partitions))].append((time, key, value))

    def extent(self, topic, _stable=False):
        ends = np.array(list(map(len, self.topics[topic])))
        return TopicOffsets(topic, None, np.zeros_like(ends), ends, np.arange(len(ends)))

    def offsets_at(self, extent, since):
        return np.array(
            [
                next((at for at, record in enumerate(each) if record[0] >= since), len(each))
                for each in self.topics[extent.topic]
            ]
        )

    def oldest_times(self, extent):
        return np.array([p[0][0] if p else NO_TIMESTAMP for p in self.topics[extent.topic]])

    def newest_time(self, extent):
        return max(max(p)[0] if p else NO_TIMESTAMP for p in self.topics[extent.topic])

    def source(self, topic, _partitions, _keys, bounded):
        return MemorySource(topic, self.topics[topic], bounded)

    def watch(self, topics, _idle_timeout):
        self._watched = [name for name, _ in topics]
        return self

    def latest(self):
        return TopicsReading(self._clock.now(), 0, list(map(self.extent, self._watched)), None)

    def close(self):
        """All watches are this one object, so it goes on."""


class MemoryWriter:
    def __init__(self, logs, claims):
        self.log, self._claims = logs.__getitem__, claims
        claims.append(self)

    def replaced(self):
        return []

    def verify(self):
        if self._claims[-1] is not self:
            raise FencedError("fenced")

    def close(self):
        self.log = None


class Rig:
    def __init__(self, *overrides, partitions=2, new_gate=QualityGate, **traffic):
        self.new_gate = new_gate
        self.clock, self.overrides = ManualClock(), list(overrides)
        self.cluster = MemoryTopics(self.clock, partitions)
        self.logs, self.claims, self.trainer = defaultdict(MemoryLog), [], None
        self.settings = build_settings(SETTINGS, overrides)
        self.traffic = Traffic(6, **{"window": self.settings.join.window, **traffic})

    def start(self, *overrides, settings=None, **start):
        """A trainer that is running dies without a word, as in a crash."""
        settings = settings or build_settings(SETTINGS, [*self.overrides, *overrides])
        feeds = live_feeds(settings, self.cluster)
        holder = StatusHolder(settings, "run", clock=self.clock)
        logs = [self.logs[settings.topic(kind)] for kind in ("checkpoints", "weights")]
        loaded = preflight(settings, Start(**start), feeds, *logs, lambda: False)
        self.crash()
        self.settings, self.holder = settings, holder
        writer = MemoryWriter(self.logs, self.claims)
        self.outputs = Outputs(settings, writer, self.clock, self.new_gate)
        core = Dependencies(feeds, self.cluster.watch, self.outputs, holder, self.clock)
        dependencies = with_optional_parts(core, settings, published=logs[1])
        self.trainer = Trainer(settings, Start(**start), dependencies, loaded)
        return self

    def crash(self):
        if self.trainer:
            self.trainer.close()
            self.outputs.close()
        self.trainer = None

    def run(self, seconds, send=None, tick=None):
        """Let traffic happen. `send(batch)` gives the impressions and clicks that are written.

        The trainer gets a turn every `tick` seconds, and a turn costs far more than its events.
        By default there is one for each version, or more for the fresh layer's short window.
        """
        tick = tick or (2 if self.settings.fresh.enabled else 10)
        for done in range(0, seconds, tick):
            length = min(tick, seconds - done)
            self.clock.time += length * SECOND
            if self.traffic:
                batch = self.traffic.next(round(length * self.traffic.events_per_second))
                both = send(batch) if send else (batch.impressions, batch.clicks)
                for topic, messages in zip(("impressions", "clicks"), both, strict=True):
                    self.cluster.write(topic, messages)
            self.turn()
        return self

    def turn(self, steps=4):
        for _ in range(steps if self.trainer else 0):
            self.trainer.step()
            self.outputs.checkpointing.wait()
            self.outputs.publishing.wait()

    def ask(self, action, *details, **options):
        """Returns why the request was refused, if it was."""
        log = self.logs[self.settings.topic("checkpoints")]
        request = msgspec.json.encode(Request(action, *details, **options))
        [offset] = log.append([(b"request/%d" % log.bounds()[1], request)])
        self.clock.time += SECOND
        self.turn()
        assert self.checkpoint.info.requests_done > offset
        return self.checkpoint.info.refusals.get(offset)

    @property
    def status(self):
        return self.holder.status

    @property
    def checkpoint(self):
        return Checkpoints(self.logs[self.settings.topic("checkpoints")]).newest

    @property
    def scorer(self):
        published = WeightsReader(self.logs[self.settings.topic("weights")]).poll()
        return published and Scorer(published.version)
