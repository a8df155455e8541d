"""The loop of `join`: some of the impression partitions in, labelled examples out.

A worker keeps no state of its own. Beside each partition's offset, its group holds the watermark
that the partition had reached, and a new owner reads the log again from two graces before that.

For the fresh layer a worker runs a second join. That has a thread, a consumer group, transactions
and a topic of its own, so that nothing which happens to it holds up the exact examples.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np

from stream_ftrl.batches import Blobs, Examples, Side
from stream_ftrl.clock import SYSTEM_CLOCK, Timer
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import GapError, SettingsError, StreamFtrlError, UnreachableError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.join.diagnosis import Diagnosis, RecentLosses
from stream_ftrl.join.follower import Follower
from stream_ftrl.join.inputs import event_topics
from stream_ftrl.join.label_watch import LabelWatch
from stream_ftrl.join.opening import FeedOpener, TopicFeed
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.takeover import Opened, Takeover, stored_ids
from stream_ftrl.join.workers.trimming import StoredFields, Trimmer
from stream_ftrl.metrics.outcomes import JoinStats, Problem
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import Phase, Speedometer
from stream_ftrl.sources.kafka.member import AssignmentLostError, GroupMember, Progress
from stream_ftrl.sources.kafka.topics import InputTopics, KnownId, expiring
from stream_ftrl.sources.kafka.watch import TopicWatch
from stream_ftrl.sources.schemas.describing import Description, SeenSchemas
from stream_ftrl.sources.schemas.transcoder import Transcoder

log = logging.getLogger(__name__)

_LONGEST_UNASKED = 90 * DAY  # for inputs that never expire
_COMMIT_INTERVAL = SECOND // 2
# A `train` that starts at the end of the topic needs a mark to learn that it has caught up.
_HEARTBEAT = 10 * SECOND
_SCHEMA_INTERVAL = MINUTE
_RETRY_SECONDS = 5
_JUDGING_INTERVAL = 3 * SECOND


class Worker:
    """Joins the partitions that its group assigns to it, and writes their examples and marks."""

    _GROUP = "join"
    _DOING = "joining"
    _COMMIT = "commit"
    _REPLACED = (
        "the topic {} was deleted and made again, so it lacks the examples written so far. "
        "A restarted worker goes on where it was, and `train` then needs --accept-gap."
    )

    def __init__(
        self, settings: Settings, start: int, accept_gap: bool, holder: StatusHolder
    ) -> None:
        self._cluster = InputTopics.connect(settings.client)
        self._settings = settings
        self._holder = holder
        self._seen = SeenSchemas()
        new_transcoder = partial(Transcoder, seen=self._seen)
        self._feeds = FeedOpener(event_topics(settings, new_transcoder), self._cluster)
        self._takeover = Takeover(settings, self._feeds, start, accept_gap)
        self._retention = settings.examples.retention or self._cluster.retention(
            settings.input_topics
        )
        self._takeover.check_partitions(self._feeds.extents())
        self._match_partitions()
        self._takeover.check_owner()
        self._check_retention()
        trims = settings.examples.fields == "features"
        self._trimmer = Trimmer(settings) if trims else None
        self._stored_fields = StoredFields.of(settings) if trims else None
        self._tag = self._stored_fields.tag if self._stored_fields else frames.WHOLE
        self._examples_id = KnownId(self._examples_topic_id())
        topics = settings.impressions.topics, settings.topic("examples")
        group = f"stream-ftrl.{settings.name}.{self._GROUP}"
        self._member = GroupMember(settings.client, group, *topics)

    def run(self, stop: threading.Event) -> None:
        """Work on each assignment in turn, until `stop` is set."""
        standby = replace(self._holder.status, phase=Phase.STANDBY)
        check_timer = Timer(5 * SECOND)
        self._holder.show(standby)
        try:
            while not stop.is_set():
                try:
                    if assigned := self._member.take_assignment(stop):
                        self._work(assigned, stop)
                    elif check_timer.due():
                        self._feeds.extents()  # a member that is cut off has no partitions either
                        self._holder.show(standby)
                except (AssignmentLostError, UnreachableError) as error:
                    log.warning("going back to the last %s: %s", self._COMMIT, error)
                    cut_off = isinstance(error, UnreachableError)
                    self._holder.show(
                        replace(standby, phase=Phase.DISCONNECTED) if cut_off else standby
                    )
                    self._member.abandon()
        finally:
            self._member.close()

    def _work(self, assigned: dict[int, Progress | None], stop: threading.Event) -> None:
        """Join these partitions until they are taken away, or `stop` is set."""
        log.info("%s the partitions %s", self._DOING, ", ".join(map(str, assigned)))
        self._match_partitions()
        assigned = self._takeover.recall(assigned, self._member.check_assignment)
        assignment, progress, feed = self._takeover.open(assigned)
        watch = TopicWatch(self._settings.client, feed.topics, self._settings.join.idle_timeout)
        follower = Follower(feed, watch, self._settings, SYSTEM_CLOCK)
        committed_stats = feed.stats()
        review = self._reviewer(follower)
        commit_timer = Timer(_COMMIT_INTERVAL)
        topic_timer = Timer(5 * SECOND)
        judging_timer = Timer(_JUDGING_INTERVAL, due_at_once=True)
        heartbeat = Timer(_HEARTBEAT)
        # A trainer reads from over a window and a grace before its first example was written.
        join = self._settings.join
        schema_timer = Timer(min(join.window + join.grace, _SCHEMA_INTERVAL))
        listed: list[Description] = []
        committed = None
        problem = None
        try:
            while not stop.is_set() and (examples := feed.next()) is not None:
                follower.update()
                schemas = self._seen.descriptions
                if examples.size and schemas and (schema_timer.due() or schemas != listed):
                    self._list_schemas(examples, progress, follower, problem)
                    listed = schemas
                records = _example_records(self._trimmed(examples), list(assigned), self._tag)
                self._member.send(records)
                self._member.check_assignment()
                if not commit_timer.due():
                    continue
                if topic_timer.due():
                    self._check_examples_topic()
                reading = watch.latest()
                extents = reading.extents if reading else self._feeds.extents()
                self._takeover.check_partitions(extents)
                shown = extents[Side.IMPRESSIONS]
                stats = feed.stats()
                own_stats = assignment.own_stats(stats, shown)
                if judging_timer.due():
                    problem = self._problem(feed)
                progress = _advanced(progress, feed)
                if reading:  # its ids have been checked, and an upgrade may just have given them
                    ids = stored_ids(reading.extents)
                    progress = {slot: at._replace(topic_ids=ids) for slot, at in progress.items()}
                if committed != (progress, follower.caught_up, problem) or heartbeat.due():
                    due = own_stats.clicks_due - committed_stats.clicks_due
                    covered = own_stats.clicks_covered - committed_stats.clicks_covered
                    self._commit(progress, follower, due, covered, problem)
                    committed = (progress, follower.caught_up, problem)
                    committed_stats = own_stats
                review(assignment.topic_stats(stats, shown))
        finally:
            follower.close()

    def _problem(self, feed: TopicFeed) -> Problem | None:
        """Return why this worker's labels cannot be trusted. `train` has the rules on examples."""
        return LabelWatch(self._settings, RecentExamples()).problem(feed.evidence())

    def _reviewer(self, follower: Follower) -> Callable[[JoinStats], None]:
        """Return a function that warns of what is wrong with the inputs, and shows the status."""
        feed = follower.feed
        diagnosis = Diagnosis(feed.stats())
        losses = RecentLosses(feed.stats(), SYSTEM_CLOCK)
        speedometer = Speedometer()

        def review(stats: JoinStats) -> None:
            diagnosis.review(stats)
            status = replace(self._holder.status, join=stats, left_out=losses.problem(stats))
            self._holder.show(follower.describe(speedometer.read(status, feed.progress)))

        return review

    def _commit(
        self,
        progress: dict[int, Progress],
        follower: Follower,
        due: int,
        covered: int,
        problem: Problem | None,
    ) -> None:
        """Mark each partition and commit. The marks divide the new clicks evenly among them."""
        name = self._settings.name.encode()
        due_each = due / len(progress)
        covered_each = covered / len(progress)
        marks = {
            slot: frames.mark_frame(
                at.watermark, at.offset, at.item, due_each, covered_each, follower.caught_up
            )
            for slot, at in progress.items()
        }
        if first := progress.get(0):  # `train` must not wait for the slots that have no partition
            blank = frames.mark_frame(first.watermark, 0, 0, 0, 0, follower.caught_up)
            marks |= dict.fromkeys(self._empty_slots, blank)
        body = frames.mark_body(self._stored_fields, problem)
        self._member.send((slot, name, mark + body) for slot, mark in marks.items())
        follower.feed.dead_letters.flush()
        self._member.commit(progress)

    def _list_schemas(
        self,
        examples: Examples,
        progress: dict[int, Progress],
        follower: Follower,
        problem: Problem | None,
    ) -> None:
        """Write a mark with the impressions' schemas, ahead of the first of these examples."""
        slot = list(progress)[examples.partitions[0]]
        at = progress[slot]
        watermark = int(examples.watermarks[0])
        mark = frames.mark_frame(watermark, at.offset, at.item, 0, 0, follower.caught_up)
        body = frames.mark_body(self._stored_fields, problem, self._seen.descriptions)
        if len(body) > MAX_RECORD_BYTES:
            log.warning(
                "the impressions' schema is too large for the examples topic, so the weights lack "
                "it. Scorers must be asked in the JSON that the trainer reads."
            )
            return
        self._member.send(iter([(slot, self._settings.name.encode(), mark + body)]))

    def _trimmed(self, examples: Examples) -> Examples:
        if not (self._trimmer and examples.size):
            return examples
        keys = examples.keys if self._settings.impressions.uses_key else Blobs.blank(examples.size)
        return examples._replace(keys=keys, values=self._trimmer.trim(examples.values))

    def _check_retention(self) -> None:
        """Refuse a topic that keeps examples too long. Shortening it might delete an archive."""
        topic = self._settings.topic("examples")
        allowed = self._retention
        if (
            allowed
            and self._cluster.config(topic)
            and not 0 < (self._cluster.retention(topic) or 0) <= allowed
        ):
            limit = (
                "examples.retention" if self._settings.examples.retention else "the input topics"
            )
            raise SettingsError(
                f"{topic} keeps examples for longer than {limit}. Set its retention.ms to "
                f"{allowed} or less, or choose to keep them with a longer examples.retention."
            )

    def _check_examples_topic(self) -> None:
        """Stop if the examples topic is not the one that this worker began with."""
        if self._examples_id.replaced_by(self._examples_topic_id()):
            raise StreamFtrlError(self._REPLACED.format(self._settings.topic("examples")))

    def _examples_topic_id(self) -> str | None:
        return self._cluster.topic_id(self._settings.topic("examples"))

    def _new_retention(self) -> int:
        known = self._retention or self._cluster.config(self._settings.input_topics.split(",")[0])
        return self._settings.examples.retention or min(
            self._retention or _LONGEST_UNASKED, _LONGEST_UNASKED if known else DAY
        )

    def _match_partitions(self) -> None:
        """Give the examples topic a partition for each slot of the impressions."""
        shown = self._feeds.extents()[0]
        topic = self._settings.topic("examples")
        count = len(shown.ends)
        self._empty_slots = sorted(set(range(count)) - set(shown.slots.tolist()))
        config = expiring(self._new_retention()) | {"message.timestamp.type": "CreateTime"}
        if (found := self._cluster.ensure_topic(topic, count, config)) > count:
            raise SettingsError(
                f"{topic} has {found} partitions, and needs exactly the {count} of the "
                "impressions: `train` would wait for ever on the others."
            )
        if found < count:
            self._cluster.grow_topic(topic, count)


