"""`snapshots delete`: finds the topics and groups that are one model's alone, and deletes them."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import Any, NamedTuple

from confluent_kafka import ConsumerGroupState, KafkaError, KafkaException

from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.join.workers.takeover import examples_owner
from stream_ftrl.snapshots.checkpoints import checkpoints_owner
from stream_ftrl.snapshots.weights.log import weights_owner
from stream_ftrl.sources.kafka.failures import attempts, explain
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster
from stream_ftrl.trainer.operations import is_trainer_running

_GROUP_SUFFIXES = ("", ".writer", ".status", ".join", ".join.early")
_ABSENT = KafkaError.GROUP_ID_NOT_FOUND, KafkaError.UNKNOWN_TOPIC_OR_PART


class Belongings(NamedTuple):
    """What a model has in Kafka."""

    topics: list[str]
    groups: list[str]
    spared: dict[str, str]
    """The topics that its settings name and that are not its own, each with the reason."""


class Deletion:
    """The deletion of one model."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = Cluster.connect(settings.client)
        self._admin = self._cluster.client

    def check_stopped(self) -> None:
        """Raise if a trainer or a worker of the model runs."""
        name = self._settings.name
        for group, members in self._groups().items():
            if members:
                raise StreamFtrlError(
                    f"`join` workers of {name} are running: the group {group} has members. Stop "
                    "them first. One that was killed stays a member until its session times out."
                )
        if is_trainer_running(self._settings):
            raise StreamFtrlError(
                f"a trainer of {name} is running, and would make its topics again. Stop it first."
            )

    def belongings(self) -> Belongings:
        """Return the model's topics and groups that exist."""
        settings = self._settings
        candidates = {
            "checkpoints": (settings.topic("checkpoints"), checkpoints_owner),
            "weights": (settings.topic("weights"), weights_owner),
            "examples": (settings.topic("examples"), examples_owner),
            "examples.early": (settings.early_topic, examples_owner),
        }
        topics = []
        spared = {}
        for kind, (topic, read_owner) in candidates.items():
            if not self._cluster.partition_count(topic):
                continue
            if reason := self._reason_to_spare(topic, kind, read_owner):
                spared[topic] = reason
            else:
                topics.append(topic)
        return Belongings(topics, self._own_groups(), spared)

    def delete(self, belongings: Belongings) -> None:
        """Delete these groups and topics, and wait until the brokers no longer list the topics."""
        timeout = self._cluster.timeout
        for group in belongings.groups:
            asked = self._admin.delete_consumer_groups([group], request_timeout=timeout)
            _answer(asked, group, "Delete")
        for topic in belongings.topics:
            _answer(self._admin.delete_topics([topic], request_timeout=timeout), topic, "Delete")
        for _ in attempts(pause=0.05, timeout=timeout):
            if not any(map(self._cluster.partition_count, belongings.topics)):
                return
        raise StreamFtrlError("the topics were deleted, but the brokers still list one. Try again.")

    def _reason_to_spare(
        self, topic: str, kind: str, read_owner: Callable[[TopicLog], str | None]
    ) -> str | None:
        """Return why a topic is not the model's own, or None if it is."""
        settings = self._settings
        if topic in (*settings.input_topics.split(","), settings.dead_letters.topic):
            return "it holds input or dead letters"
        with TopicLog(settings.client, topic) as topic_log:
            owner = read_owner(topic_log)
        if owner:
            return None if owner == settings.name else f"it belongs to the model {owner}"
        # It is empty, or from a release that named no owner, or not a model's at all.
        return None if topic == f"{settings.name}.{kind}" else "nothing in it names this model"

    def _groups(self) -> dict[str, int]:
        """Return how many members each of the model's groups has, for those that exist."""
        members = {}
        for suffix in _GROUP_SUFFIXES:
            group = f"stream-ftrl.{self._settings.name}{suffix}"
            asked = self._admin.describe_consumer_groups(
                [group], request_timeout=self._cluster.timeout
            )
            found = _answer(asked, group, "Describe")
            if found and found.state != ConsumerGroupState.DEAD:
                members[group] = len(found.members)
        return members

    def _own_groups(self) -> list[str]:
        """Return the model's groups that exist, and that no other model shares."""
        try:
            topics = self._admin.list_topics(timeout=self._cluster.timeout).topics
        except KafkaException as failure:
            raise explain(failure.args[0]) from None
        return [group for group in self._groups() if not self._is_shared(group, topics)]

    def _is_shared(self, group: str, topics: Container[str]) -> bool:
        """Return whether another model has a group of this name, as `m.join` and `m` do."""
        stem = group.removeprefix("stream-ftrl.")
        others = {stem.removesuffix(suffix) for suffix in _GROUP_SUFFIXES} - {self._settings.name}
        return any(f"{other}.checkpoints" in topics for other in others)


def _answer(asked: dict[str, Future[Any]], name: str, operation: str) -> Any:
    """Return the result of a request about a topic or a group, or None if there is no such."""
    try:
        return asked[name].result()
    except KafkaException as failure:
        if failure.args[0].code() in _ABSENT:
            return None
        raise explain(failure.args[0], name, operation) from None
