"""Builds Kafka clients from the user's properties.

A client's configuration has three layers: our defaults, the user's properties over those, and what
this program depends on over both. All clients share one logger and can log in to Amazon MSK.
Errors about properties leave out secrets. `connect` checks at the start that a broker answers.

Make few clients, and never one for each partition. With a token callback, as for MSK, each takes a
second: confluent-kafka's constructor waits for the first token in sleeps of that length.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient

from stream_ftrl.errors import SettingsError, UnreachableError
from stream_ftrl.sources.kafka.failures import BAD_LOGIN, attempts, explain

Properties: TypeAlias = Mapping[str, Any]
_Client = TypeVar("_Client")

REFUSED_SECONDS = 3.0  # how long `connect` bears with brokers that turn it away
SILENT_SECONDS = 10.0  # and with brokers that say nothing
_FIRST_REQUEST_SECONDS = 0.25  # each further request of `connect` may take twice as long

NO_ADMIN_API = "stream-ftrl.no.admin.api"
"""A property of our own, for the demo. If it is present, no topic's id or settings are requested,
since the cluster would let such requests time out. librdkafka never sees it."""

_DEFAULTS = {
    "client.id": "stream-ftrl",
    "allow.auto.create.topics": False,  # a broker's default topic would expire its snapshots
    "reconnect.backoff.ms": 20,  # a new client also waits half of this between two connections
    "reconnect.backoff.max.ms": 2000,
}
_CONSUMER_DEFAULTS = {"group.id": "stream-ftrl", "fetch.queue.backoff.ms": 10}
_CONSUMER_RULES = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "isolation.level": "read_committed",
}
_SENDER_DEFAULTS = {
    "enable.idempotence": True,  # a retry neither repeats nor reorders records
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 65_536,
}
_SECRET_NAME = re.compile(r"password|passphrase|secret|\.pem$|\.config$")

_library_log = logging.getLogger("stream_ftrl.librdkafka")
_library_log.setLevel(logging.WARNING)
# One set of properties serves all clients, so each would warn of those meant for the others.
_library_log.addFilter(lambda record: not record.getMessage().startswith("CONFWARN"))
# A new cluster says this to its first producer, which tries again by itself.
_library_log.addFilter(lambda record: "Coordinator load in progress" not in record.getMessage())


def consumer(properties: Properties, **overrides: Any) -> Consumer:
    """Return a consumer of committed records. Override as in `enable_partition_eof=True`."""
    return _build(Consumer, {**_CONSUMER_DEFAULTS, **properties, **_CONSUMER_RULES}, overrides)


def producer(properties: Properties, **overrides: Any) -> Producer:
    return _build(Producer, properties, overrides)


def transactional_producer(properties: Properties, name: str, topic: str) -> Producer:
    """Return a producer with the transactional id `name`, ready for `init_transactions`.

    That call sleeps for half a second if no broker is connected. So two requests go before it: the
    first finds the brokers, and the second waits for a connection to one.
    """
    client = producer(properties, transactional_id=name)
    with suppress(KafkaException):  # the caller meets the same failure, and knows what to do
        client.list_topics(topic, timeout=_FIRST_REQUEST_SECONDS)
        client.list_topics(topic, timeout=_FIRST_REQUEST_SECONDS)
    return client


def admin(properties: Properties, **overrides: Any) -> AdminClient:
    return _build(AdminClient, properties, overrides)


def connect(properties: Properties) -> None:
    """Return once a broker answers, or say within seconds why none does."""
    errors: list[KafkaError] = []
    client = admin({**properties, "log_level": 0}, error_cb=errors.append)
    started = time.monotonic()
    wait = _FIRST_REQUEST_SECONDS
    for _ in attempts(pause=0, timeout=SILENT_SECONDS):
        try:
            client.list_topics(timeout=wait)
        except KafkaException:
            client.poll(0)  # fills `errors`
        else:
            return
        for error in errors:
            if error.code() in BAD_LOGIN:
                raise explain(error)
        causes = [error.str() for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
        if causes and time.monotonic() - started > REFUSED_SECONDS:
            break
        wait *= 2
    raise UnreachableError(
        f"cannot reach Kafka at {properties.get('bootstrap.servers')}: "
        f"{causes[-1] if causes else 'no answer'}. "
        "Check bootstrap.servers and security.protocol under `kafka`."
    )


def _build(
    kind: Callable[[dict[str, Any]], _Client], properties: Properties, overrides: Properties
) -> _Client:
    """Return a client of this kind, or raise `SettingsError` if librdkafka refuses a property."""
    dotted = {
        name if name.endswith("_cb") else name.replace("_", "."): value
        for name, value in overrides.items()
    }
    properties = with_msk_login(properties)
    config = {**_DEFAULTS, **properties, **dotted, "logger": _library_log}
    config.pop(NO_ADMIN_API, None)
    try:
        return kind(config)
    except KafkaException as failure:
        reason = _without_values(failure.args[0].str(), properties)
    except (TypeError, ValueError) as failure:
        reason = _without_values(str(failure), properties)
    raise SettingsError(f"kafka: {reason}")


def _without_values(reason: str, properties: Properties) -> str:
    """Return librdkafka's reason without the value that it quotes.

    That may be a secret, or one under a mistyped name.
    """
    for name, value in properties.items():
        if _SECRET_NAME.search(name) and name in reason and "No such" not in reason:
            return f'librdkafka cannot use the property "{name}"'
        reason = reason.replace(f'value "{value}"', "value")
    return reason


class Sender:
    """Writes to one topic, outside any transaction. `poll` and `flush` raise a failed delivery."""

    def __init__(self, properties: Properties, topic: str, **overrides: Any) -> None:
        self._topic = topic
        self.last_offset = -1
        """Of the last record delivered. Known only with `delivery_report_only_error=False`."""
        self._failure: KafkaError | None = None
        self._producer = producer(
            {**_SENDER_DEFAULTS, **properties, "on_delivery": self._report},
            **{"delivery_report_only_error": True, **overrides},
        )
        # Until it knows the topic, a producer looks for it only once a second.
        with self._failures():
            self._producer.list_topics(topic, timeout=SILENT_SECONDS)

    def send(self, key: bytes | None, value: bytes | None, **details: Any) -> None:
        """Queue a record, and wait if the queue is full. `details` go to `Producer.produce`."""
        while True:
            try:
                return self._producer.produce(self._topic, value, key, **details)
            except BufferError:
                self.poll(0.01)
            except KafkaException as failure:
                self.poll()  # of a fatal error, only this gives the cause
                raise explain(failure.args[0], self._topic, "Write") from None

    def poll(self, seconds: float = 0) -> None:
        """Take in delivery reports, and raise the first failure so far."""
        with self._failures():
            self._producer.poll(seconds)
            if self._failure is not None:
                raise KafkaException(self._failure)

    def flush(self) -> None:
        """Return once the broker has all that was sent."""
        with self._failures():
            while self._producer.flush(0.05):
                self.poll()
        self.poll()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            raise explain(failure.args[0], self._topic, "Write") from None

    def _report(self, error: KafkaError | None, message: Message) -> None:
        self._failure = self._failure or error
        self.last_offset = message.offset() or 0


def with_msk_login(properties: Properties) -> Properties:
    """Turn `sasl.mechanism: AWS_MSK_IAM` into what librdkafka knows. Others stay as they are.

    Amazon MSK's IAM login is OAUTHBEARER with a token from AWS's signer.
    """
    if properties.get("sasl.mechanism") != "AWS_MSK_IAM":
        return properties
    rest = dict(properties)
    region = rest.pop("aws.region", os.environ.get("AWS_REGION"))
    if not region:
        raise SettingsError("kafka: AWS_MSK_IAM needs aws.region, or the variable AWS_REGION")
    tokens = _MskTokens(region)
    tokens()  # a callback that fails gives only a timeout
    login = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": tokens}
    return {"security.protocol": "SASL_SSL", **rest, **login}


class _MskTokens:
    """Makes one client's login tokens, all for the same principal.

    A broker refuses a connection's next token if it has another principal. An assumed role's
    principal includes the session's name, and botocore makes one up whenever it looks for
    credentials. Those that it has found keep their name as they renew themselves.
    """

    def __init__(self, region: str) -> None:
        self._region = region
        self._credentials: Any = None

    def __call__(self, _config: str | None = None) -> tuple[str, float]:
        """Return a new token, and when it expires in epoch seconds."""
        try:
            token, expiry = self._sign()
        except ImportError:
            raise SettingsError("AWS_MSK_IAM needs: pip install 'stream-ftrl[msk]'") from None
        except Exception as error:  # botocore's, whose text may quote a credential
            raise SettingsError(
                f"kafka: AWS's signer gave no token ({type(error).__name__}). "
                "Check that this process has AWS credentials."
            ) from None
        return token, expiry / 1000

    def _sign(self) -> Any:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider as signer
        from botocore.credentials import CredentialProvider, RefreshableCredentials
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        if not isinstance(self._credentials, RefreshableCredentials):  # keys in a file may change
            self._credentials = Session().get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        provider = CredentialProvider()
        provider.load = self._credentials.get_frozen_credentials
        return signer.generate_auth_token_from_credentials_provider(self._region, provider)
