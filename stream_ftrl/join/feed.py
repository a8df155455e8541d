"""The feed: from the records of topics or files to labelled, sampled examples.

Each input has a queue in the join. The feed reads an input only when the join waits for it, or its
queue is nearly empty. So impressions stay in Kafka until their labels are known. The `reader` has
a thread of its own, and the feed's caller decodes and joins.

While the Schema Registry is away, what was read waits undecoded. The join knows nothing of those
records, so a checkpoint goes on from before them.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
    FILTERED,
    Events,
    Examples,
    Ints,
    Records,
    Side,
    Span,
    State,
)
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import RegistryAwayError
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.deferred import Deferred
from stream_ftrl.join.interfaces import Decode, Feed, Join, Locate, Source, TopicIds
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.reader import READ_TIMEOUT_SECONDS, Fetch, Reader
from stream_ftrl.join.watermarks import NEVER
from stream_ftrl.metrics.outcomes import JoinStats

log = logging.getLogger(__name__)

_READ_AHEAD_BELOW = 2**19  # bytes in an input's queue
_FAR_AHEAD = 2**60  # bytes: a source pauses a partition that is said to have this many queued
_FIRST_ANSWER_SECONDS = 20  # that a replay waits for a Schema Registry whose address may be wrong
_TRIAL_READS = 100
_TRIAL_RECORDS = 10


AnySource = TypeVar("AnySource", bound=Source)


class Bounds(NamedTuple):
    """Where a replay begins and ends."""

    span: Span = ALL_TIME
    flush: bool = False
    """Says that nothing more will ever be added to the inputs."""


class Input(Generic[AnySource]):
    """One source of a feed, with its decoder and its queue in the join."""

    def __init__(
        self, side: Side | None, source: AnySource, decode: Decode, queue: Partitions
    ) -> None:
        """Bind a source to its queue. The topic of examples that workers write has no `side`."""
        self.side = side
        self.name = "examples" if side is None else side.label
        self.source = source
        self.decode = decode
        self.queue = queue
        self.ended = np.zeros(len(queue.table), np.bool_)
        """The partitions whose last record is in the queue."""
        self.left_over: Counter[str] = Counter()
        """The outcomes of the records that a replay counted and never queued."""
        self.assigned = False
        """Whether it has only a worker's partitions, and so does not follow the topic's growth."""
        self.outage_timer: Timer | None = None
        """Says when to log that the Schema Registry is away. None while it is not."""
        self.deferred = Deferred()
        self.last_fetch: Fetch | None = None
        """The last one whose records are all queued or deferred."""

    def advance(self) -> None:
        """Tell the queue how far each partition is read, less what is deferred."""
        if fetch := self.last_fetch:
            count = len(fetch.exhausted)
            self.queue.advance(self.deferred.before(fetch.positions))
            self.ended[:count] = fetch.exhausted & ~self.deferred.mask(len(self.ended))[:count]


class LogFeed(Feed, Generic[AnySource]):
    """Reads partitioned logs into a join. Without bounds it is live, and has no end."""

    def __init__(
        self,
        join: Join,
        inputs: list[Input[AnySource]],
        dead_letters: DeadLetters,
        bounds: Bounds | None,
        topics: TopicIds = (),
        restored: bool = False,
        locate: Locate | None = None,
    ) -> None:
        """Feed `inputs` into `join`. `locate` is for examples that workers read from elsewhere."""
        self.inputs = inputs
        self.dead_letters = dead_letters
        self.topics = topics
        self.restored = restored
        self.wait = join.wait()
        self._join = join
        self._bounds = bounds
        self._locate = locate or inputs[0].source.locate
        self._reader = Reader(len(inputs))
        self._finished = False
        self._opened_at = time.monotonic()

    @property
    def watermark(self) -> int | None:
        return None if self._join.watermark == NEVER else self._join.watermark

    @property
    def progress(self) -> float | None:
        return self.inputs[0].source.progress

    @property
    def schema(self) -> Schema:
        return getattr(self.inputs[0].decode, "schema", {})

    @property
    def too_recent(self) -> int:
        return self._join.too_recent if isinstance(self._join, Joiner) else 0

    @property
    def from_workers(self) -> bool:
        return self.inputs[0].side is None

    @property
    def awaits_registry(self) -> bool:
        """Whether it has records that cannot be decoded until the Schema Registry is back."""
        return any(each.outage_timer for each in self.inputs)

    @property
    def starved(self) -> bool:
        """Whether every partition that holds the join up is read to its end."""
        if self.awaits_registry or self.wait.has_more:
            return False
        pairs = zip(self.wait.blocking, self.inputs, strict=True)
        return not any((blocking & ~each.ended).any() for blocking, each in pairs)

    def next(self) -> Examples | None:
        """Join the next of what has been read, and return the examples that it completes."""
        if self._finished:
            return None
        was_starved = self.starved
        wanted = list(filter(self._wants_more, range(len(self.inputs))))
        for number in wanted:
            self._ask(number)
        if self.wait.has_more or self._add_deferred():
            self._reader.collect()
        else:
            self._reader.collect(awaited=wanted)
            for number in wanted:
                self._add_fetched(number)
        examples = self._release()
        if self._bounds:
            self._finish_if_done(self._bounds, was_starved)
        return examples

    def _wants_more(self, number: int) -> bool:
        """Return whether an input is waited for, nearly used up, or to be decoded again."""
        each = self.inputs[number]
        is_low = each.queue.table["bytes"].sum() < _READ_AHEAD_BELOW
        return bool(self.wait.blocking[number].any() or is_low or each.outage_timer)

    def _ask(self, number: int) -> None:
        """Have an input read on, except for the partitions that have deferred records."""
        each = self.inputs[number]
        deferred = each.deferred.mask(len(each.queue.table))
        queued = np.where(deferred, _FAR_AHEAD, each.queue.table["bytes"])
        self._reader.ask(number, each.source, queued, self.wait.blocking[number] & ~deferred)

    def _add_deferred(self) -> bool:
        """Queue some deferred records that the join waits for. Return whether there were any."""
        for number, each in enumerate(self.inputs):
            if batch := each.deferred.awaited(self.wait.blocking[number]):
                each.deferred.drop_first(batch, self._add(number, batch))
                each.advance()
                return True
        return False

    def _add_fetched(self, number: int) -> None:
        """Queue what was read of an input, up to a large batch. What is not decoded yet stays."""
        each = self.inputs[number]
        blocking = self.wait.blocking[number]
        fetched = self._reader.fetched[number]
        while fetched:
            fetch = fetched.popleft()
            raw = each.deferred.defer(fetch.records, each.queue.table["bytes"], blocking)
            done = self._add(number, raw) if raw.size else 0
            if done < raw.size:
                rest = raw.take(slice(done, None))
                each.ended[rest.partitions] = False
                fetched.appendleft(fetch._replace(records=rest))
                return
            each.last_fetch = fetch._replace(records=Records.none())
            each.advance()
            if fetch.is_flowing:
                return

    def _release(self) -> Examples:
        if self._bounds:
            for each in self.inputs:
                each.queue.finish(each.ended & self._bounds.flush)
                each.queue.believe(each.ended, wall_time())
        examples = self._join.release()
        self.wait = self._join.wait()
        return examples

    def _add(self, number: int, raw: Records) -> int:
        """Decode the first of an input's records into the join, and report the malformed ones.

        Returns how many it took, which is none if the Schema Registry is away.
        """
        each = self.inputs[number]
        decoded = self._decode(each, raw)
        if not decoded:
            return 0
        records, events = decoded
        new = self._join.add(Side(number), records, events)
        errors = events.parse_errors
        valid = int(np.count_nonzero(new & (errors == 0)))
        bad = np.flatnonzero(new & (errors != 0) & (errors != FILTERED))
        causes = getattr(each.decode, "causes", None)
        self.dead_letters.note(
            each.name, valid, records.take(bad), errors[bad], each.source.locate, causes
        )
        return events.records

    def _decode(self, each: Input[AnySource], raw: Records) -> tuple[Records, Events] | None:
        """Decode the first records, or pause and return None if the Schema Registry is away."""
        try:
            records, events = each.decode(each.deferred.next_of(raw, len(each.ended)))
        except RegistryAwayError as error:
            is_overdue = time.monotonic() - self._opened_at > _FIRST_ANSWER_SECONDS
            if self._bounds and error.at_start and is_overdue:
                raise
            each.outage_timer = each.outage_timer or Timer(MINUTE, due_at_once=True)
            if each.outage_timer.due():
                log.warning("waiting to read the %s: %s", each.name, error)
            time.sleep(READ_TIMEOUT_SECONDS)
            return None
        if each.outage_timer:
            log.info("the Schema Registry answers again")
            each.outage_timer = None
        each.deferred.measure(raw.take(slice(events.records)), records)
        return records, events

    def _finish_if_done(self, bounds: Bounds, was_starved: bool) -> None:
        """End a replay at the end of its span, or when its inputs can give no more examples."""
        past_span = self.wait.watermark >= bounds.span.stop
        if past_span and bounds.span.stop != ALL_TIME.stop:
            self._finished = True
        elif was_starved and self.starved and (past_span or not bounds.flush):
            self._count_left_over(bounds.span)
            self._finished = True

    def _count_left_over(self, span: Span) -> None:
        """Count what lies behind the wait as held, without keeping it."""
        self._reader.wait()
        for each, fetched in zip(self.inputs, self._reader.fetched, strict=True):
            for batch in (*each.deferred.all(), *(fetch.records for fetch in fetched)):
                self._count_held(each, batch, span)
            source = each.source
            while not source.exhausted.all():
                source.throttle(np.zeros_like(source.positions), ~source.exhausted)
                self._count_held(each, source.read(READ_TIMEOUT_SECONDS), span)
        if held := self.stats().impressions["held"]:
            log.warning(
                "%s impressions are held: their labels need records past the end of %s. "
                "If the input is complete, or that partition is empty or unused, pass --flush.",
                f"{held:,}",
                self.blocked_at(),
            )

    def _count_held(self, each: Input[AnySource], raw: Records, span: Span) -> None:
        while raw.size:
            if not (decoded := self._decode(each, raw)):
                continue
            _, events = decoded
            errors = events.parse_errors
            each.left_over.update(
                held=int(span.holds(events.times[errors == 0]).sum()),
                filtered=int(np.count_nonzero(errors == FILTERED)),
                malformed=int(np.count_nonzero((errors != 0) & (errors != FILTERED))),
            )
            raw = raw.take(slice(events.records, None))

    def try_reading(self, is_stopping: Callable[[], bool]) -> None:
        """Raise now what reading and decoding would raise. The feed is of no use afterwards.

        It waits for a Schema Registry that is away, until the process is to stop.
        """
        for each in self.inputs:
            for _ in range(_TRIAL_READS):
                records = each.source.read(READ_TIMEOUT_SECONDS).take(slice(_TRIAL_RECORDS))
                if records.size or each.source.exhausted.all():
                    while not (self._decode(each, records) or is_stopping()):
                        pass
                    break

    @contextmanager
    def extending(self, grown: Input[AnySource]) -> Iterator[None]:
        """Stop reading while partitions are added to an input's source, and then take them in."""
        self._reader.wait()
        yield
        grown.queue.extend(grown.source.positions)
        grown.ended = np.pad(grown.ended, (0, len(grown.queue.table) - len(grown.ended)))
        self.wait = self._join.wait()

    def observe_ends(self, ends: Sequence[Ints], asked_at: int, unbroken: bool) -> None:
        """Tell the join the inputs' end offsets, by which it finds idle partitions.

        `unbroken` says that Kafka has kept answering since the last call. Workers' partitions are
        never idle, since each worker keeps writing its watermark.
        """
        if isinstance(self._join, Joiner):
            if not unbroken or self.awaits_registry:
                self._join.forget_ends()
            self._join.observe_ends(tuple(ends), asked_at)

    def group_offsets(self) -> list[Ints]:
        """Return the offsets to show to lag tools.

        An impression counts once it has its outcome, and any other record once it is read.
        """
        return [
            each.queue.resume_offsets()
            if each.side is Side.IMPRESSIONS
            else each.source.positions.copy()
            for each in self.inputs
        ]

    def blocked_at(self) -> str:
        """Name the partitions that the join waits for: the silent ones, if there are any."""
        wait = self.wait
        masks = wait.awaited if any(mask.any() for mask in wait.awaited) else wait.blocking
        places = [
            each.source.locate(partition, int(each.source.positions[partition]))
            for each, blocking in zip(self.inputs, masks, strict=True)
            for partition in np.flatnonzero(blocking).tolist()
        ]
        if len(places) > 1:
            return f"{places[0]} (and {len(places) - 1} more partitions)"
        return places[0] if places else "the input"

    def locate(self, partition: int, offset: int) -> str:
        return self._locate(partition, offset)

    def stats(self) -> JoinStats:
        return self._join.stats().plus(*(each.left_over for each in self.inputs))

    def evidence(self) -> Evidence:
        return self._join.evidence()._replace(stats=self.stats(), from_files=not self.topics)

    def state(self) -> State:
        state = self._join.state()
        if not self.from_workers:  # a side may be several topics, whose partitions have gaps
            state |= {f"{each.name}.slots": each.source.slots.copy() for each in self.inputs}
        return state

    def close(self) -> None:
        self._reader.close()
        for each in self.inputs:
            each.source.close()
