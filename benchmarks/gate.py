"""A simulated day before the default gate: launches, ageing items, a drift, a flood and kills."""

import time

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model.model import Model
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import TrafficProfile, WeightsReader
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.gate.checks import ServedVersion
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.gate.recent_examples import RecentExamples
from stream_ftrl.trainer.gate.slices import watch_slices
from stream_ftrl.trainer.gating import GateState
from stream_ftrl.trainer.publisher import Publisher
from tests.snapshots.memory_log import MemoryLog
from tests.traffic import Traffic

RATE, STEP = 20, 2 * MINUTE  # events a second, and the time between versions
AN_HOUR = RATE * 3600
LAUNCHES = {n * 2 * AN_HOUR: factor for n, factor in enumerate([1, 4, 0.3, 8, 2, 0.2, 5, 1, 3, 6])}
FLOOD, KILLS = range(16 * HOUR, 18 * HOUR), range(16 * HOUR + 10 * MINUTE, 19 * HOUR, HOUR)


def main() -> None:
    settings = build_settings({"name": "day", "features": {"*": "category"}})
    traffic = Traffic(
        10,
        click_rate=0.03,
        events_per_second=RATE,
        launches=LAUNCHES,
        item_lifetime=3 * AN_HOUR,
        id_lifetime=6 * AN_HOUR,
        drift_at=9 * AN_HOUR,
    )
    log, model, random = MemoryLog(), Model(settings.model), np.random.default_rng(0)
    publisher, reader = (
        Publisher(log, settings, time.monotonic, QualityGate, GateState()),
        WeightsReader(log),
    )
    since, holds, refused, served_over_true, flooded = {}, [], 0, [], None
    for now in range(0, 24 * HOUR, STEP):
        if now in KILLS:
            publisher = Publisher(log, settings, time.monotonic, QualityGate, GateState())
        batch = traffic.next(RATE * STEP // 1000)
        rows, own = batch.rows(), batch.of_launch(0)
        if now == 0:
            flooded = int(rows.features.take(np.flatnonzero(own)).keys[-1])
        if now in FLOOD:
            rows = rows._replace(labels=rows.labels | own & (random.random(batch.size) < 0.3))
        if now >= FLOOD.start:
            served = Predictor(reader.poll().version.weights).predict(rows.features)
            served_over_true.append(served[own].sum() / batch.probabilities[own].sum())
        publisher.gate.observe(Blobs.blank(batch.size), rows, model.learn(rows))
        publisher.offer(model.weights(), now, model.stats().examples, now)
        stats = publisher.stats()
        refused += stats.refusal is not None
        since = {key: since.get(key, now) for key in stats.shifted}
        holds += [(key, now + STEP - start) for key, start in since.items()]
    valid = [(key, length) for key, length in holds if key != flooded]
    longest = max((length for _, length in valid), default=0) / settings.join.window
    print(f"Sound slices held: {len(dict(valid))}, for at most {longest:.1f} windows.")
    print(f"Versions refused: {refused} of {24 * HOUR // STEP}.")
    print(f"The flood was held for {dict(holds).get(flooded, 0) / HOUR:.1f} hours.")
    print(f"Its campaign was served at up to {max(served_over_true):.2f} times its true rate.")
    print(f"Watching 40 fields takes {seconds_to_watch():.2f} s of CPU for each version.")


def seconds_to_watch() -> float:
    """At 1% clicked, where the gate keeps 100,000 examples."""
    evidence, model = RecentExamples(1), Model(ModelSettings())
    for batch in Traffic(40, click_rate=0.01).batches(120_000, drain=False):
        evidence.add(rows := batch.rows(), rows.features, model.learn(rows))
    predictor, batches = Predictor(SortedWeights.of(model.weights())), evidence.batches()
    past = watch_slices(predictor, None, batches, 0, MINUTE).past
    served = ServedVersion(predictor, TrafficProfile(past=past), evidence.seen, True, True)
    started = time.process_time()
    watch_slices(predictor, served, batches, 0, MINUTE)
    return time.process_time() - started


if __name__ == "__main__":
    main()
