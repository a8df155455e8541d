"""What to do when Kafka fails: tell which errors pass, wait those out, and explain the others.

Every wait for Kafka is a loop over `attempts`. Its body makes a request and leaves the loop once
that succeeds. An error that does not pass by itself is raised, in the user's terms, by `explain`.
"""

import itertools
import math
import threading
import time
from collections.abc import Iterator

from confluent_kafka import KafkaError

from stream_ftrl.errors import StreamFtrlError, UnreachableError

BAD_LOGIN = {KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED}
_PERMISSIONS = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "topic",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "group",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "transactional id",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "cluster",
}
_IAM_ACTIONS = {
    "topic": {
        "Describe": "DescribeTopic",
        "DescribeConfigs": "DescribeTopicDynamicConfiguration",
        "Read": "ReadData",
        "Write": "WriteData",
        "Create": "CreateTopic",
        "Alter": "AlterTopic",
        "Delete": "DeleteTopic",
    },
    "group": {"Describe": "DescribeGroup", "Read": "AlterGroup", "Delete": "DeleteGroup"},
    "transactional id": {"Describe": "DescribeTransactionalId", "Write": "AlterTransactionalId"},
    "cluster": {"IdempotentWrite": "WriteDataIdempotently"},
}
"""What Amazon MSK's IAM calls each operation on each kind of resource."""
_NO_TOPIC = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC}
_MOVING = {
    *_NO_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError.INCONSISTENT_TOPIC_ID,
    106,  # FETCH_SESSION_TOPIC_ID_ERROR, for which librdkafka has no name
}
_UNACCEPTABLE = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
}
_CONNECTION_LOST = {
    KafkaError._TRANSPORT,
    KafkaError._SSL,  # a broker that goes down in mid-handshake
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._RESOLVE,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._MSG_TIMED_OUT,
    KafkaError._PURGE_QUEUE,
    KafkaError._PURGE_INFLIGHT,
    # With all brokers down, librdkafka drops what it knew of them, and the requests under way.
    KafkaError._DESTROY,
    KafkaError._DESTROY_BROKER,
    KafkaError._UNKNOWN_BROKER,
    KafkaError._NODE_UPDATE,
    KafkaError._OUTDATED,
    KafkaError._PARTIAL,
    KafkaError._RETRY,
    KafkaError._WAIT_CACHE,
    KafkaError._WAIT_COORD,
}
# `KafkaError.retriable` is set by transactional calls alone. A test holds this to Kafka's own list.
_BROKER_NOT_READY = {
    KafkaError.UNKNOWN,  # what a broker that has just thawed can answer
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.NETWORK_EXCEPTION,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.LISTENER_NOT_FOUND,
    KafkaError.KAFKA_STORAGE_ERROR,
    KafkaError.THROTTLING_QUOTA_EXCEEDED,
    KafkaError.NOT_CONTROLLER,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.CONCURRENT_TRANSACTIONS,
    KafkaError.UNSTABLE_OFFSET_COMMIT,
    KafkaError.FETCH_SESSION_ID_NOT_FOUND,
    KafkaError.INVALID_FETCH_SESSION_EPOCH,
}
_OUTAGE = _CONNECTION_LOST | _BROKER_NOT_READY


def attempts(
    pause: float, timeout: float = math.inf, stop: threading.Event | None = None
) -> Iterator[int]:
    """Yield 0, 1, 2, ... with `pause` seconds between them, for a loop that retries a request.

    The loop runs out when an attempt ends more than `timeout` seconds after the first began, or
    when `stop` is set. That cuts a pause short, and no attempt begins after it.
    """
    stop = stop or threading.Event()
    deadline = time.monotonic() + timeout
    for attempt in itertools.count():
        if stop.is_set():
            return
        yield attempt
        if time.monotonic() > deadline:
            return
        stop.wait(pause)


def is_outage(error: KafkaError) -> bool:
    """Return whether the error can pass by itself, once the brokers are back."""
    return error.code() in _OUTAGE or error.retriable()


def is_refusal(error: KafkaError) -> bool:
    """Return whether the login, the ACLs or the record is refused, so that no retry can help."""
    return error.code() in {*BAD_LOGIN, *_PERMISSIONS, *_UNACCEPTABLE}


def is_moving(error: KafkaError) -> bool:
    """Return whether the error says that a topic or partition is unknown.

    That may pass: a broker that has just started, or a client with old metadata, says so briefly.
    """
    return error.code() in _MOVING


def is_passing(error: KafkaError) -> bool:
    """Return whether a reader of chosen partitions, which needs no group, can simply read on."""
    no_group = error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED
    return no_group or is_outage(error) or is_moving(error)


def with_iam_actions(kind: str, operations: str) -> str:
    """Return a phrase that names ACL operations, followed by their names in MSK's IAM."""
    named = {"Describe", *operations.replace(",", " ").split()}  # IAM never implies Describe
    actions = [action for name, action in _IAM_ACTIONS[kind].items() if name in named]
    return f"{operations} (in MSK's IAM: {', '.join(actions)})" if actions else operations


def explain(error: KafkaError, resource: str | None = None, needs: str = "") -> StreamFtrlError:
    """Return the error for the user. `resource` names the topic or id, and `needs` its ACLs."""
    code = error.code()
    if code in BAD_LOGIN:
        return StreamFtrlError(
            f"Kafka refused the login: {error.str()}. "
            "Check sasl.username, sasl.password and sasl.mechanism under `kafka`. "
            "MSK's IAM needs the action Connect on the cluster."
        )
    if code == KafkaError.CLUSTER_AUTHORIZATION_FAILED and "Write" in needs:
        # Apache Kafka says this to an idempotent producer that may write to no topic at all.
        return StreamFtrlError(
            "Kafka denies permission to write idempotently: this user needs "
            f"{with_iam_actions('topic', needs)} on the topic {resource}, and some brokers also "
            f"ask for {with_iam_actions('cluster', 'IdempotentWrite')} on the cluster."
        )
    if kind := _PERMISSIONS.get(code):
        denied = f"Kafka denies permission on the {kind} {resource or 'in use'}"
        return StreamFtrlError(
            f"{denied}: this user needs {with_iam_actions(kind, needs or 'Describe')}."
        )
    if code in _NO_TOPIC:
        return StreamFtrlError(f"the topic {resource} does not exist.")
    where = f" on {resource}" if resource else ""
    message = f"Kafka failed{where}: {error.str()}"
    return UnreachableError(message) if is_outage(error) else StreamFtrlError(message)
