"""The whole flow. `run`, `train`, `replay`, `fit`, `compare` and `demo` differ only in the feed
that they hand in, and in who observes.

Each stage has a thread, and no result depends on where a batch ends.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

from stream_ftrl.batches import Bytes, State, nest
from stream_ftrl.clock import SYSTEM_CLOCK, Clock
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.feed import Feed
from stream_ftrl.metrics.status import Speedometer, Status
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.trainer.learner import Learner, LearntBatch

Observer: TypeAlias = Callable[[LearntBatch], None]
_IN_FLIGHT = 4


class Pipeline:
    def __init__(
        self,
        feed: Feed,
        learner: Learner,
        observers: Sequence[Observer] = (),
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.feed, self._learner, self._observers = feed, learner, observers
        self._hashing = ThreadPoolExecutor(1, "hasher")
        self._learning = ThreadPoolExecutor(1, "learner")
        self._in_flight: deque[Future[LearntBatch]] = deque()
        self._speedometer = Speedometer(clock)
        if not feed.restored:
            learner.forget_counts()

    @property
    def model(self) -> Model:
        """It may be learning."""
        return self._learner.model

    def step(self) -> bool:
        """Send one batch on its way. False once the feed has ended."""
        examples = self.feed.next()  # read, decode, join and sample
        if examples is not None and examples.size:
            hashed = self._hashing.submit(self._learner.hash, examples)  # features from JSON
            learnt = self._learning.submit(lambda: self._learner.learn(hashed.result()))
            self._in_flight.append(learnt)
        while self._in_flight and (self._in_flight[0].done() or len(self._in_flight) > _IN_FLIGHT):
            self._deliver()
        return examples is not None

    def _deliver(self) -> None:
        batch, feed = self._in_flight.popleft().result(), self.feed
        valid, bad = batch.learnt.size, batch.rejected
        feed.dead_letters.note("examples' features", valid, bad, batch.parse_errors, feed.place)
        for observe in self._observers:  # the gate, a file of predictions, a comparison
            observe(batch)

    def settled(self) -> Learner:
        """The learner, once it has learnt all that the feed has released."""
        while self._in_flight:
            self._deliver()
        return self._learner

    def describe(self, status: Status) -> Status:
        learner = self.settled()
        join, model = learner.with_dropped(self.feed.stats()), learner.model.stats()
        quality, scales = learner.evaluator.recent(), learner.scales()
        status = replace(status, join=join, model=model, quality=quality, scales=scales)
        status = replace(
            status, missing=learner.presence.missing(), half_lives=learner.half_lives()
        )
        shifted = status.weights.shifted if status.weights else ()
        slices = {name: each.recent(shifted) for name, each in learner.slices.items()}
        return self._speedometer.read(replace(status, slices=slices), self.feed.progress)

    def snapshot(
        self, settings: Settings, room: Bytes | None = None
    ) -> tuple[State, CheckpointInfo]:
        """A copy of everything, all of one instant."""
        learner = self.settled()
        stats = learner.model.stats()
        info = CheckpointInfo(
            clock=self.feed.watermark,
            examples=stats.examples,
            features=stats.features,
            settings=settings.without_secrets(),
            inputs=list(self.feed.topics),
            scales=learner.scales(),
            half_lives=learner.half_lives(),
            readings=learner.readings,
            skips=learner.skips,
            forgotten=learner.forgotten,
        )
        return {**learner.state(room), **nest("join", self.feed.state())}, info

    def close(self, keep_learner: bool = True) -> None:
        self._learning.shutdown(cancel_futures=True)
        self._hashing.shutdown()
        self.feed.close()
        if not keep_learner:
            del self._learner
