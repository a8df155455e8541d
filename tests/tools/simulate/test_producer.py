import json
import zlib

import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.tools.simulate.messages import Topic, produce
from tests.traffic import Traffic


def read(properties, topic):
    consumer = Consumer({**properties, "group.id": "test", "enable.partition.eof": True})
    partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
    messages, ends = [], 0
    while ends < len(partitions):
        message = consumer.poll(60)
        if message.error():
            assert message.error().code() == KafkaError._PARTITION_EOF
            ends += 1
        else:
            messages.append(message)
    consumer.close()
    return messages


def assert_holds(messages, written):
    assert sorted(m.value() for m in messages) == sorted(v for part in written for v in part.values)
    latest = {}
    for message in messages:
        event = json.loads(message.value())
        assert message.key().decode() == event["impression_id"]
        assert message.timestamp()[1] == event["timestamp"]
        assert event["timestamp"] >= latest.get(message.partition(), 0)
        latest[message.partition()] = event["timestamp"]


def test_real_kafka_gets_every_event_under_its_key_and_time(broker, unique_name):
    properties = {"bootstrap.servers": broker.address, "queue.buffering.max.messages": "500"}
    shown, clicked = Topic(f"{unique_name}.i", partitions=6), Topic(f"{unique_name}.c", "crc32", 3)
    batches = list(Traffic(4).batches(3000, 1000))
    produce(properties, batches, shown, clicked)

    properties = {"bootstrap.servers": broker.address}
    impressions, clicks = read(properties, shown.name), read(properties, clicked.name)
    assert_holds(impressions, [batch.impressions for batch in batches])
    assert_holds(clicks, [batch.clicks for batch in batches])
    assert all(m.partition() == zlib.crc32(m.key()) % 3 for m in clicks)
    assert {m.partition() for m in impressions} == set(range(6))
    assert any(m.partition() != zlib.crc32(m.key()) % 6 for m in impressions)
    admin, resource = AdminClient(properties), ConfigResource("topic", shown.name)
    assert admin.describe_configs([resource])[resource].result()["retention.ms"].value == "-1"


def test_the_built_in_cluster_gets_them_too():
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (node,) = cluster.list_topics(timeout=30).brokers.values()
    properties = {"bootstrap.servers": f"{node.host}:{node.port}"}
    for name in ("impressions", "clicks"):
        cluster.list_topics(name, timeout=30)  # which creates it
    batches = list(Traffic(4).batches(1000))
    produce(properties, batches, Topic("impressions"), Topic("clicks"))
    assert_holds(read(properties, "impressions"), [batch.impressions for batch in batches])
    assert_holds(read(properties, "clicks"), [batch.clicks for batch in batches])


def test_a_record_that_the_broker_refuses_is_an_error(broker, unique_name):
    batches = Traffic(2, start=9_000_000_000_000).batches(10)
    with pytest.raises(StreamFtrlError, match=f"{unique_name}.*(validate|timestamp)"):
        produce({"bootstrap.servers": broker.address}, batches, *[Topic(unique_name)] * 2)
