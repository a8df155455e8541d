"""Asks the brokers about topics, and creates those that this program writes.

`Cluster` deals with a topic as a whole: its partitions, id and settings. `InputTopics` adds what a
reader of events needs: where each partition starts and ends, and which offset belongs to a time.
Its `topic` may be several names joined by commas, whose partitions are numbered by the *slots* that
`source.py` defines.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    ClusterMetadata,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourceType,
)

from stream_ftrl.batches import NO_TIMESTAMP, Ints
from stream_ftrl.errors import StreamFtrlError, UnreachableError
from stream_ftrl.sources.kafka.client import NO_ADMIN_API, Properties, admin, connect
from stream_ftrl.sources.kafka.failures import (
    attempts,
    explain,
    is_moving,
    is_outage,
    is_refusal,
    with_iam_actions,
)
from stream_ftrl.sources.kafka.native import check_layout
from stream_ftrl.sources.kafka.source import TopicSource, partition_at, slot_of

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 15.0
_BEYOND_ALL_TIMESTAMPS = 2**44  # milliseconds: the year 2527

COMPACTED = {
    "cleanup.policy": "compact",
    # The segment being written is never compacted, so it has to be closed now and then.
    "segment.bytes": str(128 * 2**20),
    "segment.ms": str(3_600_000),
    "min.cleanable.dirty.ratio": "0.2",
    "max.message.bytes": str(2**20),
}
"""Settings of a snapshot topic: records go when the writer retires them, and never by age."""
_TUNING = {"segment.bytes", "segment.ms", "min.cleanable.dirty.ratio"}
"""Settings that only make old records go sooner. Managed Kafka may refuse them."""


class MissingTopicError(StreamFtrlError):
    """The brokers know no input topic of this name."""


class TopicOffsets(NamedTuple):
    """Where an input's partitions start and end, by slot. A slot without a partition has 0."""

    topic: str
    id: str | None
    """The ids of its topics, joined by commas. None unless brokers give all of them."""
    firsts: Ints
    ends: Ints
    slots: Ints
    """The slots that have a partition, in order."""


class KnownId:
    """The first id that was known of a topic, which tells it from a later topic of its name.

    Brokers before Kafka 2.8 give no ids, and an upgrade gives one to every topic. So an id that
    appears or disappears is no sign of a replacement.
    """

    def __init__(self, first: str | None) -> None:
        self._id = first

    def replaced_by(self, now: str | None) -> bool:
        """Return whether `now` is another topic's id. If none was known, it is remembered."""
        self._id = self._id or now
        return now is not None and now != self._id


def expiring(retention: int) -> dict[str, str]:
    """Return the settings of a topic that copies events. Only closed segments can expire."""
    return {
        "cleanup.policy": "delete",  # a broker's default may be to compact
        "retention.ms": str(retention),
        "segment.ms": str(min(retention, 3_600_000)),
    }


