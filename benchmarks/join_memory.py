"""The join's memory in a replay from real Kafka, as the backlog grows and as the window does."""

import multiprocessing
from pathlib import Path

import numpy as np

from benchmarks.common import deployed, kafka, memory
from stream_ftrl.config.loading import load_settings
from stream_ftrl.feed.log_feed import Bounds
from stream_ftrl.feed.replayed import bounded_feed
from stream_ftrl.simulate.traffic import Traffic

EVENTS = 1_500_000


def measure(config: Path, events: int, window: str) -> None:
    settings = load_settings(config, [f"join.window={window}", "join.grace=30s"])
    feed = bounded_feed(settings, Bounds(flush=True))
    stats = [feed.stats() for _ in iter(feed.next, None)]
    feed.close()
    # The size swings from read to read, so only medians show whether it grows.
    sizes = np.array([each.bytes for each in stats]) / 2**20
    thirds = ", ".join(f"{np.median(third):.0f}" for third in np.array_split(sizes, 3))
    print(
        f"backlog {events:>10,}, window {window:>3}: "
        f"join {thirds} MiB by thirds of the run, at most {sizes.max():.0f}; "
        f"{np.median([each.clicks['held'] for each in stats]):,.0f} clicks held; "
        f"process at most {memory('VmHWM') >> 20} MiB",
        flush=True,
    )


def main() -> None:
    with kafka() as broker:
        for events, windows in ((EVENTS, ["2m"]), (10 * EVENTS, ["2m", "20m"])):
            with deployed(broker) as deployment:
                deployment.write(Traffic(events_per_second=1000, window=120_000).batches(events))
                for window in windows:
                    arguments = deployment.config, events, window
                    process = multiprocessing.get_context("spawn").Process(
                        target=measure, args=arguments
                    )
                    process.start()
                    process.join()


if __name__ == "__main__":
    main()