def _advanced(progress: dict[int, Progress], feed: TopicFeed) -> dict[int, Progress]:
    """Return the progress now. While a new owner reads the log again, it stays as committed."""
    queue = feed.inputs[Side.IMPRESSIONS].queue
    advanced = {}
    reached = zip(queue.resume_offsets().tolist(), queue.resume_items().tolist(), strict=True)
    for (slot, at), place in zip(progress.items(), reached, strict=True):
        offset, item = max((at.offset, at.item), place)
        advanced[slot] = at._replace(
            offset=offset, item=item, watermark=max(at.watermark, feed.wait.watermark)
        )
    return advanced


def _example_records(
    examples: Examples, numbers: list[int], tag: int
) -> Iterator[tuple[int, bytes | None, bytes]]:
    partitions = np.take(numbers, examples.partitions).tolist()
    keyed = (examples.keys.ends > examples.keys.starts).any()
    keys = map(examples.keys.item, range(examples.size)) if keyed else repeat(None)
    return zip(partitions, keys, frames.example_frames(examples, tag), strict=False)


class _NearTheHead(Takeover):
    """Goes on as for exact examples, but passes over what the layer would no longer read."""

    def __init__(self, settings: Settings, feeds: FeedOpener, start: int, history: int) -> None:
        super().__init__(settings, feeds, start, accept_gap=True)
        self._history = history

    def open(self, assigned: dict[int, Progress | None]) -> Opened:
        oldest = wall_time() - self._history
        self._start = max(self._start, oldest)
        shown = self._feeds.extents()[Side.IMPRESSIONS]
        offsets = self._feeds.offsets_for(shown, oldest).tolist()
        known = dict(assigned)
        for slot, at in known.items():
            if at and at.watermark < oldest:
                offset, item = max((at.offset, at.item), (offsets[slot], 0))
                known[slot] = at._replace(offset=offset, item=item, watermark=oldest)
        return super().open(known)


