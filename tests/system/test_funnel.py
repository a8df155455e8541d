"""`only_if` on real Kafka: three topics that are partitioned and keyed differently."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.sources.kafka.client import Sender
from tests.funnel import START, Funnel, sometimes

ROWS, ALL_SEEN, STEP = 60_000, 15_000, 200
QUICK_TO_NOTICE = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300}


class Writer:
    """Writes each side of a funnel up to a time. A side's events take turns among its topics."""

    def __init__(self, deployment, funnel, shared=False):
        self.beacons, self._shared = f"{deployment.name}.beacons", shared
        counts = {deployment.impressions.name: 3, deployment.clicks.name: 2, self.beacons: 5}
        for topic, count in counts.items():
            deployment.cluster.ensure_topic(topic, count, {"retention.ms": "-1"})
        shown, clicked, seen = (Sender(deployment.broker.properties, name) for name in counts)
        self._sides = {
            "impressions": (funnel.impressions()[::-1], [shown], "{impression_id}"),
            "clicks": (funnel.clicks()[::-1], [clicked], "user-{timestamp}"),
            "beacons": (funnel.confirmations()[::-1], [seen, clicked][: 1 + shared], "page-{own}"),
        }

    def write(self, until, *sides, lose=False):
        for side in sides or self._sides:
            events, senders, key = self._sides[side]
            while events and events[-1]["timestamp"] < until:
                event = events.pop()
                if not lose:
                    senders[len(events) % len(senders)].send(
                        key.format(**event).encode(),
                        json.dumps(event).encode(),
                        timestamp=event["timestamp"],
                    )
            for sender in senders:
                sender.flush()

    def close(self, deployment, start, length, step):
        """Reactions to no impression, so that the last windows close."""
        both = ["click", "seen"][: 1 + self._shared]
        for topic, count, kinds in ((deployment.clicks.name, 2, both), (self.beacons, 5, ["seen"])):
            records = [
                ({"kind": kind, "impression_id": "none", "own": "nothing", "timestamp": at}, number)
                for at in range(start, start + length, step)
                for kind in kinds
                for number in range(count)
            ]
            deployment.send(topic, records)


def backlog(**more):
    """The first rows are all confirmed in time, so `only_if` can be added among them unnoticed."""
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    campaigns, first = rng.integers(4, size=ROWS), rows < ALL_SEEN
    waits = rng.random(ROWS) ** 2 * np.where(first, MINUTE, 3 * MINUTE)
    seen = sometimes(rng, np.where(first, 1, 0.2 + 0.2 * campaigns), waits)
    clicked = sometimes(rng, 0.2, seen + rng.random(ROWS) ** 3 * 10 * MINUTE)
    return Funnel(START + STEP * rows, campaigns, seen, clicked, **more)


def replayed(deployment, *arguments):
    path = deployment.directory / "predictions"
    report = deployment.replay("--flush", "--predictions", path, *arguments)
    lines = map(json.loads, path.read_text().splitlines())
    return report, {line["impression_id"]: line["label"] for line in lines}


def test_run_gains_only_if_is_killed_and_rolled_back_and_ends_as_a_replay(deployment):
    writer = Writer(deployment, funnel := backlog(), shared=True)
    deployment.configure(
        clicks={"where": {"kind": "click"}},
        checkpoints={"interval": "50ms", "keep": {"recent": 1000}},
    )
    writer.write(funnel.times[ALL_SEEN])
    trainer = deployment.start()
    trainer.until(trainer.has_progressed)
    trainer.stop()
    without = deployment.newest()["generation"]

    topics = [writer.beacons, deployment.clicks.name]
    deployment.configure(only_if={"topic": topics, "where": {"kind": "seen"}, "window": "2m"})
    for row in (30_000, 45_000):
        writer.write(funnel.times[row])
        trainer = deployment.start()
        trainer.until(trainer.has_progressed, 0.01)
        trainer.kill()
    with_it = deployment.newest()["generation"]
    writer.write(np.inf)
    writer.close(deployment, int(funnel.times[-1]), 20 * MINUTE, 10 * SECOND)
    trainer, (report, labels) = deployment.start(), replayed(deployment)
    assert labels == funnel.labels(2 * MINUTE, 10 * MINUTE)
    deployment.learns_all_of(trainer, report)

    for generation, rows in ((with_it, [50_000, 52_000]), (without, [20_000, 25_000])):
        span = "..".join(map(format_time, funnel.times[rows].tolist()))
        deployment.cli("snapshots", "rollback", generation, "--skip", span)
    skips = json.loads(deployment.cli("snapshots", "show").stdout)["skips"]
    rest = deployment.replay("--flush", *(f"--skip={span}" for span in skips))
    assert len(skips) == 2 and rest["model_digest"] != report["model_digest"]
    trainer.until(lambda: deployment.newest()["model_digest"] == rest["model_digest"])


