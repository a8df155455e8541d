"""Runs a world through the live trainer, tick by tick, and scores its impressions as they come."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.scenarios.results import Refusal, Result
from benchmarks.scenarios.streams import MIDNIGHT, records, requests, sent
from benchmarks.scenarios.world import World
from stream_ftrl import Scorer
from stream_ftrl.batches import Blobs, Floats, LabelledRows
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.trainer.gate.gate import QualityGate
from tests.trainer.rig import Rig

_ROW = re.compile(rb'"row":(\d+)')
_EDGE = 5 * SECOND
_MOST_STEPS = 500  # in a tick


def run(world: World, *overrides: str, seed: int = 0) -> Result:
    """Run a world, with `overrides` as `--set` takes them."""
    with _captured_log() as log:
        simulation = _Simulation(world, overrides, seed, log)
        try:
            for now in range(world.tick, world.duration + 1, world.tick):
                simulation.advance_to(now)
            return simulation.result()
        finally:
            simulation.rig.crash()


class _Simulation:
    """A world's topics, its trainer, and an ad server that follows the published weights."""

    def __init__(self, world: World, overrides: tuple[str, ...], seed: int, log: list[str]) -> None:
        random = np.random.default_rng(seed)
        self._world = world
        self._log = log
        shown = world.impressions(random)
        self._shown = shown
        self._records = {
            topic: records(topic, stream, world, shown)
            for topic, stream in sent(world, shown, random).items()
        }
        firsts = np.flatnonzero(shown.positions == 0)
        self._requests = requests(firsts, shown.times[firsts], world, shown)
        self._clicked = shown.clicked
        # A click after the window makes a right negative, and at its edge the clocks decide.
        self._too_slow = self._clicked & (shown.click_times > shown.times + world.window - _EDGE)
        self._now = 0

        self._served = np.full(shown.size, np.nan)
        self._learnt = np.zeros(shown.size, np.bool_)
        self._wrong_labels = 0
        self._refusals: list[Refusal] = []
        self._watermarks = [0]
        self._sampled_out = [0]
        """The join's count at each of the watermarks."""

        self._settings = build_settings(world.settings(), overrides)
        self.rig = Rig(partitions=world.partitions, new_gate=self._new_gate)
        self.rig.clock.time = MIDNIGHT
        self.rig.start(settings=self._settings)
        self._reader = WeightsReader(self.rig.logs[self._settings.topic("weights")])

    def advance_to(self, now: int) -> None:
        """Serve the impressions up to `now`, and let the trainer read what has arrived by then."""
        self._serve(self._now, now)
        self._deliver(self._now, now)
        self._now = now
        self.rig.clock.time = MIDNIGHT + now
        self._train()
        self._take_notes()

    def result(self) -> Result:
        self.rig.trainer.session.pipeline.settled()
        world = self._world
        # An idle partition is a grace behind, and it takes ticks to find that it is idle.
        slack = 2 * self._settings.join.grace + 3 * world.tick
        due_until = world.duration - self._settings.lag - slack
        due = self._shown.seen & (self._shown.times < due_until)
        sampled_out = np.interp(due_until, self._watermarks, self._sampled_out)
        return Result(
            world=world,
            shown=self._shown,
            served=self._served,
            learnt=min((self._learnt[due].sum() + sampled_out) / due.sum(), 1.0),
            wrong_labels=self._wrong_labels,
            refusals=self._refusals,
            log=self._log,
        )

    def _serve(self, since: int, until: int) -> None:
        first, stop = self._shown.times.searchsorted([since, until])
        published = self._reader.poll()
        if published and first < stop:
            slate = self._world.slate
            events = self._requests[first // slate : stop // slate].tolist()
            self._served[first:stop] = Scorer(published.version).predict_batch(events)

    def _deliver(self, since: int, until: int) -> None:
        for topic, messages in self._records.items():
            arrived = slice(*messages.times.searchsorted([MIDNIGHT + since, MIDNIGHT + until]))
            self.rig.cluster.write(topic, Messages(*(column[arrived] for column in messages)))

    def _train(self) -> None:
        self.rig.turn(2)  # one step reads, and the next joins
        for _ in range(_MOST_STEPS):
            if self.rig.trainer.session.feed.starved:
                return
            self.rig.turn(1)
        raise RuntimeError(f"in {self._world.name}, the trainer does not catch up")

    def _take_notes(self) -> None:
        if reason := self.rig.outputs.publisher.stats().refusal:
            message = next(line for line in reversed(self._log) if f"({reason})" in line)
            self._refusals.append(Refusal(self._now, reason, message))
        feed = self.rig.trainer.session.feed
        if feed.watermark is not None:
            self._watermarks.append(feed.watermark - MIDNIGHT)
            self._sampled_out.append(feed.stats().impressions["sampled_out"])

    def _new_gate(self, *arguments: Any) -> QualityGate:
        """Return the real gate, tapped: it is shown every example that is learnt."""
        compare = self._compare_with_truth

        class TappedGate(QualityGate):
            def observe(self, events: Blobs, rows: LabelledRows, predictions: Floats) -> None:
                compare(events, rows)
                super().observe(events, rows, predictions)

        return TappedGate(*arguments)

    def _compare_with_truth(self, events: Blobs, learnt: LabelledRows) -> None:
        text = events.data.data
        rows = [int(_ROW.search(text, start)[1]) for start in events.starts.tolist()]
        self._learnt[rows] = True
        wrong = (learnt.labels != self._clicked[rows]) & ~self._too_slow[rows]
        self._wrong_labels += int(wrong.sum())


@contextmanager
def _captured_log() -> Iterator[list[str]]:
    """Collect the trainer's messages in a list, and print none."""
    lines: list[str] = []

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage())

    logger = logging.getLogger("stream_ftrl")
    handler = Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
