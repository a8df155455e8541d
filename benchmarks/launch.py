"""A campaign starts on real Kafka, in real time. Takes 48 minutes and the name of a plot."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import cpu_seconds, deployed, kafka
from stream_ftrl import Scorer
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.tools.plots import lines
from stream_ftrl.tools.simulate.traffic import paced
from tests.traffic import Traffic

RATE, BACKLOG, LEAD, WATCHED = 200, 3 * 3600, 120, 45 * 60  # a second, then seconds
LAUNCH = RATE * (BACKLOG + LEAD)
EARLIER = {LAUNCH - RATE * 1800 * n: factor for n, factor in enumerate((0.6, 1.5, 0.9, 1.2), 1)}


def traffic(start: int) -> Traffic:
    launches = EARLIER | {LAUNCH: 3}
    return Traffic(6, click_rate=0.05, events_per_second=RATE, start=start, launches=launches)


def main(plot: Path) -> None:
    twin = traffic(0)
    twin.next(LAUNCH)
    sample = twin.next(5000)
    own = np.flatnonzero(sample.of_launch(len(EARLIER)))
    events, truth = (
        [sample.impressions.values[row] for row in own],
        sample.probabilities[own].mean(),
    )
    with kafka() as broker, deployed(broker) as deployment, ThreadPoolExecutor() as threads:
        deployment.configure(checkpoints={"interval": "5m"}, weights={"interval": "10s"})
        live, stop = traffic(wall_time() - BACKLOG * SECOND), threading.Event()
        deployment.write(live.batches(RATE * BACKLOG, drain=False))
        threads.submit(deployment.write, paced(live, stop=stop))
        try:
            trainers = {
                name: deployment.start("run", f"--set=name={name}", f"--set=fresh.enabled={on}")
                for name, on in (("fresh", "true"), ("alone", "false"))
            }
            scorers = {
                name: Scorer.follow(f"{name}.weights", broker.properties, timeout=100)
                for name in trainers
            }
            curves = {name: [] for name in trainers}
            before = {}
            while (age := (wall_time() - int(live.time_of(LAUNCH))) / SECOND) < WATCHED:
                for name, scorer in scorers.items():
                    curves[name].append((age / 60, scorer.predict_batch(events).mean() / truth))
                    if age < 0:
                        before[name] = costs(trainers[name], scorer)
                time.sleep(2)
        finally:
            stop.set()
        for name, points in curves.items():
            found = next((60 * age for age, ratio in points if age > 0 and ratio > 0.8), np.inf)
            scorers[name].close()
            cpu, size, versions, refused = costs(trainers[name], scorers[name]) - before[name]
            print(
                f"{name}: within a fifth after {found:.0f} s, "
                f"at most {max(r for _, r in points):.2f} of the truth. "
                f"{cpu / WATCHED:.1%} of a core, {size / versions / 1000:.0f} kB a version."
            )
            labelled = [ratio for age, ratio in points if age > deployment.settings.lag / MINUTE]
            print(
                f"  once its exact labels come: {min(labelled):.2f} to {max(labelled):.2f} of the "
                f"truth, and {labelled[-1]:.2f} at the end. {refused:.0f} versions were refused."
            )
    named = {"with the fresh layer": curves["fresh"], "without": curves["alone"]}
    lines(named, plot, "minutes since the campaign began", "served click rate / true click rate")


def costs(trainer, scorer) -> np.ndarray:
    published = trainer.metric("published_bytes_total")
    refused = trainer.metric("gate_refusals_total")
    return np.array([cpu_seconds(trainer.child.pid), published, scorer.version, refused])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