def test_workers_gain_only_if_with_label_ids_are_killed_and_end_as_a_replay(deployment):
    writer = Writer(deployment, funnel := backlog(own_ids_from=ALL_SEEN))
    deployment.configure(kafka=QUICK_TO_NOTICE, sampling={"negative_rate": 0.5})
    writer.write(funnel.times[ALL_SEEN])
    worker = deployment.start("join")
    worker.says("joining")
    trainer = deployment.start("train")
    trainer.until(trainer.has_progressed)
    worker.stop()
    trainer.kill()

    deployment.configure(only_if={"topic": writer.beacons, "window": "2m", "label_id": "own"})
    first, second, trainer = (deployment.start(name) for name in ("join", "join", "train"))
    for worker in (first, second):
        worker.says("joining")
    writer.write(funnel.times[40_000])
    second.until(lambda: second.metric("impressions_total", outcome="unconfirmed"), 0.01)
    second.kill()
    trainer.kill()
    trainer = deployment.start("train")
    writer.write(np.inf)
    writer.close(deployment, int(funnel.times[-1]), 20 * MINUTE, 10 * SECOND)
    report, labels = replayed(deployment)
    truth = funnel.labels(2 * MINUTE, 10 * MINUTE)
    assert labels.items() <= truth.items() and sum(labels.values()) == sum(truth.values())
    assert report["impressions"]["unconfirmed"] == ROWS - len(truth)
    deployment.learns_all_of(trainer, report)


@pytest.mark.parametrize("lost", [False, True], ids=["a backlog", "lost"])
def test_a_live_run_holds_while_beacons_stop_and_learns_no_wrong_label(deployment, lost):
    rng, size, window = np.random.default_rng(0), 6000, SECOND
    deployment.configure(
        join={"window": "1s", "grace": "1s", "idle_timeout": "300ms"},
        only_if={"topic": f"{deployment.name}.beacons"},
    )
    seen = sometimes(rng, 0.6, rng.random(size) * 300)
    clicked = sometimes(rng, 0.4, seen + rng.random(size) * 600)
    # Two seconds of it are in the past, and the beacons stop now.
    funnel = Funnel(
        wall_time() + 2 * np.arange(-1000, size - 1000), np.arange(size) % 4, seen, clicked
    )
    writer, stopped, end = Writer(deployment, funnel), *funnel.times[[1000, -1]].tolist()
    writer.write(stopped)

    def flow():
        while (now := wall_time()) < end + 2 * window:
            writer.write(now, "impressions", "clicks")
            time.sleep(0.05)
        writer.write(np.inf, "impressions", "clicks")

    with ThreadPoolExecutor() as threads:
        flowing, trainer = threads.submit(flow), deployment.start()
        trainer.says(f"waiting for .*{writer.beacons}")
        time.sleep(max(stopped + 6 * SECOND - wall_time(), 0) / SECOND)
        assert trainer.metric("state", state="holding")
        assert trainer.metric("impressions_total") < 1000
        writer.write(stopped + 5 * SECOND, "beacons", lose=lost)
        writer.write(np.inf, "beacons")
        flowing.result()
    writer.close(deployment, end, 3 * SECOND, 50)

    (report, labels), truth = replayed(deployment), funnel.labels(window, window)
    deployment.learns_all_of(trainer, report)
    if lost:
        assert labels.items() <= truth.items() and len(labels) > 500
        assert report["impressions"]["skipped"] >= 2500
        assert report["clicked_unconfirmed"] == 0
    else:
        assert labels == truth
