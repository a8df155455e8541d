"""How a running trainer tells `status` what it is doing, through Kafka.

Once a second, a thread commits an offset for a group of its own, with the report as the commit's
metadata. That needs no topic and no address of the trainer, and the brokers keep only the newest.
A reader knows that a trainer runs when it sees the report change, so no two clocks are compared.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Self

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from msgspec import structs

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics import health
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import Phase, Status, Trouble
from stream_ftrl.sources.kafka.client import consumer
from stream_ftrl.sources.kafka.failures import attempts, explain

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1
_REQUEST_SECONDS = 10
_SILENT_SECONDS = 10  # after which a trainer that has not said goodbye counts as gone
_UNNOTICED_LAGS = 4  # a fault may have begun so many windows and graces before the gate was sure
_LONGEST_DETAIL = 800  # brokers take 4,096 characters of metadata


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """What a trainer says of itself. Times are its wall clock's."""

    written_at: int
    role: str
    is_learning: bool
    is_publishing: bool
    troubles: list[Trouble]
    safe_until: int | None
    """A watermark from well before the first trouble. None if nothing has been published."""

    @classmethod
    def of(cls, status: Status) -> Self:
        troubles = health.current(status)
        causes = {trouble.cause for trouble in troubles}
        is_reading = status.alive and status.phase in (Phase.LEARNING, Phase.BACKFILLING)
        is_learning = is_reading and Cause.NO_TRAFFIC not in causes
        weights = status.weights
        is_open = bool(weights and not (weights.frozen or weights.refusal))
        now = status.clock.now()
        overdue_before = now - health.time_allowed(status.settings.weights.interval, slack=MINUTE)
        is_timely = bool(weights and (weights.published_at or 0) > overdue_before)
        return cls(
            written_at=now,
            role=status.role,
            is_learning=is_learning,
            is_publishing=is_learning and is_open and is_timely and status.phase is Phase.LEARNING,
            troubles=[each._replace(detail=each.detail[:_LONGEST_DETAIL]) for each in troubles],
            safe_until=_safe_until(status, troubles[0]),
        )

    @property
    def is_running(self) -> bool:
        return self.troubles[0].cause is not Cause.NO_TRAINER

    def ended(self, why: str) -> Self:
        """Return the report of the same trainer, once it is gone."""
        gone = Trouble(Cause.NO_TRAINER, why[:_LONGEST_DETAIL], self.written_at)
        return structs.replace(self, is_learning=False, is_publishing=False, troubles=[gone])


def _safe_until(status: Status, trouble: Trouble) -> int | None:
    """Return a watermark from well before the trouble and the last version that can be trusted."""
    if not (status.weights and status.weights.trusted_until):
        return None
    lag = status.settings.lag
    trusted_until = status.weights.trusted_until
    if trouble.cause is Cause.WORSE_THAN_CONSTANT:  # versions pass, if each is as bad as the last
        trusted_until = min(trusted_until, trouble.since - lag)
    return trusted_until - min(_UNNOTICED_LAGS * lag, HOUR)


@contextmanager
def reporting(holder: StatusHolder) -> Iterator[None]:
    """Report the holder's status until the block ends, and then why it has ended."""
    reporter = _Reporter(holder)
    reporter.start()
    why = "it has failed. Its log has the traceback"
    try:
        yield
        why = "it was stopped"
    except StreamFtrlError as error:
        why = f"it has ended with an error: {error}"
        raise
    finally:
        reporter.end(why)


def current_report(settings: Settings) -> Report | None:
    """Return the running trainer's report, or else the last one as of a trainer that is gone.

    It takes a second if a trainer runs, and several if none does. None if none has ever reported.
    """
    with closing(_client(settings)) as client:
        report = first = _read(client, settings)
        timeout = _SILENT_SECONDS if first and first.is_running else 2 * _INTERVAL_SECONDS
        for _ in attempts(pause=0.1, timeout=timeout):
            report = _read(client, settings)
            # A trainer that is fenced says goodbye while the new one runs.
            if report and report != first and report.is_running:
                return report
    if report and report.is_running:
        return report.ended("it has fallen silent: it was killed, or cannot reach Kafka")
    return report


class _Reporter(threading.Thread):
    """Sends the reports. No failure of it may hold up the trainer, or end it."""

    def __init__(self, holder: StatusHolder) -> None:
        super().__init__(name="reports", daemon=True)
        self._holder = holder
        self._settings = holder.status.settings
        self._ending = threading.Event()
        self._why_ended = ""
        self._has_warned = False

    def end(self, why: str) -> None:
        """Send the last report, unless that takes long."""
        self._why_ended = why
        self._ending.set()
        self.join(2 * _INTERVAL_SECONDS)

    def run(self) -> None:
        # The trainer meets the same error, and tells it.
        with suppress(StreamFtrlError), closing(_client(self._settings)) as client:
            while not self._ending.is_set():
                self._send(client, Report.of(self._holder.status))
                self._ending.wait(_INTERVAL_SECONDS)
            self._send(client, Report.of(self._holder.status).ended(self._why_ended))

    def _send(self, client: Consumer, report: Report) -> None:
        text = msgspec.json.encode(report).decode()
        partition = TopicPartition(self._settings.topic("checkpoints"), 0, 0, text)
        try:
            client.poll(0)  # renews a login's token
            client.commit(offsets=[partition], asynchronous=False)
        except KafkaException as failure:
            is_forbidden = failure.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED
            if is_forbidden and not self._has_warned:
                self._has_warned = True
                group = _group(self._settings)
                log.warning("`status` cannot see this trainer: it needs Read on %s", group)


def _read(client: Consumer, settings: Settings) -> Report | None:
    """Return the last report that was committed, or None."""
    partition = TopicPartition(settings.topic("checkpoints"), 0)
    try:
        client.poll(0)
        [committed] = client.committed([partition], timeout=_REQUEST_SECONDS)
    except KafkaException as failure:
        raise explain(failure.args[0], _group(settings), "Describe") from None
    if not committed.metadata:
        return None
    try:
        return msgspec.json.decode(committed.metadata, type=Report)
    except msgspec.DecodeError:
        raise StreamFtrlError("the trainer is of a newer release. Ask it with that one.") from None


def _client(settings: Settings) -> Consumer:
    """Return a client of the reports' group.

    It is no admin client, whose requests about groups can abort the process when a connection
    breaks (librdkafka's pull request 5397).
    """
    return consumer({**settings.client, "log_level": 0}, group_id=_group(settings))


def _group(settings: Settings) -> str:
    return f"stream-ftrl.{settings.name}.status"
