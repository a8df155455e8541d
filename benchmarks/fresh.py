"""Served loss with and without the fresh layer, and with perfect labels at 60 seconds."""

import sys

import numpy as np

from benchmarks.quality import DATA, real_log
from stream_ftrl.config.base import HOUR, MINUTE, SECOND
from tests.traffic import Traffic
from tests.trainer.fresh.early import THIRTYFOLD, Campaigns, Log, served

PERFECT = "join.window=50s", "join.grace=10s"
LAUNCH = {"events_per_second": 200, "click_rate": 0.05, "launches": {200 * 3600: 3}}


def compare(name: str, log: Log, *settings: str) -> None:
    alone, fresh = served(log, *settings), served(log, *settings, "fresh.enabled=true")
    perfect = served(log._replace(delays=0 * log.delays), *settings, *PERFECT)
    closed = (alone.loss - fresh.loss) / (alone.loss - perfect.loss)
    print(
        f"{name:<28}alone {alone.loss:.5f}, fresh {fresh.loss / alone.loss - 1:+.2%}, "
        f"perfect {perfect.loss / alone.loss - 1:+.2%}: closes {closed:.0%}. Calibration "
        f"{fresh.calibration:.3f} (alone {alone.calibration:.3f}). "
        f"CPU {fresh.cpu / alone.cpu:.1f}x",
        flush=True,
    )


def conversions() -> None:
    day = Traffic(
        6,
        click_rate=0.05,
        events_per_second=2,
        window=24 * HOUR,
        median_delay=2 * HOUR,
        item_lifetime=350_000,
    )
    log, long = Log.simulated(day, 1_500_000), "join.window=24h"
    for name, settings in {
        "24 hours": [long],
        "10 minutes": [],
        "24 hours, fresh 10 minutes": [long, "fresh.enabled=true", "fresh.window=10m"],
    }.items():
        result = served(log, *settings)
        print(f"conversions, {name}: {result.loss:.5f}, calibration {result.calibration:.3f}")


def delays() -> None:
    """Campaigns whose mean delays differ thirtyfold."""
    on = "fresh.enabled=true"
    for seed in range(5):
        old = Campaigns(120, seed=seed)
        alone, fresh = served(old.log), served(old.log, on)
        new = Campaigns(65, seed=seed, **LAUNCH)
        print(
            f"delays, seed {seed}: loss {fresh.loss / alone.loss - 1:+.2%}, a campaign is at most "
            f"{old.worst_error(fresh.predictions):.1%} off (alone "
            f"{old.worst_error(alone.predictions):.1%}). A new one is found after "
            f"{new.seconds_to_find(served(new.log, on).predictions)} s",
            flush=True,
        )
    for first in (1, 2):
        new = Campaigns(85, mean_delays=(means := np.roll(THIRTYFOLD, -first)), **LAUNCH)
        ratios = new.ratios(served(new.log, on).predictions, new.batch.of_launch(0), MINUTE)
        print(f"a new one with {means[0] // SECOND} s, over its true rate:", ratios.round(2))
    for rate in (1, 0.1):
        log = Log.simulated(Traffic(10, item_lifetime=360_000, mean_delays=THIRTYFOLD), 1_200_000)
        compare(f"items, delays, r = {rate}", log, f"sampling.negative_rate={rate}")


def kuairand() -> Log:
    """With simulated delays, whose median is 20 seconds."""
    features, labels, _, times, *_ = real_log("KuaiRand")[0]
    delays = np.random.default_rng(0).lognormal(np.log(20 * SECOND), 1, len(labels))
    return Log(features, labels, times, delays.clip(max=10 * MINUTE))


if __name__ == "__main__":
    parts = sys.argv[1:] or ["items", "steady", "delays", "kuairand", "conversions"]
    for name, lifetime in {"items": 360_000, "steady": None}.items():
        for rate in (1, 0.1) if name in parts else ():
            log = Log.simulated(Traffic(10, item_lifetime=lifetime), 1_200_000)
            compare(f"{name}, r = {rate}", log, f"sampling.negative_rate={rate}")
    for rate in (1, 0.1) if "kuairand" in parts and DATA.exists() else ():
        compare(f"KuaiRand, r = {rate}", kuairand(), f"sampling.negative_rate={rate}")
    if "delays" in parts:
        delays()
    if "conversions" in parts:
        conversions()
