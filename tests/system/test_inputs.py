"""Topics that change under the trainer, and records that are not as they should be."""

import json
from contextlib import closing

from confluent_kafka import Consumer, Producer, TopicPartition

from stream_ftrl.config.base import HOUR
from stream_ftrl.tools.simulate.messages import Messages
from tests.harness import until
from tests.system.topics import delete_records
from tests.traffic import Traffic


def halfway(deployment):
    """A stopped model that has learnt the first of two hours, and the traffic of the second."""
    traffic = Traffic(6, events_per_second=10)
    deployment.write(traffic.batches(36_000, drain=False))
    deployment.start().reaches("holding").stop()
    return traffic


def finish(deployment, traffic):
    deployment.write(traffic.batches(36_000))
    deployment.close_clicks(int(traffic.time_of(traffic.position)))


def test_offsets_lost_to_retention_stop_the_trainer_until_the_gap_is_accepted(deployment):
    traffic = halfway(deployment)
    before = deployment.newest()["examples"]
    for topic in (deployment.impressions, deployment.clicks):
        delete_records(deployment, topic.name)
    finish(deployment, traffic)
    error = deployment.cli("run", code=4).stderr
    assert "retention has deleted offsets" in error
    assert "--accept-gap" in error

    trainer = deployment.start("run", "--accept-gap")
    trainer.until(lambda: trainer.metric("impressions_total") == 36_000)
    skipped = trainer.metric("impressions_total", outcome="skipped")
    trainer.stop()
    assert skipped > 0, "their first clicks may be among those that were deleted"
    assert deployment.newest()["examples"] == before + 36_000 - skipped


def test_a_topic_made_again_is_noticed_live_and_at_restart(deployment):
    traffic = halfway(deployment)
    trainer, topic = deployment.start().reaches("holding"), deployment.clicks.name
    deployment.cluster.client.delete_topics([topic])[topic].result()
    until(lambda: not deployment.cluster.partition_count(topic))
    finish(deployment, traffic)
    assert topic in trainer.ends(4)
    assert f"{topic} was deleted and made again" in deployment.cli("run", code=4).stderr

    before, trainer = deployment.newest()["examples"], deployment.start("run", "--accept-gap")
    trainer.until(lambda: (trainer.metric("impressions_total") or 0) >= 71_999 - before)
    lost = trainer.metric("impressions_total", outcome="skipped")
    assert -1 <= lost - (36_000 - before) < 100, "the first hour's clicks went with the topic"


def test_added_partitions_are_read_from_their_first_record(deployment):
    traffic = halfway(deployment)
    trainer = deployment.start().reaches("holding")
    deployment.cluster.grow_topic(deployment.impressions.name, 5)
    trainer.says("now has 5 partitions")
    trainer.stop()
    deployment.clicks = deployment.clicks._replace(partitions=3)
    deployment.cluster.grow_topic(deployment.clicks.name, 3)
    finish(deployment, traffic)
    report = deployment.replay("--flush")
    assert report["impressions"]["positive"] + report["impressions"]["negative"] == 72_000
    deployment.learns_all_of(deployment.start(), report)


def test_clicks_that_stop_for_an_hour_hold_training_and_their_backlog_changes_nothing(deployment):
    traffic = Traffic(6, events_per_second=10)
    deployment.write(traffic.batches(36_000, drain=False))
    hour = traffic.next(36_000)
    none = Messages([], [], hour.times[:0])
    deployment.write([type("EventBatch", (), {"impressions": hour.impressions, "clicks": none})])
    trainer = deployment.start().reaches("holding")
    assert trainer.metric("examples_total") < 30_000

    late = hour.clicks._replace(times=hour.clicks.times + HOUR)
    deployment.write(
        [type("EventBatch", (), {"impressions": none, "clicks": late}), traffic.drain()]
    )
    deployment.close_clicks(int(traffic.time_of(72_000)))
    files = [deployment.directory / name for name in ("impressions", "clicks")]
    deployment.cli("replay", "--flush", "--predictions", files[0])
    labels = {row["impression_id"]: row["label"] for row in map(json.loads, files[0].open())}
    assert [labels[name] for name in hour.ids] == hour.labels.tolist()
    deployment.learns_all_of(trainer, deployment.replay("--flush"))


