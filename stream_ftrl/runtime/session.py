"""A feed and a learner at work. Hashing and learning each have a thread."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

from stream_ftrl.batches import Examples, State, nest
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.partitions import NEVER
from stream_ftrl.monitoring.status import Status
from stream_ftrl.pipeline import Learner, Lesson
from stream_ftrl.runtime.feed import Feed
from stream_ftrl.snapshot.manifests import Info

Observer: TypeAlias = Callable[[Lesson], None]
_IN_FLIGHT = 4


class Speedometer:
    """Adds speed and time remaining to a status."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int, float]] = deque(maxlen=30)

    def read(self, status: Status, progress: float | None) -> Status:
        now, events = time.monotonic(), sum(status.join.impressions.values()) if status.join else 0
        self._readings.append((now, events, progress or 0))
        then, earlier_events, earlier_progress = self._readings[0]
        gained = (progress or 0) - earlier_progress
        return replace(
            status,
            progress=progress,
            eta_seconds=(1 - progress) * (now - then) / gained if progress and gained > 0 else None,
            events_per_second=(events - earlier_events) / (now - then) if now > then else 0.0,
            heartbeat=now,
        )


class Session:
    def __init__(
        self,
        settings: Settings,
        feed: Feed,
        learner: Learner,
        observers: Sequence[Observer],
    ) -> None:
        self._settings, self._feed, self._observers = settings, feed, observers
        self._learner = learner
        self._hashing = ThreadPoolExecutor(1, "hasher")
        self._learning = ThreadPoolExecutor(1, "learner")
        self._lessons: deque[Future[Lesson]] = deque()
        self._speedometer = Speedometer()
        if not feed.topics.continued:
            learner.forget_counts()

    def learn(self, examples: Examples) -> None:
        if examples.size:
            material = self._hashing.submit(self._learner.prepare, examples)
            lesson = self._learning.submit(lambda: self._learner.learn(material.result()))
            self._lessons.append(lesson)
        while self._lessons and (self._lessons[0].done() or len(self._lessons) > _IN_FLIGHT):
            self._collect()

    def settled(self) -> Learner:
        """The learner, once it has learnt all that the feed has released."""
        while self._lessons:
            self._collect()
        return self._learner

    @property
    def clock(self) -> int | None:
        clock = self._feed.order.clock
        return None if clock == NEVER else clock

    def describe(self, status: Status) -> Status:
        learner = self.settled()
        join, model = learner.amend(self._feed.stats()), learner.model.stats()
        status = replace(status, join=join, model=model, quality=learner.evaluator.recent())
        return self._speedometer.read(status, self._feed.progress)

    def snapshot(self) -> tuple[State, Info]:
        """A copy of everything, all of one instant."""
        learner = self.settled()
        stats = learner.model.stats()
        info = Info(
            clock=self.clock,
            examples=stats.examples,
            features=stats.features,
            settings=self._settings.without_secrets(),
            inputs=self._feed.topics.ids,
            skips=learner.skips,
        )
        return {**learner.state(), **nest("join", self._feed.order.state())}, info

    def close(self) -> None:
        self._learning.shutdown(cancel_futures=True)
        self._hashing.shutdown()
        self._feed.close()

    def _collect(self) -> None:
        lesson = self._lessons.popleft().result()
        subject, source, _ = self._feed.inputs[0]
        place = source.place if subject != "examples" else self._place_of_impression
        sound, bad = lesson.learnt.size, lesson.rejected
        self._feed.rejects.note("examples' features", sound, bad, lesson.faults, place)
        for observe in self._observers:
            observe(lesson)

    def _place_of_impression(self, partition: int, offset: int) -> str:
        return f"{self._settings.impressions.topic}, partition {partition}, offset {offset}"
