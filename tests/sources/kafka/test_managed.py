"""What managed Kafka does otherwise."""

from concurrent.futures import Future

import pytest
from confluent_kafka import KafkaError, KafkaException

from stream_ftrl.config.base import DAY
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.sources.kafka.topics import COMPACTED, expiring
from tests.harness import until

# All that can be set, by AWS's "Configuration properties for MSK Serverless clusters".
MSK_SERVERLESS = {
    "cleanup.policy",
    "compression.type",
    "max.message.bytes",
    "message.timestamp.difference.max.ms",
    "message.timestamp.type",
    "retention.bytes",
    "retention.ms",
}


def allow_only(settings, cluster, monkeypatch, code=KafkaError.POLICY_VIOLATION):
    create = cluster.client.create_topics

    def strict(topics, **options):
        [topic] = topics
        refused = sorted(topic.config.keys() - settings)
        if not refused:
            return create(topics, **options)
        answer = Future()
        answer.set_exception(KafkaException(KafkaError(code, f"cannot set {refused[-1]}")))
        return {topic.topic: answer}

    monkeypatch.setattr(cluster.client, "create_topics", strict)


@pytest.mark.parametrize("code", ["POLICY_VIOLATION", "INVALID_CONFIG", "INVALID_REQUEST"])
@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (COMPACTED, {"cleanup.policy": "compact", "max.message.bytes": "1048576"}),
        (expiring(90 * DAY), {"cleanup.policy": "delete", "retention.ms": "7776000000"}),
    ],
)
def test_refused_tuning_costs_no_other_setting(deployment, monkeypatch, caplog, config, kept, code):
    cluster, topic = deployment.cluster, deployment.name
    allow_only(MSK_SERVERLESS, cluster, monkeypatch, getattr(KafkaError, code))
    cluster.ensure_topic(topic, config=config)
    assert kept.items() <= until(lambda: cluster.config(topic)).items()
    assert f"made {topic} without segment." in caplog.text


@pytest.mark.parametrize(
    ("config", "refused"), [(COMPACTED, "cleanup.policy"), (expiring(DAY), "retention.ms")]
)
def test_no_topic_is_made_without_an_essential_setting(deployment, monkeypatch, config, refused):
    cluster, topic = deployment.cluster, deployment.name
    allow_only(MSK_SERVERLESS - {refused}, cluster, monkeypatch)
    with pytest.raises(StreamFtrlError, match=rf"\(cannot set {refused}\)\. It needs .*{refused}="):
        cluster.ensure_topic(topic, config=config)
    assert not cluster.partition_count(topic)


def test_the_newest_time_is_found_wherever_its_record_is(deployment):
    deployment.write([])
    cluster, topic = deployment.cluster, deployment.clicks.name
    assert cluster.newest_time(cluster.extent(topic)) == -1
    events = [{"impression_id": "a", "timestamp": 10**12 + n} for n in (5, 77, 76, 3)]
    deployment.send(topic, zip(events, (0, 1, 1, 1), strict=True))
    assert cluster.newest_time(cluster.extent(topic)) == 10**12 + 77
