"""Reports malformed records, and stops the work if nearly all records are malformed.

Each kind of parse error gets a log line a minute, which explains it. Each record may also be copied
to the dead letter topic. A *subject* is what was being read, such as "clicks". Its records are
judged in samples, one after the other, against `dead_letters.stop_at`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable

from stream_ftrl.batches import Bytes, Examples, Records, Side
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.sources.kafka.client import Sender
from stream_ftrl.sources.kafka.topics import InputTopics, expiring

log = logging.getLogger(__name__)

# Records in a sample. Wrong settings show at once. In a stream that has been valid, it takes more
# than a burst.
FIRST_SAMPLE = 1000
LATER_SAMPLE = 50_000
_MAX_KEY_BYTES = MAX_RECORD_BYTES // 8
_MOST_UNSENT = 1024  # records: librdkafka bounds the bytes of their values, but not of their keys


class DeadLetters:
    """Takes a feed's malformed records. With `copy` they go to `dead_letters.topic`, if set."""

    def __init__(self, settings: Settings, copy: bool) -> None:
        self._settings = settings
        self._stop_at = settings.dead_letters.stop_at
        self._sender = None
        topic = settings.dead_letters.topic
        if copy and topic:
            cluster = InputTopics(settings.client)
            retention = cluster.retention(settings.input_topics)
            cluster.ensure_topic(topic, config=expiring(retention) if retention else {})
            self._sender = Sender(
                settings.client,
                topic,
                message_timeout_ms=0,  # outlasts outages
                queue_buffering_max_messages=_MOST_UNSENT,
                linger_ms=2,
            )
        self._samples: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """By subject: how many records of its current sample had each parse error, or none."""
        self._undecodable: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By subject: the causes of its current sample's undecodable records."""
        self._proven: set[str] = set()
        """The subjects that have passed a sample."""
        self._trusting = False
        # By subject and parse error.
        self._causes: dict[tuple[str, int], str] = {}
        self._timers: dict[tuple[str, int], Timer] = {}
        self._unlogged: Counter[tuple[str, int]] = Counter()

    @property
    def copies(self) -> bool:
        """Whether malformed records are copied to a topic."""
        return self._sender is not None

    def trust(self) -> None:
        """Make the first sample a large one too, for a model that has learnt from these inputs."""
        self._trusting = True

    def note(
        self,
        subject: str,
        valid: int,
        bad: Records | Examples,
        parse_errors: Bytes,
        locate: Callable[[int, int], str],
        causes: Counter[str] | None = None,
    ) -> None:
        """Take one batch: how many records were valid, and the others with their parse errors.

        `locate` names a partition and an offset for messages, and `causes` counts why records were
        undecodable. Raises if too many are malformed.
        """
        sample = self._samples[subject]
        sample[ParseError.NONE] += valid
        self._undecodable[subject].update(causes)
        for row, parse_error in enumerate(map(ParseError, parse_errors.tolist())):
            sample[parse_error] += 1
            where = locate(int(bad.partitions[row]), int(bad.offsets[row]))
            self._log(subject, parse_error, where, bad.value(row), causes)
            if self._sender:
                # A compacted topic refuses a record without a key.
                key = bad.keys.item(row)[:_MAX_KEY_BYTES] or where.encode()
                headers = {
                    "reason": parse_error.name.lower(),
                    "source": where,
                    "model": self._settings.name,
                }
                value = bad.value(row)[:MAX_RECORD_BYTES] or None
                self._sender.send(key, value, headers=headers)
        if self._sender and bad.size:
            self._sender.poll()
        proven = self._trusting or subject in self._proven
        if sample.total() >= (LATER_SAMPLE if proven else FIRST_SAMPLE):
            self._judge(subject)

    def flush(self) -> None:
        """Wait until the copies are sent."""
        if self._sender:
            self._sender.flush()

    def finish(self) -> None:
        """Judge an input that has ended before its first sample was full."""
        for subject in set(self._samples) - self._proven:
            self._judge(subject)

    def _log(
        self,
        subject: str,
        parse_error: ParseError,
        where: str,
        record: bytes,
        causes: Counter[str] | None,
    ) -> None:
        """Explain a parse error in the log, or only count it if its kind was just logged."""
        kind = subject, parse_error
        if kind not in self._timers:
            self._timers[kind] = Timer(MINUTE, due_at_once=True)
        if not self._timers[kind].due():
            self._unlogged[kind] += 1
            return
        others = self._unlogged.pop(kind, 0)
        more = f" {others:,} more since the last such line." if others else ""
        side = {side.label: side for side in Side}.get(subject, Side.IMPRESSIONS)
        events = self._settings.events(side)
        cause = explain_parse_error(parse_error, record, FeatureSpec.of(self._settings), events)
        if parse_error is ParseError.UNDECODABLE and causes:
            cause = next(iter(causes))  # that of the batch's first
        self._causes[kind] = cause
        log.warning("malformed (%s) at %s: %s.%s", parse_error.name.lower(), where, cause, more)

    def _judge(self, subject: str) -> None:
        """End the subject's sample, and raise if too much of it was malformed."""
        sample = self._samples.pop(subject)
        undecodable = self._undecodable.pop(subject)
        total = sample.total()
        malformed = total - sample.pop(ParseError.NONE)
        if self._stop_at and sample and malformed >= self._stop_at * total:
            self.flush()
            commonest, _ = sample.most_common(1)[0]
            cause = self._causes[subject, commonest]
            if commonest == ParseError.UNDECODABLE and undecodable:
                cause, _ = undecodable.most_common(1)[0]
            raise StreamFtrlError(
                f"{malformed:,} of the last {total:,} {subject} are malformed, most because "
                f"{cause}. Check the format and the field paths "
                "in the settings: `stream-ftrl check` helps. dead_letters.stop_at=null goes on."
            )
        self._proven.add(subject)
