"""Kafka clients built from the user's properties."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from stream_ftrl.errors import SettingsError
from stream_ftrl.kafka.failures import BAD_LOGIN, UnreachableError, explain
from stream_ftrl.kafka.msk import with_msk_login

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

_library_log = logging.getLogger("stream_ftrl.librdkafka")
_library_log.setLevel(logging.WARNING)
# One set of properties serves all clients, so each would warn of those meant for the others.
_library_log.addFilter(lambda record: not record.getMessage().startswith("CONFWARN"))
# A new cluster says this to its first producer, which tries again by itself.
_library_log.addFilter(lambda record: "Coordinator load in progress" not in record.getMessage())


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
            if error.code() in BAD_LOGIN:
                raise explain(error)
        causes = [e.str() for e in errors if e.code() != KafkaError._ALL_BROKERS_DOWN]
        if time.monotonic() - started > (REFUSED_SECONDS if causes else SILENT_SECONDS):
            raise UnreachableError(
                f"cannot reach Kafka at {properties.get('bootstrap.servers')}: "
                f"{causes[-1] if causes else 'no answer'}. "
                "Check bootstrap.servers and security.protocol under `kafka`."
            )
        wait *= 2


def _build(
    kind: Callable[[dict[str, Any]], _Client], properties: Properties, overrides: Properties
) -> _Client:
    dotted = {k if k.endswith("_cb") else k.replace("_", "."): v for k, v in overrides.items()}
    properties = with_msk_login(properties)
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
