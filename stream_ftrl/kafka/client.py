"""Kafka clients built from the user's properties, and their errors in the user's terms."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from stream_ftrl.errors import SettingsError, StreamFtrlError

Properties: TypeAlias = Mapping[str, Any]
_Client = TypeVar("_Client")

REFUSED_SECONDS = 3.0  # how long `connect` bears with brokers that turn it away
SILENT_SECONDS = 10.0  # and with brokers that say nothing

_DEFAULTS = {
    "client.id": "stream-ftrl",
    "allow.auto.create.topics": False,  # a broker's default topic would expire its snapshots
    "reconnect.backoff.max.ms": 2000,
}
_CONSUMER_DEFAULTS = {"group.id": "stream-ftrl", "fetch.queue.backoff.ms": 10}
_CONSUMER_RULES = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "isolation.level": "read_committed",
}
_SECRET_NAME = re.compile(r"password|passphrase|secret|\.pem$|\.config$")
_BAD_LOGIN = {KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED}
_PERMISSIONS = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "topic",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "group",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "transactional id",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "cluster",
}
_NO_TOPIC = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC}
_UNACCEPTABLE = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
}
_OUTAGE = {
    KafkaError.UNKNOWN,  # what a broker that has just thawed can answer
    KafkaError._TRANSPORT,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._RESOLVE,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._MSG_TIMED_OUT,
    KafkaError._WAIT_COORD,
    KafkaError._PURGE_QUEUE,
    KafkaError._PURGE_INFLIGHT,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.NETWORK_EXCEPTION,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    KafkaError.KAFKA_STORAGE_ERROR,
}

_library_log = logging.getLogger("stream_ftrl.librdkafka")
_library_log.setLevel(logging.WARNING)
# One set of properties serves all clients, so each would warn of those meant for the others.
_library_log.addFilter(lambda record: not record.getMessage().startswith("CONFWARN"))


class UnreachableError(StreamFtrlError):
    """No broker answers. Trying again later may help."""


def consumer(properties: Properties, **overrides: Any) -> Consumer:
    """A consumer of committed records. Overrides are spelt as in `enable_partition_eof=True`."""
    return _build(Consumer, {**_CONSUMER_DEFAULTS, **properties, **_CONSUMER_RULES}, overrides)


def producer(properties: Properties, **overrides: Any) -> Producer:
    return _build(Producer, properties, overrides)


def admin(properties: Properties, **overrides: Any) -> AdminClient:
    return _build(AdminClient, properties, overrides)


def connect(properties: Properties) -> None:
    """Return once a broker answers, or say within seconds why none does."""
    errors: list[KafkaError] = []
    client = admin({**properties, "log_level": 0}, error_cb=errors.append)
    started = time.monotonic()
    wait = 0.25
    while True:
        try:
            client.list_topics(timeout=wait)
        except KafkaException:
            client.poll(0)
        else:
            return
        for error in errors:
            if error.code() in _BAD_LOGIN:
                raise explain(error)
        causes = [e.str() for e in errors if e.code() != KafkaError._ALL_BROKERS_DOWN]
        if time.monotonic() - started > (REFUSED_SECONDS if causes else SILENT_SECONDS):
            raise UnreachableError(
                f"cannot reach Kafka at {properties.get('bootstrap.servers')}: "
                f"{causes[-1] if causes else 'no answer'}. "
                "Check bootstrap.servers and security.protocol under `kafka`."
            )
        wait *= 2


def is_outage(error: KafkaError) -> bool:
    """Whether the error can pass by itself, once the brokers are back."""
    return error.code() in _OUTAGE or error.retriable()


def is_refusal(error: KafkaError) -> bool:
    """Whether asking again would get the same answer."""
    return error.code() in {*_BAD_LOGIN, *_PERMISSIONS, *_UNACCEPTABLE}


def is_moving(error: KafkaError) -> bool:
    """A broker that has just started, or a client with old metadata, denies partitions briefly."""
    unknown = KafkaError._UNKNOWN_PARTITION, KafkaError.UNKNOWN_TOPIC_ID
    return error.code() in (*_NO_TOPIC, *unknown)


def is_passing(error: KafkaError) -> bool:
    """Whether a reader of chosen partitions, which needs no group, can simply read on."""
    no_group = error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED
    return no_group or is_outage(error) or is_moving(error)


def explain(error: KafkaError, resource: str | None = None, needs: str = "") -> StreamFtrlError:
    """The error to raise. `resource` names the topic or id in use, and `needs` its ACLs."""
    code = error.code()
    if code in _BAD_LOGIN:
        return StreamFtrlError(
            f"Kafka refused the login: {error.str()}. "
            "Check sasl.username, sasl.password and sasl.mechanism under `kafka`."
        )
    if kind := _PERMISSIONS.get(code):
        denied = f"Kafka denies permission on the {kind} {resource or 'in use'}"
        return StreamFtrlError(f"{denied}: it needs {needs or 'an ACL'} for this user.")
    if code in _NO_TOPIC:
        return StreamFtrlError(f"the topic {resource} does not exist.")
    message = f"Kafka failed{f' on {resource}' if resource else ''}: {error.str()}"
    return UnreachableError(message) if is_outage(error) else StreamFtrlError(message)


def _build(
    kind: Callable[[dict[str, Any]], _Client], properties: Properties, overrides: Properties
) -> _Client:
    dotted = {k if k.endswith("_cb") else k.replace("_", "."): v for k, v in overrides.items()}
    try:
        return kind({**_DEFAULTS, **properties, **dotted, "logger": _library_log})
    except KafkaException as failure:
        reason = _without_values(failure.args[0].str(), properties)
    except (TypeError, ValueError) as failure:
        reason = _without_values(str(failure), properties)
    raise SettingsError(f"kafka: {reason}")


def _without_values(reason: str, properties: Properties) -> str:
    """librdkafka quotes what it refuses, which may be a secret, or one under a mistyped name."""
    for name, value in properties.items():
        if _SECRET_NAME.search(name) and name in reason and "No such" not in reason:
            return f'librdkafka cannot use the property "{name}"'
        reason = reason.replace(f'value "{value}"', "value")
    return reason
