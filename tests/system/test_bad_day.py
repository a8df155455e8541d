"""An hour of wrong labels: the gate holds it back, and a rollback takes it out."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from stream_ftrl import Scorer
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.times import format_time
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.trainer import operations
from tests.traffic import Traffic

AN_HOUR = 36_000


def with_clicks(batch, rows, prefix=""):
    """The batch's impressions, and a click on the spot for each of these rows."""
    ids, times = np.array(batch.ids)[rows].tolist(), batch.times[rows]
    events = [
        {"impression_id": prefix + name, "timestamp": time}
        for name, time in zip(ids, times.tolist(), strict=True)
    ]
    clicks = Messages(
        [name.encode() for name in ids], [json.dumps(e).encode() for e in events], times
    )
    return SimpleNamespace(impressions=batch.impressions, clicks=clicks)


def valid(batch):
    return with_clicks(batch, batch.labels)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda batch: with_clicks(batch, ~batch.labels), "label_shift"),
        (lambda batch: with_clicks(batch, batch.labels, "new-format-"), "click_coverage"),
    ],
    ids=["flipped labels", "clicks that match nothing"],
)
def test_the_gate_holds_a_bad_hour_back_and_a_rollback_skips_it(deployment, spoil, reason):
    deployment.configure(checkpoints={"keep": {"recent": 200}})
    traffic = Traffic(6, events_per_second=10)
    deployment.write([valid(traffic.next(2 * AN_HOUR))])
    trainer = deployment.start().reaches("holding")
    trainer.until(lambda: trainer.metric("snapshot_version", kind="weights"))
    trainer.stop()
    good, served = deployment.newest(), operations.list_weights(deployment.settings)[-1]

    deployment.write([spoil(traffic.next(AN_HOUR))])
    trainer = deployment.start()
    trainer.until(lambda: trainer.metric("gate_shut", reason=reason))
    assert operations.list_weights(deployment.settings)[-1] == served
    trainer.stop()

    deployment.write([valid(traffic.next(AN_HOUR))])
    deployment.close_clicks(traffic.start + 4 * HOUR, 20 * MINUTE)
    span = "..".join(format_time(traffic.start + hours * HOUR) for hours in (2, 3))
    report, trainer = deployment.replay("--flush", "--skip", span), deployment.start()
    assert report["impressions"]["skipped"] == AN_HOUR
    assert (
        "Done" in deployment.cli("snapshots", "rollback", good["generation"], "--skip", span).stdout
    )
    deployment.learns_all_of(trainer, report)
    trainer.until(
        lambda: operations.list_weights(deployment.settings)[-1]["examples"] == 3 * AN_HOUR
    )
    trainer.kill()

    again = deployment.start()
    again.says("wrote checkpoint")
    assert "applying" not in again.log
    assert trainer.log.count("applying the request") == 1
    assert json.loads(deployment.cli("snapshots", "show").stdout)["skips"] == [span]


def test_freeze_pin_resume_and_export(deployment):
    deployment.configure(checkpoints={"keep": {"recent": 200}})  # one must outlast its export
    traffic, events = Traffic(6, events_per_second=10), Traffic(6).next(50).impressions.values
    deployment.write(traffic.batches(AN_HOUR, drain=False))
    trainer = deployment.start().reaches("holding")

    def learn_more():
        before = trainer.metric("examples_total")
        deployment.write(traffic.batches(3000, drain=False))
        trainer.until(lambda: trainer.metric("examples_total") > before + 2500)
        trainer.reaches("holding")  # so that a version and a checkpoint have the same examples

    with Scorer.follow(f"{deployment.name}.weights", deployment.broker.properties) as scorer:
        old, predictions = scorer.version, scorer.predict_batch(events).tolist()
        learn_more()
        trainer.until(lambda: scorer.version > old)
        assert "no version 999" in deployment.cli("snapshots", "pin", 999, code=1).stderr
        deployment.cli("snapshots", "pin", old)
        trainer.until(lambda: scorer.predict_batch(events).tolist() == predictions)

        pinned = scorer.version
        trainer.kill()
        trainer = deployment.start().reaches("holding")
        learn_more()
        assert (trainer.metric("frozen"), scorer.version) == (1, pinned)
        deployment.cli("snapshots", "resume")
        trainer.until(lambda: scorer.version > pinned)
        assert "Done" in deployment.cli("snapshots", "accept").stdout

        deployment.cli("snapshots", "freeze")
        served, newest = deployment.directory / "served", deployment.directory / "newest"
        deployment.cli("snapshots", "export", served)
        deployment.cli(
            "snapshots", "export", newest, "--generation", deployment.newest()["generation"]
        )
        trainer.until(lambda: scorer.version == Scorer.load(served).version)
        for path in (served, newest):
            assert Scorer.load(path).predict_batch(events) == pytest.approx(
                scorer.predict_batch(events)
            )
    listed = json.loads(deployment.cli("snapshots", "list", "--json").stdout)
    assert [row["generation"] for row in listed] == sorted(row["generation"] for row in listed)
    assert listed[-1]["model_digest"] in deployment.cli("snapshots", "list").stdout
