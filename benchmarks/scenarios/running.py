"""Runs a world through the live trainer, tick by tick, and scores its impressions as they come."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.scenarios.results import Refusal, Result
from benchmarks.scenarios.streams import MIDNIGHT, records, requests, sent
from benchmarks.scenarios.world import CAMPAIGNS, MOST_RATE, PLATFORMS, ClosedLoop, World
from stream_ftrl import Chooser, Scorer
from stream_ftrl.batches import Blobs, Floats, LabelledRows
from stream_ftrl.config.base import HOUR, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.metrics.status import Status
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.trainer.gate.gate import QualityGate
from tests.trainer.rig import Rig

UNGUARDED = ("join.outage_guard=false", "weights.gate.enabled=false")
"""The settings that turn every guard off."""
_ROW = re.compile(rb'"row":(\d+)')
_EDGE = 5 * SECOND
_MOST_STEPS = 500  # in a tick
_BLOCK = 50  # requests that share one choice, to save time


def run(
    world: World,
    *overrides: str,
    seed: int = 0,
    watch: Callable[["Simulation"], None] | None = None,
) -> Result:
    """Run a world, with `overrides` as `--set` takes them. `watch` is called after each tick."""
    with _captured_log() as log:
        simulation = Simulation(world, overrides, seed, log)
        try:
            for now in world.ticks():
                simulation.advance_to(now)
                if watch:
                    watch(simulation)
            return simulation.result()
        finally:
            simulation.rig.crash()


class Simulation:
    """A world's topics, its trainer, and an ad server that follows the published weights."""

    def __init__(self, world: World, overrides: tuple[str, ...], seed: int, log: list[str]) -> None:
        random = np.random.default_rng(seed)
        self._world = world
        self._log = log
        shown = world.impressions(random)
        self._shown = shown
        self._streams = {
            topic: stream.take(stream.arrivals.argsort(kind="stable"))
            for topic, stream in sent(world, shown, random).items()
        }
        self._clicked = shown.clicked
        # A click after the window makes a right negative, and at its edge the clocks decide.
        self._too_slow = shown.click_times > shown.times + world.window - _EDGE
        self.now = 0

        self._served = np.full(shown.size, np.nan)
        self._learnt = np.zeros(shown.size, np.bool_)
        self._mislabelled = np.zeros(shown.size, np.bool_)
        self._refusals: list[Refusal] = []
        self._holds: list[int] = []
        self._watermarks = [0]
        self._sampled_out = [0]
        """The join's count at each of the watermarks."""

        self._overrides = list(overrides)
        self.rig = Rig(partitions=world.partitions, new_gate=self._new_gate)
        self.rig.clock.time = MIDNIGHT
        self.start()

    def start(self, *overrides: str, **flags: Any) -> None:
        """Start the trainer, with these settings from now on. One that is running is killed."""
        self._overrides += overrides
        self._settings = build_settings(self._world.settings(), self._overrides)
        self.rig.start(settings=self._settings, **flags)
        self._reader = WeightsReader(self.rig.logs[self._settings.topic("weights")])

    def status(self) -> Status:
        """Return the trainer's status. It would show it within half a second."""
        self.rig.trainer._show_status()
        return self.rig.status

    def advance_to(self, now: int) -> None:
        """Serve the impressions up to `now`, and let the trainer read what has arrived by then."""
        self._serve(self.now, now)
        self._deliver(self.now, now)
        self._operate(self.now, now)
        self.now = now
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
            wrong_labels=int(self._mislabelled.sum()),
            refusals=self._refusals,
            holds=self._holds,
            max_hold=self._settings.weights.gate.max_hold,
        )

    def _serve(self, since: int, until: int) -> None:
        first, stop = self._shown.times.searchsorted([since, until])
        published = self._reader.poll()
        if not published or first == stop:
            return
        scorer = Scorer(published.version)
        loop = self._world.closed_loop
        if loop and since >= loop.since:
            self._choose(loop, Chooser({"click": scorer}), first, stop)
        rows = np.arange(first, stop, self._world.slate)
        events = requests(rows, self._shown.times[rows], self._world, self._shown)
        self._served[first:stop] = scorer.predict_batch(events.tolist())

    def _choose(self, loop: ClosedLoop, chooser: Chooser, first: int, stop: int) -> None:
        """Show the chosen campaigns in these rows, in place of the random ones."""
        shown = self._shown
        appeals = np.append(shown.appeals, loop.factor * shown.appeals.max())
        for row in range(first, stop, _BLOCK):
            context = {"platform": PLATFORMS[shown.platforms[row]], "site": f"s{shown.sites[row]}"}
            count = CAMPAIGNS + (shown.times[row] >= loop.launch)
            candidates = [{"features": {"campaign": f"c{number}"}} for number in range(count)]
            [chosen] = chooser.choose({"features": context}, candidates, seed=row).chosen
            block = slice(row, min(row + _BLOCK, stop))
            shown.rates[block] *= appeals[chosen] / appeals[shown.campaigns[block]]
            shown.campaigns[block] = chosen
        shown.rates.clip(max=MOST_RATE, out=shown.rates)
        self._clicked = shown.clicked

    def _deliver(self, since: int, until: int) -> None:
        for topic, stream in self._streams.items():
            arrived = stream.take(np.arange(*stream.arrivals.searchsorted([since, until])))
            if topic == "clicks" and self._world.closed_loop:
                arrived = arrived.take(self._clicked[arrived.rows])
            if len(arrived.rows):
                self.rig.cluster.write(topic, records(topic, arrived, self._world, self._shown))

    def _operate(self, since: int, until: int) -> None:
        """Do to the trainer what the world has for this tick."""

        def is_due(times: Sequence[int]) -> bool:
            return any(since <= time < until for time in times)

        world = self._world
        if is_due(world.restarts):
            self.rig.trainer.stop()
        if is_due(world.restarts) or is_due(world.kills):
            self.start()
        if is_due(world.accepts):
            self.rig.ask("accept")

    def _train(self) -> None:
        self.rig.turn(2)  # one step reads, and the next joins
        if self._world.tick >= HOUR and not self.rig.trainer.session.follower.caught_up:
            # It takes a second look to find sparse partitions idle, and the next tick is far off.
            self.rig.clock.time += self._settings.join.idle_timeout
            self.rig.turn()
        for _ in range(_MOST_STEPS):
            if self.rig.trainer.session.feed.starved:
                return
            self.rig.turn(1)
        raise RuntimeError(f"in {self._world.name}, the trainer does not catch up")

    def _take_notes(self) -> None:
        stats = self.rig.outputs.publisher.stats()
        if stats.shifted or stats.refusal == "label_shift":
            self._holds.append(self.now)
        if reason := stats.refusal:
            refusals = (line for line in reversed(self._log) if f"back ({reason})" in line)
            message = next(refusals, "")
            self._refusals.append(Refusal(self.now, reason, message))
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
        clicked = self._clicked[rows]
        self._mislabelled[rows] = (learnt.labels != clicked) & ~(clicked & self._too_slow[rows])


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
