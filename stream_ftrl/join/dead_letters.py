"""Malformed records get a log line and a copy. If nearly all are malformed, the work stops."""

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

# Wrong settings show at once. In a stream that has been sound, it takes more than a burst.
FIRST_SAMPLE, LATER_SAMPLE = 1000, 50_000


class DeadLetters:
    def __init__(self, settings: Settings, copy: bool) -> None:
        self._stop_at, self._settings = settings.dead_letters.stop_at, settings
        self._causes: dict[tuple[str, int], str] = {}
        self._sender = None
        if copy and (topic := settings.dead_letters.topic):
            cluster = InputTopics(settings.client)
            retention = cluster.retention(settings.input_topics)
            cluster.ensure_topic(topic, config=expiring(retention) if retention else {})
            self._sender = Sender(settings.client, topic, message_timeout_ms=0)  # outlasts outages
        self._samples: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._proven: set[str] = set()
        self._timers: dict[tuple[str, int], Timer] = {}
        self._unlogged: Counter[tuple[str, int]] = Counter()
        self._trusting = False

    @property
    def copies(self) -> bool:
        return self._sender is not None

    def trust(self) -> None:
        """For a model that has learnt from these inputs before."""
        self._trusting = True

    def note(
        self,
        subject: str,
        valid: int,
        bad: Records | Examples,
        parse_errors: Bytes,
        place: Callable[[int, int], str],
    ) -> None:
        """Take the outcome of one batch: how many were sound, and the others with their faults."""
        sample = self._samples[subject]
        sample[ParseError.NONE] += valid
        for row, parse_error in enumerate(map(ParseError, parse_errors.tolist())):
            sample[parse_error] += 1
            where = place(int(bad.partitions[row]), int(bad.offsets[row]))
            self._log(subject, parse_error, where, bad.values.item(row))
            if self._sender:
                # A compacted topic refuses a record without a key.
                key = bad.keys.item(row)[: MAX_RECORD_BYTES // 8] or where.encode()
                headers = {
                    "reason": parse_error.name.lower(),
                    "source": where,
                    "model": self._settings.name,
                }
                value = bad.values.item(row)[:MAX_RECORD_BYTES] or None
                self._sender.send(key, value, headers=headers)
        if self._sender and bad.size:
            self._sender.poll()
        proven = self._trusting or subject in self._proven
        if sample.total() >= (LATER_SAMPLE if proven else FIRST_SAMPLE):
            self._judge(subject)

    def flush(self) -> None:
        if self._sender:
            self._sender.flush()

    def finish(self) -> None:
        """Judge an input that has ended before its first sample was full."""
        for subject in set(self._samples) - self._proven:
            self._judge(subject)

    def _log(self, subject: str, parse_error: ParseError, where: str, record: bytes) -> None:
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
        cause = self._causes[kind] = explain_parse_error(
            parse_error, record, FeatureSpec.of(self._settings), events
        )
        log.warning("malformed (%s) at %s: %s.%s", parse_error.name.lower(), where, cause, more)

    def _judge(self, subject: str) -> None:
        sample = self._samples.pop(subject)
        total, valid = sample.total(), sample.pop(ParseError.NONE)
        if self._stop_at and sample and total - valid >= self._stop_at * total:
            self.flush()
            raise StreamFtrlError(
                f"{total - valid:,} of the last {total:,} {subject} are malformed, most because "
                f"{self._causes[subject, sample.most_common(1)[0][0]]}. "
                "Check the format and the field paths "
                "in the settings: `stream-ftrl check` helps. dead_letters.stop_at=null goes on."
            )
        self._proven.add(subject)
