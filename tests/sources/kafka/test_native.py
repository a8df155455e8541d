"""The compiled reader, against what confluent-kafka itself gives for the same records."""

import ctypes
import json
import logging
import random
import time
import tomllib
from contextlib import closing
from pathlib import Path

import confluent_kafka
import numpy as np
import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition, cimpl
from confluent_kafka.admin import AdminClient, NewTopic

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.sources.kafka import native
from stream_ftrl.sources.kafka.fetching import FETCH_MEMORY
from stream_ftrl.sources.kafka.native import (
    READ_BYTES,
    WORKING_VERSIONS,
    BatchReader,
    check_layout,
)
from stream_ftrl.sources.kafka.source import TopicSource
from stream_ftrl.sources.kafka.topics import InputTopics

SCHEMA_ID = "__value_schema_id"
NONE_PAUSED = np.zeros(0, np.int64)


@pytest.fixture
def topics(broker, unique_name):
    """One name starts with the other."""
    names, admin = [unique_name, f"{unique_name}-2"], AdminClient(broker.properties)
    for made in admin.create_topics([NewTopic(name, 2, 1) for name in names]).values():
        made.result()
    yield names
    for deleted in admin.delete_topics(names).values():
        deleted.result()


def write(broker, records, **properties):
    producer = Producer(broker.properties | {"enable.idempotence": True} | properties)
    for record in records:
        producer.produce(**record)
    assert producer.flush(60) == 0


def consumer_of(broker, partitions, **properties):
    rules = {"group.id": "test", "enable.auto.commit": False, "enable.partition.eof": True}
    consumer = Consumer(broker.properties | rules | {"fetch.wait.max.ms": 10} | properties)
    consumer.assign([TopicPartition(*each) for each in partitions])
    return closing(consumer)


def read(reader, timeout=0.05):
    return reader.read(timeout, 4, 2**24, NONE_PAUSED, schema_headers=False)


def first_notice(reader):
    return next(notices[0] for _ in range(600) if (notices := read(reader)[1]))


def test_it_gives_what_the_python_client_gives(broker, topics):
    draw = random.Random(1)
    sizes = [None, 0, 1, 7, 300] * 200 + [200_000]

    def blob():
        return None if (size := draw.choice(sizes)) is None else draw.randbytes(size)

    partitions = [(topic, partition) for partition in range(2) for topic in topics]
    write(
        broker,
        [
            {"topic": topic, "partition": partition, "key": blob(), "value": blob()}
            | {"timestamp": draw.randrange(1, 2**40), "headers": {SCHEMA_ID: b"unread"}}
            for topic, partition in draw.choices(partitions, k=6000)
        ],
    )
    expected, found, expected_ends, ends = [], [], {}, {}
    with consumer_of(broker, [(*each, 0) for each in partitions]) as consumer:
        while len(expected_ends) < 4:
            message = consumer.poll(60)
            slot, offset = (
                partitions.index((message.topic(), message.partition())),
                message.offset(),
            )
            if message.error():
                expected_ends[slot] = offset, message.error().code()
            else:
                blobs = message.key() or b"", message.value() or b""
                expected.append((slot, offset, message.timestamp()[1], *blobs))
    with consumer_of(broker, [(*each, 0) for each in partitions]) as consumer:
        reader, batches = BatchReader(consumer, topics, keys=True), []
        while len(ends) < 4:
            records, notices = read(reader)
            batches.append(records)
            ends |= {slot: (offset, error.code()) for error, slot, offset in notices}
    for *numbers, keys, values, _ in batches:
        blobs = [map(each.item, range(each.size)) for each in (keys, values)]
        found += zip(*numbers, *blobs, strict=True)
    assert len(expected) == 6000
    assert sorted(found) == sorted(expected)
    assert ends == expected_ends


def test_a_schema_id_in_the_header_goes_in_front_of_the_value(broker, topics):
    guid = b"\x01" + bytes(range(16))
    cases = [
        (b"body", [("trace", b"x"), (SCHEMA_ID, guid)], guid + b"body"),
        (b"body", [(SCHEMA_ID, b"older"), (SCHEMA_ID, guid)], guid + b"body"),
        (b"", [(SCHEMA_ID, guid)], guid),
        (None, [(SCHEMA_ID, guid)], b""),
        (b"body", [(SCHEMA_ID, None)], b"body"),
        (b"body", [("__key_schema_id", guid)], b"body"),
        (b"body", [], b"body"),
    ]
    target = {"topic": topics[0], "partition": 0}
    write(broker, [target | {"value": value, "headers": headers} for value, headers, _ in cases])
    with closing(TopicSource(broker.properties, topics[0], 1, keys=True, bounded=True)) as source:
        source.schema_headers, found = True, []
        source.add([0], np.array([0]), np.array([len(cases)]))
        while not source.exhausted.all():
            values = source.read(0.05).values
            found += map(values.item, range(values.size))
    assert found == [value for *_, value in cases]


