"""A live trainer and a server with a full model of 1 GiB: CPU for its versions, and peak memory."""

import time
from contextlib import closing

import numpy as np

from benchmarks.common import cpu_seconds, deployed, kafka, memory
from stream_ftrl.batches import Features, LabelledRows
from stream_ftrl.clock import SYSTEM_CLOCK
from stream_ftrl.config.times import wall_time
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.outputs import Outputs
from tests.harness import Deployment, Process, until
from tests.serving.server import serving

FEATURES, FIELDS, BATCH, SECONDS = 10_000_000, 20, 50_000, 40


def save_large_model(deployment: Deployment) -> None:
    """Four examples earn a feature a vector. The budget has no room for the last 2 million's."""
    settings, rng, now = deployment.settings, np.random.default_rng(0), wall_time()
    learner, ones = Learner(settings), np.ones(BATCH * FIELDS, np.float32)
    fields = np.tile(np.arange(1, FIELDS + 1, dtype=np.uint32), BATCH)
    for left in range(FEATURES, 0, -len(ones)):
        keys = rng.bit_generator.random_raw(len(ones))
        features = Features(np.arange(0, len(keys) + 1, FIELDS), keys, ones, ones > 0, fields)
        rows = LabelledRows.unlabelled(features)
        rows.weights[:], rows.watermarks[:] = 1, now - 60_000
        for _ in range(4 if left > 2 * len(ones) else 1):
            learner.model.learn(rows._replace(labels=rng.random(BATCH) < 0.1))
    stats = learner.model.stats()
    print(f"{stats.features:,} features and {stats.nonzero_factors:,} non-zero vectors", flush=True)
    info = CheckpointInfo(
        clock=wall_time(),
        examples=stats.examples,
        features=stats.features,
        settings=settings.without_secrets(),
        inputs=[],
    )
    with closing(
        Outputs(settings, Writer(settings.client, settings.name), SYSTEM_CLOCK, QualityGate)
    ) as outputs:
        outputs.save(learner.state(), info)


def shares_of_a_core(processes: list[Process]) -> np.ndarray:
    before = np.array([cpu_seconds(each.child.pid) for each in processes])
    time.sleep(SECONDS)
    return (np.array([cpu_seconds(each.child.pid) for each in processes]) - before) / SECONDS


def peaks(stage: str, processes: list[Process]) -> None:
    sizes = [memory(name, p.child.pid) >> 20 for p in processes for name in ("VmRSS", "VmHWM")]
    print("{}: trainer {} MiB, at most {}. Server {}, at most {}".format(stage, *sizes))


def main() -> None:
    with kafka() as broker, deployed(broker) as deployment:
        deployment.configure(
            model={"memory_budget": "1GiB"},
            join={"window": "5s", "grace": "3s"},
            fresh={"window": "2s", "grace": "2s"},
            weights={
                "interval": "10s",
                "gate": {"max_miscalibration": 100, "max_loss_increase": 9},
            },
            checkpoints={"interval": "1h"},
        )
        save_large_model(deployment)
        deployment.start("produce", "--rate", 1000).until(
            lambda: deployment.cluster.partition_count(deployment.clicks.name)
        )
        trainer = deployment.start()
        until(lambda: "published version" in trainer.log, seconds=400)
        with serving(deployment.directory, "-c", deployment.config) as server:
            both = [trainer, server]
            server.until(lambda: server.metric("serve_version") >= 3)
            first = server.metric("serve_version")
            publishing, versions = shares_of_a_core(both), server.metric("serve_version") - first
            peaks(f"after {versions:.0f} more versions", both)
            deployment.cli("snapshots", "freeze")
            peaks("after a checkpoint", both)
            frozen = shares_of_a_core(both)
            for name, share, rest in zip(("trainer", "server"), publishing, frozen, strict=True):
                print(f"the {name} takes {share:.1%} of a core, and {rest:.1%} without versions")
            last = server.metric("serve_version")
            deployment.cli("snapshots", "rollback", deployment.newest()["generation"])
            server.until(lambda: server.metric("serve_version") > last)
            size = trainer.metric("snapshot_size_bytes", kind="weights")
            deployment.cli("snapshots", "resume")
            time.sleep(SECONDS)
            peaks(f"after a rollback, whose version has {size / 1e6:.0f} MB", both)


if __name__ == "__main__":
    main()
