"""A table of 10 million features: the cost of an event, and of a checkpoint on real Kafka."""

import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.common import deployed, kafka, memory, scratch
from stream_ftrl.clock import SYSTEM_CLOCK
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.feed import Bounds
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.tools.inputs import bounded_feed
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.pipeline import Pipeline, snapshot
from stream_ftrl.trainer.restoring import restore_learner
from tests.traffic import Traffic

EVENTS, FIELDS, SIZES = 2_000_000, 22, (100_000, 10_000_000)


def uniform_files(directory: Path, features: int) -> tuple[Path, Path]:
    """Every id is equally likely, so no cache helps: the table's worst case."""
    rng, traffic = np.random.default_rng(0), Traffic(FIELDS)
    traffic.widths = [8] * FIELDS

    def batches():
        for batch in traffic.batches(EVENTS):
            batch.codes[:] = rng.integers(features // FIELDS, size=batch.codes.shape)
            yield batch

    paths = directory / f"{features}.impressions", directory / f"{features}.clicks"
    write_lines(batches(), *paths)
    return paths


def learn_files(
    settings: Settings, learner: Learner, files: tuple[Path, Path]
) -> tuple[Pipeline, float]:
    started, feed = (
        time.perf_counter(),
        bounded_feed(settings, Bounds(flush=True), files[:1], files[1:]),
    )
    pipeline = Pipeline(feed, learner)
    for examples in iter(feed.next, None):
        pipeline.add(examples)
    pipeline.settled()
    return pipeline, time.perf_counter() - started


def main() -> None:
    with kafka() as broker, deployed(broker) as deployment, scratch() as directory:
        deployment.configure(model={"memory_budget": "4GiB"})
        settings = deployment.settings
        files = {size: uniform_files(directory, size) for size in SIZES}
        learners, seconds = (
            {size: Learner(settings) for size in SIZES},
            {size: [] for size in SIZES},
        )
        for _ in range(3):  # the first pass fills the table
            for size in SIZES:
                pipeline, took = learn_files(settings, learners[size], files[size])
                seconds[size].append(took)
        small, large = (statistics.median(seconds[size][1:]) for size in SIZES)
        stats = learners[SIZES[1]].model.stats()
        print(f"{stats.features:,} features in {stats.bytes >> 20} MiB")
        print(
            f"an event: {1e6 * large / EVENTS:.2f} µs, {large / small:.2f} times the small table's"
        )

        snapshots = Outputs(
            settings, Writer(settings.kafka, settings.name), SYSTEM_CLOCK, QualityGate
        )
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = memory("VmRSS")
        snapshots.allocate(stats.bytes)  # as the trainer does, while it learns on
        snapshots.checkpointing.wait()
        started = time.perf_counter()
        copied = snapshot(pipeline, settings, snapshots.take_buffer())
        print(f"a checkpoint stalls learning for {time.perf_counter() - started:.2f} s")
        snapshots.save(*copied)
        peak = 1 + (memory("VmHWM") - before) / stats.bytes
        print(f"written in {snapshots.newest.seconds:.1f} s, at a peak of {peak:.2f} models")
        started = time.perf_counter()
        restored = restore_learner(settings, snapshots.look_again().load_newest(), ())
        print(f"it is restored in {time.perf_counter() - started:.1f} s")
        assert restored.model.digest() == learners[SIZES[1]].model.digest()
        snapshots.close()


if __name__ == "__main__":
    main()
