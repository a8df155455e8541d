"""Finding topics, and making those that this program writes."""

import logging
import time
from collections.abc import Mapping

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.client import Properties, UnreachableError, admin, explain

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15.0

COMPACTED = {
    "cleanup.policy": "compact",
    # The segment being written is never compacted, so it has to be closed now and then.
    "segment.bytes": str(128 * 2**20),
    "segment.ms": str(3_600_000),
    "min.cleanable.dirty.ratio": "0.2",
    "max.message.bytes": str(2**20),
}
"""Settings of a snapshot topic: records go when the writer retires them, and never by age."""


def ensure_topic(
    properties: Properties, name: str, partitions: int = 1, config: Mapping[str, str] = COMPACTED
) -> int:
    """Make the topic unless it exists, and return its number of partitions."""
    client = admin(properties)
    if found := _partition_count(client, name):
        if config.get("cleanup.policy") == "compact" and not _is_built_in(client, name):
            _warn_unless_compacted(client, name)
        return found
    if _is_built_in(client, name):
        client = admin(properties, allow_auto_create_topics=True)  # its only way to make one
    else:
        _create(client, name, partitions, config)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := _partition_count(client, name)):
        if time.monotonic() > deadline:
            raise UnreachableError(f"the topic {name} was created, but no broker serves it.")
        time.sleep(0.05)
    return found


def partition_count(properties: Properties, name: str) -> int:
    """0 if there is no such topic."""
    return _partition_count(admin(properties), name)


def topic_id(properties: Properties, name: str) -> str | None:
    """What tells a topic from an earlier one of its name. None where brokers give no ids."""
    client = admin(properties)
    if _is_built_in(client, name):
        return None
    try:
        answers = client.describe_topics(TopicCollection([name]), request_timeout=TIMEOUT_SECONDS)
        uuid = answers[name].result().topic_id
    except KafkaException as failure:
        raise explain(failure.args[0], name, "Describe") from None
    given = uuid.get_most_significant_bits() or uuid.get_least_significant_bits()
    return str(uuid) if given else None


def _partition_count(client: AdminClient, name: str) -> int:
    try:
        topic = client.list_topics(name, timeout=TIMEOUT_SECONDS).topics[name]
    except KafkaException as failure:
        raise explain(failure.args[0], name) from None
    if topic.error is None:
        return len(topic.partitions)
    if topic.error.code() in (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE):
        return 0
    raise explain(topic.error, name, "Describe")


def _is_built_in(client: AdminClient, name: str) -> bool:
    """librdkafka's own cluster lets most admin requests time out."""
    try:
        cluster = client.list_topics(name, timeout=TIMEOUT_SECONDS).cluster_id
    except KafkaException as failure:
        raise explain(failure.args[0], name) from None
    return str(cluster).startswith("mockCluster")


def _create(client: AdminClient, name: str, partitions: int, config: Mapping[str, str]) -> None:
    topic = NewTopic(name, partitions, config=dict(config))
    try:
        client.create_topics([topic], request_timeout=TIMEOUT_SECONDS)[name].result()
    except KafkaException as failure:
        error = failure.args[0]
        if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
            wanted = "".join(f", {key}={value}" for key, value in config.items())
            raise StreamFtrlError(
                f"the topic {name} does not exist and cannot be created ({error.str()}). "
                f"Give this user the Create permission, or make it with partitions={partitions}"
                f"{wanted}."
            ) from None


def _warn_unless_compacted(client: AdminClient, name: str) -> None:
    resource = ConfigResource(ResourceType.TOPIC, name)
    try:
        answers = client.describe_configs([resource], request_timeout=TIMEOUT_SECONDS)
        config = {key: entry.value for key, entry in answers[resource].result().items()}
    except KafkaException as failure:
        log.info("cannot check that %s is compacted: %s", name, failure.args[0].str())
        return
    policy = config.get("cleanup.policy", "compact")
    expires = (config.get("retention.ms"), config.get("retention.bytes")) != ("-1", "-1")
    if "delete" in policy and expires:
        harm = "retention can delete the only snapshot"
    elif "compact" not in policy:
        harm = "it grows without end"
    else:
        return
    log.warning("%s has cleanup.policy=%s, so %s. Set cleanup.policy=compact.", name, policy, harm)
