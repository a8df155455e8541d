"""`check` on real Kafka."""

import json
import re

import pytest
import yaml
from confluent_kafka import Producer

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.sources import samples as sampling
from stream_ftrl.sources.kafka.acls import acls
from stream_ftrl.sources.kafka.native import READ_BYTES
from stream_ftrl.sources.samples import sample_topics
from stream_ftrl.tools.check.drafting import draft
from stream_ftrl.tools.check.report import print_findings
from tests.tools.check.samples import simulate
from tests.tools.check.test_funnels import funnel
from tests.traffic import Traffic


def test_check_reports_on_valid_topics_and_writes_nothing(deployment):
    deployment.clicks = deployment.clicks._replace(retention_ms=10**13)
    deployment.write(
        Traffic(6, events_per_second=10, window=4 * MINUTE, late_clicks=0).batches(20_000)
    )
    printed = deployment.cli("check").stdout
    for expected in (
        "epoch milliseconds",
        "match an impression: 100.0%",
        "Suggested: 5m",
        "transactional id",
    ):
        assert expected in printed
    assert re.search(r"features\.field_02 +text +100% +8\b", printed)
    made = [
        name
        for name in deployment.cluster.client.list_topics(timeout=30).topics
        if deployment.name in name
    ]
    assert len(made) == 2


def test_check_drafts_settings_that_fit_events_of_another_shape(deployment):
    deployment.write([])
    times = range(1_700_000_000, 1_700_003_000)
    shown = [
        {"meta": {"uuid": f"u{t}", "at": t}, "ad": t % 9, "price": t % 7 / 2 + 0.1, "tags": ["a"]}
        for t in times
    ]
    clicked = [{"when": t + 20, "shown": f"u{t}"} for t in times[::10]]
    for topic, events in ((deployment.impressions, shown), (deployment.clicks, clicked)):
        deployment.send(topic.name, [(json.dumps(event).encode(), 0) for event in events])
    assert "seem to be 'meta.uuid' and 'meta.at'" in deployment.cli("check", code=1).stderr

    draft = deployment.cli("check", "--draft").stdout
    assert yaml.safe_load(draft)["features"] == {
        "ad": {"explore": True},
        "price": "number",
        "tags": "list",
    }
    deployment.config.write_text(draft)
    assert deployment.replay("--flush")["impressions"]["positive"] == 300


def test_a_draft_splits_shared_topics_of_unequal_sizes(deployment):
    deployment.write([])
    topics = [deployment.impressions.name, deployment.clicks.name]
    deployment.configure(impressions={"topic": topics[::-1]}, clicks={"topic": topics[::-1]})
    files, positive, _ = simulate("segment")
    lines = files["events.jsonl.gz"].splitlines()
    deployment.send(topics[0], [(line, n % 3) for n, line in enumerate(lines[::2])])
    deployment.send(topics[1], [(line, n % 2) for n, line in enumerate(lines[1::2])])
    settings = deployment.settings
    assert [row[1] for row in acls(settings) if row[3] == "run, join, replay"] == topics[::-1]

    samples = sample_topics(settings)
    assert (samples.sides[0].partitions, samples.sides[0].records.size) == (5, len(lines))
    assert "holds both impressions and clicks" in " ".join(print_findings(settings, samples))
    drafted = draft(settings, samples)
    assert not drafted.problems
    deployment.config.write_text(drafted.text)
    assert deployment.replay("--flush")["impressions"]["positive"] == positive


def test_a_draft_finds_win_notices_in_the_topic_of_the_clicks(deployment, capsys):
    deployment.write([])
    bids, wins, clicks = funnel(("bid", "win", "click"), label=True)
    tracked = sorted(wins + clicks, key=lambda event: event["timestamp"])
    for topic, events in ((deployment.impressions, bids), (deployment.clicks, tracked)):
        deployment.send(topic.name, [(json.dumps(event).encode(), 0) for event in events])
    drafted = draft(deployment.settings, sample_topics(deployment.settings))
    assert not drafted.problems
    settings = build_settings(yaml.safe_load(drafted.text))
    assert (settings.only_if.topic, settings.only_if.label_id) == (deployment.clicks.name, "token")
    assert not print_findings(settings, sample_topics(settings))
    share = re.search(r"are confirmed: ([\d.]+)%", capsys.readouterr().out)[1]
    assert abs(float(share) - 100 * len(wins) / len(bids)) < 0.5


@pytest.mark.parametrize(("hours", "code"), [(8, 0), (-5, 1)])
def test_a_local_time_is_a_problem_unless_the_records_timestamp_caps_it(deployment, hours, code):
    deployment.write([])
    producer = Producer(deployment.broker.properties)
    for time in range(1_700_000_000_000, 1_700_003_000_000, 10_000):
        shown = {"impression_id": time, "timestamp": time, "features": {"ad": time % 7}}
        clicks = [{"impression_id": time, "timestamp": time + 4000 + hours * HOUR}]
        producer.produce(deployment.impressions.name, json.dumps(shown), timestamp=time)
        producer.produce(deployment.clicks.name, json.dumps(clicks), timestamp=time + 5000)
    assert producer.flush(30) == 0
    result = deployment.cli("check", code=code)
    assert "match an impression: 100.0%" in result.stdout
    assert ("5 hours before" in result.stderr) == bool(code)


def test_a_sample_of_large_records_is_cut_to_a_number_of_bytes(deployment, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_BYTES", 2**20)
    start = int(deployment.load(10).time_of(10))
    events = [
        ({"impression_id": str(n), "timestamp": start + n, "text": "x" * 20_000}, n % 3)
        for n in range(1500)
    ]
    deployment.send(deployment.impressions.name, events)
    sample = sampling.sample_topics(deployment.settings).sides[0]
    assert not sample.whole
    assert 2**17 < sample.records.sizes.sum() <= 2**20 + READ_BYTES
    assert set(sample.records.partitions.tolist()) == {0, 1, 2}
