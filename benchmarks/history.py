"""What history gains and costs: `python -m benchmarks.history [quality] [speed] [size]`."""

import sys
import time

import numpy as np
import pyarrow.parquet

import stream_ftrl
from benchmarks import logs
from benchmarks.common import print_header, print_row, race, scratch, warm_up
from benchmarks.throughput import replay
from stream_ftrl.batches import EXEMPT, Features, LabelledRows
from stream_ftrl.config.base import DAY, HOUR, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import field_id
from stream_ftrl.tools.simulate.traffic import scramble
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.gating import GateState
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.publisher import Publisher
from tests.history.worlds import REGULARS, START, Losses, World
from tests.snapshots.memory_log import MemoryLog

KUAIRAND = logs.AVAZU.parents[1] / "kuairand/log.parquet"
SEEDS = range(3)
RATES = 1, 0.1
MOVING = {
    "items that age fast": World(ageing=0.8),
    "items that age slowly": World(ageing=0.4),
    "moods, in 20 visits of 3 hours and 100 impressions": REGULARS,
    "moods, in 4 visits of 6 hours and 200": World(moods=1.5),
    "moods, in 20 visits of an hour and 40": World(moods=1.5, visit=HOUR, visits=10_000),
    "moods, in one visit of 6 hours and 200": World(moods=1.5, users=2000),
}
STEADY = {
    "neither": World(),
    "neither, with interactions": World(tastes=0.8),
    "neither, 1% clicked": World(click_rate=0.01),
    "neither, users who come once": World(users=100_000, visits=100_000, visit=HOUR),
    "neither, 40,000 rows": World(rows=40_000, days=0.5, items=300, lifetime=30 * DAY),
}
EVENTS = 4_000_000
USERS = 5_000_000
PER_VERSION = 30_000  # examples: 1,000 a second


def quality() -> None:
    """The served loss with the history of the user and the item, against that without."""
    print_header("world", *(f"r = {rate}" for rate in RATES))
    for name, world in (MOVING | STEADY).items():
        tables = [world.table(seed) for seed in SEEDS]
        cells = []
        for rate in RATES:
            losses = [Losses.of(table, rate=rate) for table in tables]
            changes = [each.change for each in losses]
            closed = np.mean([each.gap_closed for each in losses])
            more = f"{closed:.0%} of the gap" if name in MOVING else f"at most {max(changes):+.2%}"
            cells.append(f"{np.mean(changes):+.2%}, {more}")
        print_row(name, *cells)
    table = World(ageing=0.8).table()
    for interval in ("1h", "6h"):
        losses = [Losses.of(table, rate=rate, weights={"interval": interval}) for rate in RATES]
        changes = (f"{each.change:+.2%}" for each in losses)
        print_row(f"items that age fast, with a version every {interval}", *changes)
    if KUAIRAND.exists():
        table = pyarrow.parquet.read_table(KUAIRAND)
        print_row("KuaiRand", *(_on_kuairand(table, rate) for rate in RATES))


def _on_kuairand(table, rate: float) -> str:
    losses = []
    for names in ([], ["user_id", "video_id"]):
        features = {"*": "category"} | {name: {"history": True} for name in names}
        settings = {"name": "kuairand", "features": features, "sampling": {"negative_rate": rate}}
        result = stream_ftrl.fit(settings, table, label="click", time="time")
        losses.append(result.report["served_log_loss"])
    without, own = losses
    return f"{own / without - 1:+.2%}, from {without:.4f} to {own:.4f}"


def speed() -> None:
    """Whole replays of 22 fields, of which the two with the most values have history."""
    warm_up()
    origin, rows = logs.labelled_rows()
    values = {name: {features[name] for _, features in rows} for name in rows[0][1]}
    ids = sorted(values, key=lambda name: len(values[name]))[-2:]
    history = [f"--set=features.{name}.history=true" for name in ids]
    modes = {
        "the defaults": [],
        "`--no-served`": ["--no-served"],
        "the fresh layer": ["--set=fresh.enabled=true"],
        "r = 0.1": ["--set=sampling.negative_rate=0.1"],
    }
    print_header(f"{EVENTS:,} {origin} rows", "without", f"with {' and '.join(ids)}", "ratio")
    with scratch() as directory:
        files = logs.write_streams(rows, EVENTS, directory / "log")
        for mode, flags in modes.items():
            sides = {"without": replay(files, *flags), "with": replay(files, *flags, *history)}
            without, own = race(sides, 5).values()
            print_row(mode, without, own, f"{own.seconds / without.seconds:.2f}")


def size() -> None:
    """The cost of the versions of a model with five million users."""
    print_header("", "memory", "a full version", "the next, a delta")
    for has_history in (False, True):
        settings = build_settings(
            {
                "name": "users",
                "features": {"user": {"history": has_history}},
                # A scale that moves puts its field's weights into a delta, with history or without.
                "model": {"memory_budget": "2GiB", "self_tuning": False},
                "weights": {"gate": {"enabled": False}},
            }
        )
        learner = Learner(settings)
        publisher = Publisher(MemoryLog(), settings, time.perf_counter, QualityGate, GateState())
        for users in np.split(np.arange(USERS), 50):
            _learn(learner, users)
        cells = [_publish(learner, publisher, None)]
        for _ in range(3):
            cursor = learner.model.change_cursor()
            _learn(learner, np.random.default_rng().integers(0, USERS, PER_VERSION))
            delta = _publish(learner, publisher, cursor)
        stats = learner.model.stats()
        name = f"history of {stats.history_values:,}" if has_history else "no history"
        print_row(name, f"{stats.bytes / 1e6:.0f} MB", *cells, delta)


def _learn(learner: Learner, users) -> None:
    """Learn one impression of each user, at a thousand a second."""
    count = len(users)
    ones = np.ones(count, np.float32)
    fields = np.full(count, field_id("user"), np.uint32)
    keys = scramble(users.astype(np.uint64) + 1)
    rows = LabelledRows(
        features=Features(np.arange(count + 1), keys, ones, ones > 0, fields),
        labels=np.random.default_rng().random(count) < 0.2,
        weights=ones,
        watermarks=START + (learner.model.stats().examples + np.arange(count)) * SECOND // 1000,
        requests=np.zeros(count, np.uint64),
        draws=np.full(count, EXEMPT),
    )
    if learner.model.history:
        rows, _ = learner.model.history.follow(rows)
    learner.model.learn(rows)


def _publish(learner: Learner, publisher: Publisher, cursor) -> str:
    started = time.perf_counter()
    weights = learner.weights(since=cursor)
    paused = time.perf_counter() - started
    publisher.offer(weights, START, learner.model.stats().examples, START)
    seconds = time.perf_counter() - started
    megabytes = publisher.served.manifest.size / 1e6
    return f"{megabytes:.1f} MB in {seconds:.2f} s, of which learning pauses for {paused:.2f}"


if __name__ == "__main__":
    for part in (quality, speed, size):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
