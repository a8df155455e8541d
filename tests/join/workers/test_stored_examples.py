"""What the examples topic holds, and for how long."""

import json

from stream_ftrl.config.base import DAY, HOUR
from stream_ftrl.config.times import wall_time


def load(deployment):
    for topic, days in ((deployment.impressions, 1), (deployment.clicks, 2)):
        deployment.cluster.ensure_topic(topic.name, topic.partitions, {"retention.ms": days * DAY})
    start, features = wall_time() - HOUR, {"site": "news", "mail": "ann@example.org"}
    events = [
        {"impression_id": f"i{n}", "timestamp": start + n, "token": "t", "features": features}
        for n in range(30)
    ]
    deployment.send(deployment.impressions.name, [(e, n % 3) for n, e in enumerate(events)])
    deployment.close_clicks(start - 60_000)
    return events


def stored(deployment, worker):
    topic = f"{deployment.name}.examples"
    worker.says("joining")
    return worker.until(
        lambda: [json.loads(m.value()[40:]) for m in deployment.read(topic) if m.value()[5] < 2]
    )


def test_only_what_is_learnt_is_stored_for_as_long_as_the_source(deployment):
    deployment.configure(
        features={"mail": "ignore"}, dead_letters={"topic": f"{deployment.name}.x"}
    )
    load(deployment)
    first = stored(deployment, deployment.start("join"))[0]
    assert first == {"impression_id": "i0", "features": {"site": "news"}}
    for topic in ("examples", "x"):
        assert deployment.cluster.retention(f"{deployment.name}.{topic}") == DAY
    wider = "--set", "features.mail=category"
    assert "without 'mail'" in deployment.start("train", *wider).ends(2)
    variants = "--vary", "features.mail=ignore,category"
    refused = deployment.cli("compare", "--examples", "--flush", *variants, code=2)
    assert "without 'mail'" in refused.stderr


def test_keeping_more_is_a_choice(deployment):
    events = load(deployment)
    deployment.cluster.ensure_topic(f"{deployment.name}.examples", 3, {"retention.ms": 90 * DAY})
    assert "longer than the input topics" in deployment.cli("join", code=2).stderr
    deployment.configure(examples={"fields": "all", "retention": "90d"})
    assert stored(deployment, deployment.start("join"))[0] == events[0]


def test_a_value_that_is_forgotten_reaches_no_log_or_topic(deployment):
    load(deployment)
    trainer = deployment.start("run")
    trainer.until(trainer.has_progressed)
    before = deployment.newest()
    deployment.cli("snapshots", "forget", "mail=ann@example.org")
    assert (before["features"], deployment.newest()["features"]) == (2, 1)
    written = [m.value() or b"" for m in deployment.read(f"{deployment.name}.checkpoints")]
    assert b"ann@" not in b"".join([*written, trainer.stop().encode()])
