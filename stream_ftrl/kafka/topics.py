"""Finding topics, and making those that this program writes."""

import logging
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Self

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import ClusterMetadata, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewPartitions, NewTopic

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.client import Properties, admin, connect
from stream_ftrl.kafka.failures import UnreachableError, explain

log = logging.getLogger(__name__)

COMPACTED = {
    "cleanup.policy": "compact",
    # The segment being written is never compacted, so it has to be closed now and then.
    "segment.bytes": str(128 * 2**20),
    "segment.ms": str(3_600_000),
    "min.cleanable.dirty.ratio": "0.2",
    "max.message.bytes": str(2**20),
}
"""Settings of a snapshot topic: records go when the writer retires them, and never by age."""
_SETTING_REFUSED = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)  # by managed Kafka


def expiring(retention: int) -> dict[str, str]:
    """Settings of a topic that copies events. Only segments that are closed can expire."""
    return {"retention.ms": str(retention), "segment.ms": str(min(retention, 3_600_000))}


class Cluster:
    def __init__(self, properties: Properties, timeout: float = 15.0) -> None:
        self.properties, self.timeout = properties, timeout
        self.client = admin(properties)

    @classmethod
    def connect(cls, properties: Properties) -> Self:
        connect(properties)
        return cls(properties)

    def partition_count(self, name: str) -> int:
        """0 if there is no such topic."""
        topic = self._metadata(name).topics[name]
        if topic.error is None:
            return len(topic.partitions)
        if topic.error.code() in (
            KafkaError.UNKNOWN_TOPIC_OR_PART,
            KafkaError.LEADER_NOT_AVAILABLE,
        ):
            return 0
        raise explain(topic.error, name, "Describe")

    def topic_id(self, name: str) -> str | None:
        """What tells a topic from an earlier one of its name. None where brokers give no ids."""
        if self._is_built_in:
            return None
        try:
            answers = self.client.describe_topics(
                TopicCollection([name]), request_timeout=self.timeout
            )
            uuid = answers[name].result().topic_id
        except KafkaException as failure:
            raise explain(failure.args[0], name, "Describe") from None
        given = uuid.get_most_significant_bits() or uuid.get_least_significant_bits()
        return str(uuid) if given else None

    def config(self, name: str) -> dict[str, str]:
        """The topic's settings. Empty if they cannot be had."""
        if self._is_built_in:
            return {}
        resource = ConfigResource(ResourceType.TOPIC, name)
        try:
            answers = self.client.describe_configs([resource], request_timeout=self.timeout)
            return {key: entry.value for key, entry in answers[resource].result().items()}
        except KafkaException:
            return {}

    def ensure_topic(
        self, name: str, partitions: int = 1, config: Mapping[str, str] = COMPACTED
    ) -> int:
        """Make the topic unless it exists, and return its number of partitions."""
        if found := self.partition_count(name):
            if config is COMPACTED:
                self._warn_unless_compacted(name)
            return found
        if self._is_built_in:  # it makes a topic only when one is asked about
            admin(self.properties, allow_auto_create_topics=True).list_topics(name, self.timeout)
        else:
            self._create(name, partitions, config)
        return self._await_partitions(name, 1)

    def grow_topic(self, name: str, partitions: int) -> None:
        try:
            wanted = [NewPartitions(name, partitions)]
            self.client.create_partitions(wanted, request_timeout=self.timeout)[name].result()
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.INVALID_PARTITIONS:  # it has been grown already
                raise StreamFtrlError(
                    f"the topic {name} needs {partitions} partitions, and cannot be given them "
                    f"({failure.args[0].str()})."
                ) from None
        self._await_partitions(name, partitions)

    @cached_property
    def _is_built_in(self) -> bool:
        """librdkafka's own cluster lets most admin requests time out."""
        return str(self._metadata(None).cluster_id).startswith("mockCluster")

    def _metadata(self, name: str | None) -> ClusterMetadata:
        self.client.poll(0)  # hands librdkafka's log lines on
        try:
            return self.client.list_topics(name, timeout=self.timeout)
        except KafkaException as failure:
            raise explain(failure.args[0], name) from None

    def _await_partitions(self, name: str, least: int) -> int:
        deadline = time.monotonic() + self.timeout
        while (found := self.partition_count(name)) < least:
            if time.monotonic() > deadline:
                raise UnreachableError(f"the topic {name} was created, but no broker serves it.")
            time.sleep(0.05)
        return found

    def _create(self, name: str, partitions: int, config: Mapping[str, str]) -> None:
        topic = NewTopic(name, partitions, config=dict(config))
        try:
            self.client.create_topics([topic], request_timeout=self.timeout)[name].result()
        except KafkaException as failure:
            error = failure.args[0]
            policy = {key: config[key] for key in config if key == "cleanup.policy"}
            if error.code() in _SETTING_REFUSED and config != policy:
                left_out = ", ".join(key for key in config if key not in policy)
                log.warning("making %s without %s: %s", name, left_out, error.str())
                self._create(name, partitions, policy)
            elif error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                wanted = "".join(f", {key}={value}" for key, value in config.items())
                raise StreamFtrlError(
                    f"the topic {name} does not exist and cannot be created ({error.str()}). "
                    f"Give this user the Create permission, or make it with partitions={partitions}"
                    f"{wanted}."
                ) from None

    def _warn_unless_compacted(self, name: str) -> None:
        config = self.config(name)
        if not (config or self._is_built_in):
            log.warning(
                "cannot tell whether %s is compacted: this user lacks DescribeConfigs", name
            )
        policy = config.get("cleanup.policy", "compact")
        expires = (config.get("retention.ms"), config.get("retention.bytes")) != ("-1", "-1")
        if "delete" in policy and expires:
            harm = "retention can delete the only snapshot"
        elif "compact" not in policy:
            harm = "it grows without end"
        else:
            return
        log.warning(
            "%s has cleanup.policy=%s, so %s. Set cleanup.policy=compact.", name, policy, harm
        )
