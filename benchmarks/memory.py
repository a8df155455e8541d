"""The model under a budget, on 50 million simulated events whose ids keep changing. One drift."""

import numpy as np

from benchmarks.common import memory
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.metrics.quality import evaluate
from stream_ftrl.model.model import Model
from tests.traffic import Traffic

EVENTS, STEP, BATCH = 50_000_000, 2_500_000, 10_000
SETTINGS = {"memory_budget": "256MiB", "half_life": "12h"}


def bytes_a_feature(factors: int) -> float:
    """The most at any size up to a few million, so that the index is caught at its emptiest."""
    model = Model(
        ModelSettings.model_validate({"factors": factors, "interactions": {"min_count": 1}})
    )
    most = 0.0
    for batch in Traffic(id_lifetime=2000).batches(500_000, BATCH, drain=False):
        model.learn(batch.rows())
        most = max(most, model.stats().bytes / model.stats().features)
    return most


def main() -> None:
    traffic = Traffic(id_lifetime=2_000_000, drift_at=EVENTS // 2)
    model, ones, before = (
        Model(ModelSettings.model_validate(SETTINGS)),
        np.ones(BATCH, np.float32),
        0,
    )
    while traffic.position < EVENTS:
        excess = 0.0
        for batch in traffic.batches(STEP, BATCH, drain=False):
            predictions = model.learn(batch.rows())
            excess += evaluate(batch.labels, ones, predictions).log_loss - batch.losses().mean()
            before = before or memory("VmRSS")
        stats = model.stats()
        print(
            f"{traffic.position:>11,} events: {stats.features:>10,} features, {stats.evicted:>11,} "
            f"evicted, model {stats.bytes >> 20} MiB, resident +{memory('VmRSS') - before >> 20} "
            f"MiB (peak +{memory('VmHWM') - before >> 20}), "
            f"loss over the floor {excess * BATCH / STEP:.4f}",
            flush=True,
        )
    print(
        f"bytes a feature: {bytes_a_feature(0):.1f} linear, {bytes_a_feature(8):.1f} with 8 factors"
    )


if __name__ == "__main__":
    main()