@pytest.mark.parametrize("slot_bytes", [2**30, 2**20])
def test_a_read_ends_at_a_number_of_bytes(broker, topics, slot_bytes):
    record = {"topic": topics[0], "partition": 0, "value": bytes(MAX_RECORD_BYTES)}
    write(broker, [record] * 100, **{"compression.type": "zstd"})
    with consumer_of(broker, [(topics[0], 0, 0)]) as consumer:
        reader = BatchReader(consumer, topics, keys=False)
        sizes = []
        while sum(sizes) < 100 * MAX_RECORD_BYTES:
            records, _ = reader.read(0.5, 4, slot_bytes, NONE_PAUSED, schema_headers=False)
            sizes.append(len(records.values.data))
    assert max(sizes) <= min(READ_BYTES, slot_bytes) + MAX_RECORD_BYTES


@pytest.mark.parametrize("codec", ["zstd", "gzip", "lz4"])
def test_librdkafka_holds_few_bytes_however_well_they_were_compressed(broker, topics, codec):
    """All of the topic would fit into one fetch of the usual size."""
    size, count = 20_000, 10_000
    record = {"topic": topics[0], "partition": 0, "value": b"x" * size}
    write(broker, [record] * count, **{"compression.type": codec, "linger.ms": 100})
    held = []

    def on_statistics(text):
        held.append(json.loads(text)["rxmsg_bytes"] - size * int(source.positions[0]))

    properties = broker.properties | {"stats_cb": on_statistics, "statistics.interval.ms": 5}
    with closing(TopicSource(properties, topics[0], 1, keys=False, bounded=True)) as source:
        source.add([0], np.array([0]), np.array([count]))
        while not source.exhausted.all():
            source.read(0.05)
            time.sleep(0.02)  # so that fetching gets ahead
    assert 0 < max(held) <= 2 * READ_BYTES + 1.25 * FETCH_MEMORY


def test_an_error_comes_with_its_slot_and_text(broker, topics):
    with consumer_of(broker, [(topics[1], 1, 99)], **{"auto.offset.reset": "error"}) as consumer:
        error, slot, _ = first_notice(BatchReader(consumer, topics, keys=False))
    assert (error.code(), slot) == (KafkaError._AUTO_OFFSET_RESET, 3)
    assert "Offset out of range" in error.str()


def test_log_lines_are_handed_on_during_a_read(broker, topics, caplog):
    logs = {"logger": logging.getLogger("native"), "debug": "fetch"}
    with consumer_of(broker, [(topics[0], 0, 0)], **logs) as consumer:
        with caplog.at_level(logging.DEBUG, "native"):
            first_notice(BatchReader(consumer, topics, keys=False))
        assert "FETCH" in caplog.text


def test_what_a_callback_raises_comes_out_of_the_read(broker):
    failures = [ZeroDivisionError()]

    def on_statistics(_text):
        if failures:
            raise failures.pop()

    callbacks = {"stats_cb": on_statistics, "statistics.interval.ms": 10}
    with consumer_of(broker, [], **callbacks) as consumer, pytest.raises(ZeroDivisionError):
        first_notice(BatchReader(consumer, ["topic"], keys=False))


def test_a_consumers_first_member_is_its_handle_until_it_is_closed():
    consumer = Consumer({"group.id": "test", "client.id": "known", "log_level": 0})
    name_of = ctypes.CDLL(cimpl.__file__).rd_kafka_name
    name_of.restype = ctypes.c_char_p
    handle = ctypes.c_void_p.from_address(id(consumer) + object.__basicsize__)
    assert name_of(handle).startswith(b"known#consumer")
    consumer.close()
    with pytest.raises(RuntimeError, match="closed"):
        read(BatchReader(consumer, ["topic"], keys=False))


def starting_with(word):
    """A class of consumers whose first member is this number: a float keeps its bits there."""

    class Misplaced(float):
        def __new__(cls, _properties):
            return super().__new__(cls, np.uint64(word).view(np.float64))

        def close(self):
            pass

    assert native._handle_of(Misplaced({})) == word
    return Misplaced


class Wrapper:
    """Its first member points to a Python object, behind which the handle is."""

    __slots__ = ("consumer",)

    def __init__(self, properties):
        self.consumer = Consumer(properties)

    def close(self):
        self.consumer.close()


class Memberless:
    __slots__ = ()

    def __init__(self, _properties):
        pass


class NeverNull(Consumer):
    def close(self):
        """Its handle would not tell that it is closed."""


@pytest.mark.parametrize(
    "kind",
    [*map(starting_with, [0, 1, 0xDEAD << 32, 2**64 - 2**53]), Wrapper, Memberless, NeverNull],
)
def test_another_layout_is_refused_with_the_versions_that_work(kind):
    consumer = kind({"group.id": "test", "log_level": 0})
    with pytest.raises(StreamFtrlError) as refusal:
        BatchReader(consumer, ["topic"], keys=False)
    assert f"confluent-kafka {confluent_kafka.__version__} " in str(refusal.value)
    assert f"confluent-kafka{WORKING_VERSIONS}" in str(refusal.value)


def test_a_library_without_the_functions_is_refused_before_any_topic_is_opened(monkeypatch):
    monkeypatch.setattr(native, "_LIBRARY", ctypes.CDLL(np._core._multiarray_umath.__file__))
    check_layout.cache_clear()
    with pytest.raises(StreamFtrlError, match="not laid out as stream-ftrl needs"):
        InputTopics({})


def test_the_versions_that_work_are_those_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert f"confluent-kafka{WORKING_VERSIONS}" in project["dependencies"]
