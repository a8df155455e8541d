"""Resident memory over 50 million Kafka records: one process replays a simulated log many times."""

import gc
from pathlib import Path

from benchmarks.common import deployed, kafka, memory
from stream_ftrl import replay
from stream_ftrl.simulate.traffic import Traffic

EVENTS, RECORDS = 3_000_000, 50_000_000


def replays(config: Path) -> None:
    read = 0
    while read < RECORDS:
        report = replay(config, flush=True, served=False).report
        read += sum(report["impressions"].values()) + sum(report["clicks"].values())
        gc.collect()
        print(
            f"{read:>11,} records: resident {memory('VmRSS') >> 20} MiB, "
            f"peak so far {memory('VmHWM') >> 20} MiB",
            flush=True,
        )


def main() -> None:
    with kafka() as broker, deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=6)
        deployment.clicks = deployment.clicks._replace(partitions=4)
        deployment.configure(sampling={"negative_rate": 0.1})
        deployment.write(Traffic(click_rate=0.02, events_per_second=1000).batches(EVENTS))
        replays(deployment.config)


if __name__ == "__main__":
    main()