class Cluster:
    """An admin client whose requests take up to `timeout` seconds, and fail in the user's terms."""

    def __init__(self, properties: Properties, timeout: float = _TIMEOUT_SECONDS) -> None:
        self.properties = properties
        self.timeout = timeout
        self.client = admin(properties)
        self._describes_topics = NO_ADMIN_API not in properties
        self._brokers = 1
        """How many there were at the last request for metadata."""

    @classmethod
    def connect(cls, properties: Properties) -> Self:
        """Return a cluster once a broker answers, or say within seconds why none does."""
        connect(properties)
        return cls(properties)

    def partition_count(self, name: str) -> int:
        """Return how many partitions the topic has, or 0 if there is no such topic."""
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
        """Return the id that tells a topic from an earlier one of its name, if brokers give ids."""
        if not self._describes_topics:
            return None
        try:
            futures = self.client.describe_topics(
                TopicCollection([name]), request_timeout=self.timeout
            )
            uuid = futures[name].result().topic_id
        except KafkaException as failure:
            raise explain(failure.args[0], name, "Describe") from None
        given = uuid.get_most_significant_bits() or uuid.get_least_significant_bits()
        return str(uuid) if given else None

    def config(self, name: str) -> dict[str, str]:
        """Return the topic's settings, or none if they cannot be had."""
        if not self._describes_topics:
            return {}
        resource = ConfigResource(ResourceType.TOPIC, name)
        try:
            futures = self.client.describe_configs([resource], request_timeout=self.timeout)
            return {key: entry.value for key, entry in futures[resource].result().items()}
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
        self._create(name, partitions, config)
        return self._await_partitions(name, 1)

    def grow_topic(self, name: str, partitions: int) -> None:
        """Give the topic at least this many partitions, and wait until the brokers serve them."""
        try:
            wanted = [NewPartitions(name, partitions)]
            self.client.create_partitions(wanted, request_timeout=self.timeout)[name].result()
        except KafkaException as failure:
            error = failure.args[0]
            if error.code() != KafkaError.INVALID_PARTITIONS:  # it has been grown already
                raise StreamFtrlError(
                    f"the topic {name} needs {partitions} partitions, and cannot be given them. "
                    f"{explain(error, name, 'Alter')}"
                ) from None
        self._await_partitions(name, partitions)

    def _metadata(self, name: str) -> ClusterMetadata:
        self.client.poll(0)  # hands librdkafka's log lines on
        try:
            metadata = self.client.list_topics(name, timeout=self.timeout)
        except KafkaException as failure:
            raise explain(failure.args[0], name) from None
        self._brokers = max(len(metadata.brokers), 1)
        return metadata

    def _await_partitions(self, name: str, least: int) -> int:
        """Wait until the topic has at least so many partitions, and return how many it has."""
        for _ in attempts(pause=0.05, timeout=self.timeout):
            found = self.partition_count(name)
            if found >= least:
                return found
        raise UnreachableError(f"the topic {name} was created, but no broker serves it.")

    def _create(self, name: str, partitions: int, config: Mapping[str, str]) -> None:
        """Create the topic, without its tuning if need be. It never lacks another setting."""
        error = self._request_topic(name, partitions, config)
        if error is None:
            return
        if is_outage(error):
            raise explain(error, name)
        failed = f"the topic {name} does not exist and cannot be created ({error.str()})."
        wanted = "".join(f", {key}={value}" for key, value in config.items())
        if is_refusal(error):
            raise StreamFtrlError(
                f"{failed} Give this user {with_iam_actions('topic', 'Create')}, or make it with "
                f"partitions={partitions}{wanted}."
            )
        essential = {key: value for key, value in config.items() if key not in _TUNING}
        if essential == config:
            raise StreamFtrlError(
                f"{failed} It needs partitions={partitions}{wanted}. Have the brokers allow that, "
                "or make it yourself with the nearest settings that they allow."
            )
        self._create(name, partitions, essential)
        left_out = ", ".join(key for key in config if key in _TUNING)
        log.warning("made %s without %s, so old records go later: %s", name, left_out, error.str())

    def _request_topic(
        self, name: str, partitions: int, config: Mapping[str, str]
    ) -> KafkaError | None:
        """Ask once for the topic to be created. Return the error, unless the topic now exists."""
        topic = NewTopic(name, partitions, config=dict(config))
        try:
            self.client.create_topics([topic], request_timeout=self.timeout)[name].result()
        except KafkaException as failure:
            error: KafkaError = failure.args[0]
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                return error
        return None

    def _warn_unless_compacted(self, name: str) -> None:
        """Warn if a snapshot topic that already exists can lose records, or never drops any."""
        config = self.config(name)
        if not config and self._describes_topics:
            log.warning(
                "cannot tell whether %s is compacted: this user lacks %s",
                name,
                with_iam_actions("topic", "DescribeConfigs"),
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


class InputTopics(Cluster):
    """A cluster that also finds the offsets and times of event topics, and opens them."""

    def __init__(self, properties: Properties, timeout: float = _TIMEOUT_SECONDS) -> None:
        check_layout(Consumer)  # now, before a trainer that could not read fences one that can
        super().__init__(properties, timeout)

    def source(self, topic: str, partitions: int, keys: bool, bounded: bool) -> TopicSource:
        return TopicSource(self.properties, topic, partitions, keys, bounded, self._brokers)

    def extent(self, topic: str, stable: bool = False) -> TopicOffsets:
        """Return where the input's partitions start and end now. Raises `MissingTopicError`.

        Stable ends stop at open transactions. The others are the high watermarks.
        """
        names = topic.split(",")
        found: list[int] = []
        for name in names:
            count = self.partition_count(name)
            if not count:
                unknown = KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART)
                raise MissingTopicError(str(explain(unknown, name)))
            found += (slot_of(topic, name, number) for number in range(count))
        slots = np.sort(found)
        ids = list(filter(None, map(self.topic_id, names)))
        joined = ",".join(ids) if len(ids) == len(names) else None  # an upgrade may be under way
        firsts, _ = self._look_up(topic, slots, OffsetSpec.earliest())  # type: ignore[no-untyped-call]
        ends, _ = self._look_up(topic, slots, OffsetSpec.latest(), stable)  # type: ignore[no-untyped-call]
        return TopicOffsets(topic, joined, firsts.clip(0), ends.clip(0), slots)

    def offsets_at(self, extent: TopicOffsets, since: int) -> Ints:
        """Return each slot's first offset with a timestamp from `since` on, or else its end."""
        spec = OffsetSpec.for_timestamp(max(since, 0))
        offsets, _ = self._look_up(extent.topic, extent.slots, spec)
        return np.where(offsets < 0, extent.ends, np.minimum(offsets, extent.ends))

    def oldest_times(self, extent: TopicOffsets) -> Ints:
        """Return the timestamp of each slot's first record, or NO_TIMESTAMP if it is empty."""
        offsets, times = self._look_up(extent.topic, extent.slots, OffsetSpec.for_timestamp(0))
        return np.where(offsets < 0, NO_TIMESTAMP, times)

    def newest_time(self, extent: TopicOffsets) -> int:
        """Return the highest timestamp, or NO_TIMESTAMP.

        It is found by bisection, since asking for it needs ListOffsets v7, without which some
        brokers answer with the oldest.
        """
        found = NO_TIMESTAMP
        beyond = _BEYOND_ALL_TIMESTAMPS
        while beyond - found > 1:
            middle = (found + beyond) // 2
            spec = OffsetSpec.for_timestamp(middle)
            offsets, times = self._look_up(extent.topic, extent.slots, spec)
            later = times[(offsets >= 0) & (times >= middle)]
            if len(later):
                found = int(later.max())
            else:
                beyond = middle
        return found

    def retention(self, topic: str) -> int | None:
        """Return for how many milliseconds records stay. None if for ever, or if unknown."""
        limits = [
            int(config.get("retention.ms", -1))
            for config in map(self.config, topic.split(","))
            if "delete" in config.get("cleanup.policy", "delete")
        ]
        return min((limit for limit in limits if limit >= 0), default=None)

    def _look_up(
        self, topic: str, slots: Ints, spec: Any, stable: bool = False
    ) -> tuple[Ints, Ints]:
        """Return the offset and timestamp that `spec` finds in each slot, or -1 for none."""
        wanted = dict.fromkeys((TopicPartition(*partition_at(topic, slot)) for slot in slots), spec)
        isolation = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        for attempt in attempts(pause=0.1, timeout=self.timeout):
            if attempt:
                for name in topic.split(","):
                    self.partition_count(name)  # renews the client's metadata
            try:
                futures = self.client.list_offsets(
                    wanted, isolation_level=isolation, request_timeout=self.timeout
                )
                found = [futures[partition].result() for partition in wanted]
            except KafkaException as failure:
                error = failure.args[0]
                if not (is_moving(error) or is_outage(error)):
                    break
            else:
                offsets, times = np.full((2, slots[-1] + 1), -1)
                offsets[slots] = [each.offset for each in found]
                times[slots] = [each.timestamp for each in found]
                return offsets, times
        raise explain(error, topic, "Describe")
