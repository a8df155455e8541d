"""What managed Kafka does otherwise."""

from concurrent.futures import Future

from confluent_kafka import KafkaError, KafkaException


def test_a_topic_whose_settings_are_refused_is_made_compacted_all_the_same(deployment, monkeypatch):
    admin, topic = deployment.cluster.client, f"{deployment.name}.made"
    create = admin.create_topics

    def strict(topics, **options):
        if len(topics[0].config) == 1:
            return create(topics, **options)
        (refusal := Future()).set_exception(KafkaException(KafkaError(KafkaError.POLICY_VIOLATION)))
        return {topic: refusal}

    monkeypatch.setattr(admin, "create_topics", strict)
    deployment.cluster.ensure_topic(topic)
    assert deployment.cluster.config(topic)["cleanup.policy"] == "compact"


def test_the_newest_time_is_found_wherever_its_record_is(deployment):
    deployment.write([])
    cluster, topic = deployment.cluster, deployment.clicks.name
    assert cluster.newest_time(cluster.extent(topic)) == -1
    events = [{"impression_id": "a", "timestamp": 10**12 + n} for n in (5, 77, 76, 3)]
    deployment.send(topic, zip(events, (0, 1, 1, 1), strict=True))
    assert cluster.newest_time(cluster.extent(topic)) == 10**12 + 77
