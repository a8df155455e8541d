"""How fresh a Scorer is, what deltas save, and how fast it predicts. Simulated traffic."""

import json
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.common import deployed, kafka
from stream_ftrl import Scorer
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.model.model import Model
from stream_ftrl.trainer import operations
from tests.brokers.base import Broker
from tests.traffic import Traffic

BACKLOG, STEP = 1_000_000, 2000


def freshness(broker: Broker, encoding: str) -> None:
    """Timed from before the trainer can have learnt an example: from the write that frees it."""
    with deployed(broker) as deployment:
        deployment.configure(weights={"interval": "1s", "encoding": encoding})
        traffic, rng, delays = Traffic(), np.random.default_rng(0), []
        deployment.write(traffic.batches(BACKLOG, drain=False))
        trainer = deployment.start().reaches("holding")
        with Scorer.follow(f"{deployment.name}.weights", broker.properties) as scorer:
            for _ in range(15):
                time.sleep(1.5 + rng.random())
                version = scorer.version
                deployment.write(traffic.batches(STEP, drain=False))
                started = time.perf_counter()
                while scorer.version == version:
                    time.sleep(0.005)
                delays.append(time.perf_counter() - started)
            trainer.stop()
            versions = operations.list_weights(deployment.settings)
            full, delta = (
                statistics.median(v["bytes"] for v in versions if v["kind"] == k)
                for k in ("full", "delta")
            )
            print(
                f"{encoding}: in use after {statistics.median(delays):.2f} s (at most "
                f"{max(delays):.2f} s). A full version has {full:,.0f} bytes, and the delta of "
                f"{STEP:,} events {delta:,.0f} ({delta / full:.1%})."
            )
            if encoding == "float32":
                speed(scorer, deployment.settings, traffic)


def speed(scorer: Scorer, settings: Settings, traffic: Traffic) -> None:
    """Training is its stages on one thread, with no reading and no join."""
    model, hasher, decoder = (
        Model(settings.model),
        Hasher(FeatureSpec.of(settings)),
        Decoder(settings.impressions),
    )
    costs = []
    for batch in traffic.batches(BACKLOG, drain=False):
        texts, records = batch.impressions.values, batch.impressions.records()
        dicts, rows = list(map(json.loads, texts[:200])), batch.rows()

        def train(rows=rows, records=records) -> None:
            decoder.decode(records, wall_time())
            model.learn(rows._replace(features=hasher.hash(records.values)[0]))

        costs.append(
            [
                microseconds(train) / batch.size,
                microseconds(scorer.predict_batch, texts) / batch.size,
                statistics.median(microseconds(scorer.predict, event) for event in dicts),
            ]
        )
    training, batched, single = np.median(costs[len(costs) // 2 :], axis=0)
    print(
        f"batches: {1e6 / batched:,.0f} predictions/s, {training / batched:.2f} times as fast as "
        f"training. One event, as a dict: {single:.1f} µs."
    )


def microseconds(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return 1e6 * (time.perf_counter() - started)


if __name__ == "__main__":
    with kafka() as running:
        for name in ("float32", "q2.13"):
            freshness(running, name)