class EarlyWorker(Worker):
    """The worker of the fresh layer's join."""

    _GROUP = "join.early"
    _DOING = "making the early examples of"
    _COMMIT = "early commit"
    _REPLACED = "the topic {} was deleted and made again."

    def __init__(self, settings: Settings, start: int) -> None:
        self._history = settings.fresh_history
        super().__init__(settings.early(), start, True, StatusHolder(settings, "", logged=False))
        self._takeover = _NearTheHead(self._settings, self._feeds, start, self._history)

    def _new_retention(self) -> int:
        return min(super()._new_retention(), max(self._history, HOUR))

    def _problem(self, feed: TopicFeed) -> Problem | None:
        """Return none: what is wrong with the inputs is for the exact join to say."""
        return None

    def _list_schemas(
        self,
        examples: Examples,
        progress: dict[int, Progress],
        follower: Follower,
        problem: Problem | None,
    ) -> None:
        """Write none: the weights get their schema from the exact join."""

    def _reviewer(self, follower: Follower) -> Callable[[JoinStats], None]:
        """Return a function that gives up if the feed is far behind."""
        feed = follower.feed
        opened_at = wall_time()

        def review(_stats: JoinStats) -> None:
            reached = max(feed.wait.watermark, opened_at - self._history)
            if not feed.starved and reached < wall_time() - 2 * self._history:
                raise AssignmentLostError("the early examples are too far behind to be of use")

        return review


@contextmanager
def making_early_examples(settings: Settings, start: int) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_keep_trying, args=(settings, start, stop), name="early")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_trying(settings: Settings, start: int, stop: threading.Event) -> None:
    log_timer = Timer(MINUTE, due_at_once=True)
    while not stop.is_set():
        try:
            EarlyWorker(settings, start).run(stop)
        except Exception as error:
            if log_timer.due():
                log.warning(
                    "no early examples are made for now, since %s",
                    error.gap if isinstance(error, GapError) else error,
                    exc_info=not isinstance(error, StreamFtrlError),
                )
            stop.wait(_RETRY_SECONDS)
