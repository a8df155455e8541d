"""A good and a bad new ad, each in a closed loop of its own, on real Kafka and in real time.

Takes the name of a plot, and how many minutes to watch: 40 by default. Exact labels take 15.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import deployed
from stream_ftrl import Chooser, Scorer
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.tools.plots import lines
from stream_ftrl.tools.simulate.market import FEATURES, Market, Shown
from stream_ftrl.tools.simulate.traffic import paced
from tests.brokers import any_broker
from tests.traffic import Traffic

RATE, HISTORY, STEP = 100, 60 * MINUTE, 10 * SECOND
LAG = 15 * MINUTE  # the default window and grace
NEWCOMERS = {"twice the best click rate": 2.0, "a fifth of the best": 0.2}
# The harness shortens these.
DEFAULTS = {
    "join": {"idle_timeout": "30s"},
    "checkpoints": {"interval": "5m"},
    "weights": {"interval": "30s"},
}


def watch(broker, appeal: float, minutes: float) -> tuple[Shown, int]:
    """What was shown from the newcomer's launch on, and the newcomer's place."""
    requests = Traffic(3, click_rate=0.05, events_per_second=RATE, start=wall_time() - HISTORY)
    market, stop = Market(requests, most_waiting=RATE), threading.Event()
    with deployed(broker) as deployment, ThreadPoolExecutor() as threads:
        deployment.configure(**DEFAULTS, features=FEATURES, fresh={"enabled": True})
        settings = deployment.settings
        writing = threads.submit(deployment.write, paced(market, stop=stop))
        try:
            while market.position < RATE * HISTORY / SECOND and not writing.done():
                time.sleep(0.2)
            trainer = deployment.start("run")
            learnt = 0.99 * RATE * (HISTORY - settings.lag) / SECOND
            with Scorer.follow(settings.topic("weights"), settings.client, timeout=200) as scorer:
                trainer.until(lambda: (trainer.metric("examples_total") or 0) > learnt, poll=1)
                stale = scorer.version
                trainer.until(lambda: scorer.version > stale)
                market.chooser = Chooser({"click": scorer})
                time.sleep(30)
                new, start = market.launch(appeal), wall_time()
                print(f"{market.ads[new]} starts on version {scorer.version}", flush=True)
                while (now := wall_time()) < start + minutes * MINUTE and not writing.done():
                    time.sleep(30)
                    share = market.shown.between(now, wall_time()).share_of(new)
                    layer = "on" if trainer.metric("fresh_state", state="on") else "not served"
                    age = (wall_time() - start) // SECOND
                    gate = "shut" if trainer.metric("gate_shut") else "open"
                    state = f"fresh layer {layer}, gate {gate}"
                    print(f"x{appeal} at {age} s: {share:.1%}, {state}", flush=True)
        finally:
            stop.set()
        writing.result()
        trainer.stop()
    return market.shown.between(start, start + minutes * MINUTE), new


def main(plot: Path, minutes: float = 40) -> None:
    with any_broker() as broker, ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda appeal: watch(broker, appeal, minutes), NEWCOMERS.values()))
    curves = {}
    for name, (shown, new) in zip(NEWCOMERS, runs, strict=True):
        ages = np.arange(STEP, minutes * MINUTE + 1, STEP)
        ends = shown.times[0] + ages
        shares = np.array([shown.between(end - STEP, end).share_of(new) for end in ends])
        curves[name] = list(zip(ages / MINUTE, 100 * shares, strict=True))
        gains = np.where(shown.ads == new, shown.probabilities - shown.usual, 0)
        so_far = (gains.cumsum() / shown.usual.cumsum())[np.searchsorted(shown.times, ends) - 1]
        print(
            f"{name}: {shown.share_of(new):.1%} of {len(shown.ads):,} requests, "
            f"at most {shares.max():.1%}, and "
            f"{shares[-6:].mean():.1%} in the last minute. Its effect on the clicks is "
            f"{so_far[-1]:+.2%}.\n  over half of the traffic: {since(ages, shares > 0.5)}"
            f"\n  under 1% of the traffic: {since(ages, shares < 0.01)}"
            f"\n  has cost under 1% of the clicks so far: {since(ages, so_far > -0.01)}"
        )
        if len(labelled := shares[ages > LAG]):
            print(f"  once its exact labels come: {labelled.min():.1%} to {labelled.max():.1%}")
    lines(curves, plot, "minutes since the new ad joined 30 old ones (simulated)", "% of traffic")


def since(ages: np.ndarray, holds: np.ndarray) -> str:
    if not holds[-1]:
        return "not at the end"
    return f"from {ages[np.flatnonzero(~holds).max(initial=-1) + 1] / SECOND:.0f} s on"


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(float, sys.argv[2:]))