def test_transactional_input_leaves_out_aborted_records_and_its_lag_reaches_zero(deployment):
    deployment.configure(join={"outage_guard": False})
    deployment.write([])
    producer = Producer(deployment.broker.properties | {"transactional.id": deployment.name})
    producer.init_transactions(30)
    traffic = Traffic(6)
    for number, batch in enumerate(traffic.batches(5000, 1000)):
        for end in (producer.commit_transaction, producer.abort_transaction)[: 1 + number % 2]:
            producer.begin_transaction()
            for topic, messages in (
                (deployment.impressions, batch.impressions),
                (deployment.clicks, batch.clicks),
            ):
                for key, value in zip(messages.keys, messages.values, strict=True):
                    producer.produce(topic.name, value, key)
            producer.flush(30)
            end(30)
    report, trainer = deployment.replay("--flush"), deployment.start()
    assert sum(report["impressions"].values()) == 5000
    deployment.learns_all_of(trainer, report)
    trainer.until(lambda: trainer.metric("lag_records") == 0)

    group = {"group.id": f"stream-ftrl.{deployment.name}"}
    with closing(Consumer(deployment.broker.properties | group)) as consumer:
        for topic in (deployment.impressions, deployment.clicks):
            ends = deployment.cluster.extent(topic.name).ends.tolist()
            wanted = [TopicPartition(topic.name, number) for number in range(len(ends))]
            until(lambda: [each.offset for each in consumer.committed(wanted, 30)] == ends)  # noqa: B023


def test_bad_records_are_counted_logged_and_copied_once_and_the_stream_goes_on(deployment):
    dead = f"{deployment.name}.dead"
    deployment.cluster.ensure_topic(dead)  # compacted, and the bad records have no key
    deployment.configure(features={"price": "number"}, dead_letters={"topic": dead})
    traffic = Traffic(6, events_per_second=10)
    deployment.write(traffic.batches(20_000, drain=False))
    now = int(traffic.time_of(20_000))
    huge = {"impression_id": "huge", "timestamp": now, "features": {"price": 1e30}}
    bad = [b"{broken\n"] * 50 + [None, b'{"timestamp":1}', b'{"impression_id":NaN}', huge]
    deployment.send(deployment.impressions.name, [(value, 0) for value in bad])
    first = deployment.start().reaches("holding")
    assert first.metric("malformed_total", input="impressions", reason="not_json") == 50
    assert first.stop().count("malformed (not_json)") == 1
    assert "partition 0, offset" in first.log

    finish(deployment, traffic)
    report, second = deployment.replay("--flush"), deployment.start()
    assert report["impressions"]["malformed"] == 54
    assert sum(report["impressions"].values()) - 56_000 == 54
    deployment.learns_all_of(second, report)
    letters = [
        (dict(message.headers())["reason"], message.value()) for message in deployment.read(dead)
    ]
    assert letters[:50] == [(b"not_json", b"{broken\n")] * 50
    assert [reason for reason, _ in letters[50:]] == [
        b"empty",
        b"bad_id",
        b"bad_id",
        b"bad_number",
    ]


def test_a_stream_of_nothing_but_malformed_records_fails_loudly(deployment):
    deployment.load(3000)
    error = deployment.cli("run", "--set", "impressions.id=uuid", code=1).stderr
    assert "impressions are malformed, most because the id is missing" in error


def test_the_id_may_be_the_key_and_the_time_the_timestamp(deployment):
    deployment.load(5000)
    plain = deployment.replay("--flush")
    deployment.configure(impressions={"id": "$key", "time": "$timestamp", "request_id": None})
    assert deployment.replay("--flush") == plain
