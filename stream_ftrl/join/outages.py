"""Tells an outage of clicks from a lull, and says which impressions an outage has spoilt.

There is one rule. A silence is an *outage* if it lacks clicks beyond chance, and they are not made
up just afterwards. An impression is skipped if the outage took a real share of its own chance of a
click. Confirmations are judged in the same way, and "click" here means either.

`silences` finds a stream that is overdue, before any impression that it could spoil has left. The
join then waits for the silence to end, and reads on: the clicks, and the impressions that it would
otherwise leave in Kafka. `shortfall` counts what those lack, and `composition` allows for a change
in what was shown. It looks several times, each twice as far past the silence, until nothing is
lacking or it has watched for as long as the silence lasted.

Where clicks are sparse, the next one may be hours away. So if `recent_past` shows that the values
which had the last clicks are gone, the stream is overdue only at the pace of the others.

Only so many records are read ahead. If the impressions among them end before the silence does, the
clicks must show by themselves that they were cut off. Or else it is judged again, further on.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Ints, Side
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.audit import find
from stream_ftrl.join.composition import staying
from stream_ftrl.join.label_events import LabelEvents
from stream_ftrl.join.partitions import Amount, Partitions
from stream_ftrl.join.recent_past import MOST_EXAMPLES, RecentPast
from stream_ftrl.join.rules import Halt, Released, importance
from stream_ftrl.join.shortfall import Cohort, Silence
from stream_ftrl.join.silences import POSTPONED, REFERENCE_CLICKS, TOPIC
from stream_ftrl.join.watermarks import FOREVER, NONE
from stream_ftrl.metrics.chance import BEYOND_CHANCE, surprise

MOST_READ_AHEAD = Amount(records=200_000, bytes=128 * 2**20)
"""The most of one input that is read ahead to judge a silence."""
_REAL_SHARE = 0.05  # of an impression's chance of a click
_EARLY_LOOKS = (8, 4, 2)  # a silence is also looked at after these parts of the longest watch
_PARTITION_TIMEOUTS = 8  # after so many, a partition is waited for only if it lacks clicks
_ISOLATED_CLICKS = 3  # so few do not end an outage
_THINNED_OUT = 0.2  # of their peak rate. Clicks that had fallen so low were not cut off.
_SURGE = 0.25  # of the clicks that a silence lacks


class Need(NamedTuple):
    """The partitions of one input that must be read past a watermark."""

    side: Side
    partitions: Bools
    until: int


class Undecided(NamedTuple):
    """What must be read before the join can go on."""

    needs: list[Need]
    holding: bool = False
    """Whether it is the click that ends a silence. That is waited for, however long it takes."""


class _Sight(NamedTuple):
    """What was read ahead around a silence."""

    cohort: Cohort
    nodes: Any
    """The cohort's impressions, as they are queued."""
    clicks: Ints
    """The watermarks of all the stream's clicks since the first of them, in ascending order."""
    ends_early: bool
    """Whether there were too many impressions to get to the end of the silence."""

    @property
    def is_whole(self) -> bool:
        """Whether no clicks are lacking, and enough was seen to have shown it."""
        enough = len(self.cohort.delays) >= BEYOND_CHANCE and not self.ends_early
        return enough and not self.cohort.lacks_clicks()


class OutageGuard:
    """Judges the silences of one join's label events, and notes the outages among them."""

    def __init__(
        self,
        settings: Settings,
        queues: Sequence[Partitions],
        label_events: dict[Side, LabelEvents],
    ) -> None:
        self._settings = settings
        self._grace = settings.join.grace
        self._by_label = bool(settings.only_if and settings.only_if.label_id)
        self._queues = queues
        self._impressions = queues[Side.IMPRESSIONS]
        self._label_events = label_events
        self._lacking: set[tuple[int, Silence]] = set()
        """The early looks at the current silence that found it lacking. They are not repeated."""
        self.past = RecentPast()
        self.cut_at = FOREVER
        """If the input ends in an outage, the watermark by which another click was due."""

    def remember(self, out: Released, rows: slice) -> None:
        """Take the examples just released. Only those since the oldest reference click are kept."""
        since = int(self._label_events[Side.CLICKS].streams[TOPIC]["watermarks"].min())
        nodes = self._impressions.lists.nodes
        places = out.nodes[rows][-MOST_EXAMPLES:]
        if len(places) and nodes["watermark"][places[-1]] >= since:
            newest = slice(rows.stop - len(places), rows.stop)
            released = nodes.take(places)
            weights = importance(out.draws[newest], self._settings.sampling.negative_rate)
            self.past.add(
                self._features(released), released["watermark"], out.labels[newest], weights
            )
        if len(self.past.entries):
            self.past.forget(since)

    def judge(self, halt: Halt) -> Undecided | None:
        """Judge the silence that the release has halted at, or else say what must be read first."""
        events = self._label_events[Side(halt.side)]
        if halt.stream == POSTPONED:
            due, silence = min(events.postponed)
            waiting = self._judge_ended(halt, silence)
            if not waiting:
                events.postponed.remove((due, silence))
            return waiting

        stream = events.streams[halt.stream]
        partitions = events.partitions_of(halt.stream)
        ended = events.queue.next_settled(partitions)
        began = int(stream["last"])
        if not stream["clicks"]:  # it is the time before the first click
            began = min(self._impressions.next_watermark(), ended)
        # Made-up clicks count only within the window. Sparse ones need time to show their rate.
        watch = min(ended - began, max(events.window, int(stream["span"])))
        watched_until = min(ended + watch, FOREVER - 1)
        silence = Silence(halt.stream, began, ended, watched_until, int(stream["span"]) // 2)
        spoilt = events.last_spoilt(halt.stream)
        goes_on = spoilt and stream["clicks"] - stream["clicks_at_outage"] <= _ISOLATED_CLICKS
        frontier = int(events.queue.frontiers(partitions, halt.trust_idle).min())
        is_slower = not goes_on and self._is_slower(halt, silence)
        if isinstance(is_slower, Undecided):
            return is_slower
        if is_slower:
            return None
        is_unused = not goes_on and self._is_unused(halt, silence, frontier)
        if isinstance(is_unused, Undecided):
            return is_unused
        if is_unused:
            self._lacking.clear()
        elif ended > frontier:
            return self._await_end(halt, silence, frontier)
        elif goes_on:
            events.note_outage(silence, 0, spoilt)
        elif waiting := self._judge_ended(halt, silence):
            return waiting
        events.set_deadline(halt.stream, FOREVER)
        return None

    def _is_slower(self, halt: Halt, silence: Silence) -> bool | Undecided:
        """Whether the clicks are not overdue at the pace of what is still shown.

        If so, they are looked at again a timeout later.
        """
        events = self._label_events[Side(halt.side)]
        stream = events.streams[halt.stream]
        deadline = int(stream["deadline"])
        so_far = silence._replace(ended=deadline, watched_until=deadline)
        is_all_clicks = halt.side == Side.CLICKS and halt.stream == TOPIC
        is_due = (
            deadline < min(halt.until, silence.ended) and (halt.side, so_far) not in self._lacking
        )
        if not (is_all_clicks and is_due and len(self.past.entries)):
            return False
        sight = self._look(halt, so_far)
        if isinstance(sight, Undecided):
            return sight
        gone = self.past.clicks_gone(silence.began, self._features(sight.nodes))
        clicks = stream["clicks"] - stream["clicks_then"][stream["references"] % REFERENCE_CLICKS]
        staying_share = (max(clicks - gone, 0) + 1) / (clicks + 1)
        next_look = deadline + max(silence.timeout, self._grace)
        if (next_look - silence.began) * staying_share > silence.timeout:
            self._lacking.add((halt.side, so_far))
            return False
        events.set_deadline(TOPIC, next_look)
        return True

    def _is_unused(self, halt: Halt, silence: Silence, frontier: int) -> bool | Undecided:
        """Whether a partition has long been silent and lacks nothing: its keys may be gone."""
        until = silence.began + _PARTITION_TIMEOUTS * silence.timeout
        so_far = silence._replace(ended=until, watched_until=until)
        is_long = min(silence.ended, frontier) > until
        if silence.stream == TOPIC or not is_long or (halt.side, so_far) in self._lacking:
            return False
        sight = self._look(halt, so_far)
        if isinstance(sight, Undecided):
            return sight
        self._lacking.add((halt.side, so_far))
        return not self._is_outage(sight)

    def _is_outage(self, sight: _Sight) -> bool:
        """Whether the impressions show an outage or, if too few were read, the clicks do."""
        return self._lacks_clicks(sight) or (sight.ends_early and _were_cut_off(sight))

    def _judge_ended(self, halt: Halt, silence: Silence) -> Undecided | None:
        """Note a silence as an outage, postpone it, or let it pass as a lull."""
        events = self._label_events[Side(halt.side)]
        sight = self._watch(halt, silence)
        if isinstance(sight, Undecided):
            return sight
        self._lacking.clear()
        if self._is_outage(sight):
            reach = self._reach(sight.cohort, events.window)
            if reach is not None:
                events.note_outage(silence, reach, self._spoilt_partitions(sight))
                if silence.ended == FOREVER:
                    self.cut_at = min(self.cut_at, silence.began + silence.timeout + self._grace)
        elif sight.ends_early:
            next_impression = halt.until - events.reach
            events.postponed.append((max(_next_look(sight.cohort), next_impression), silence))
        return None

    def _watch(self, halt: Halt, silence: Silence) -> _Sight | Undecided:
        """Return the first look that shows that nothing is lacking, or else the last look."""
        longest = silence.watched_until - silence.ended
        for part in _EARLY_LOOKS if longest > 0 else ():
            early = silence._replace(watched_until=silence.ended + longest // part)
            if (halt.side, early) not in self._lacking:
                sight = self._look(halt, early)
                if isinstance(sight, Undecided) or sight.is_whole:
                    return sight
                self._lacking.add((halt.side, early))
        return self._look(halt, silence)

    def _await_end(self, halt: Halt, silence: Silence, frontier: int) -> Undecided | None:
        """Wait for the click that ends a silence, unless sparse traffic has simply stopped.

        Where dense traffic stops on both topics, their backlogs may still come.
        """
        side = Side(halt.side)
        events = self._label_events[side]
        partitions = events.partitions_of(silence.stream)
        waiting = Undecided([Need(side, partitions, silence.ended - 1)], silence.ended == FOREVER)
        is_dense = silence.timeout <= self._grace
        impressions = self._impressions
        if not waiting.holding or is_dense or impressions.holds(MOST_READ_AHEAD):
            return waiting

        waiting.needs.append(Need(Side.IMPRESSIONS, impressions.everywhere, FOREVER))
        newest = int(impressions.table["watermark"].max())
        shown_until = int(impressions.frontiers(impressions.everywhere, halt.trust_idle).min())
        quiet_until = min(shown_until, frontier)
        if quiet_until <= newest + silence.timeout:
            return waiting
        sight = self._look(halt, silence._replace(ended=quiet_until, watched_until=quiet_until - 1))
        if isinstance(sight, Undecided) or self._lacks_clicks(sight):
            return waiting
        events.set_deadline(silence.stream, newest + self._grace + events.reach)
        return None

    def _look(self, halt: Halt, silence: Silence) -> _Sight | Undecided:
        """Read ahead around a silence, in every input that has a say in it."""
        side = Side(halt.side)
        own = self._label_events[side].partitions_of(silence.stream)
        sides = [side, Side.IMPRESSIONS]
        if side is Side.CLICKS and self._by_label:
            sides.append(Side.ONLY_IF)
        ahead = []
        for each in sides:
            queue = self._queues[each]
            # Impressions that a replay does not have cannot lack clicks, so they are not awaited.
            wanted, awaited = (own, own) if each is side else (queue.everywhere, queue.growing)
            frontiers = queue.frontiers(awaited, halt.trust_idle)
            nodes = queue.look_ahead(wanted, frontiers, silence.watched_until, MOST_READ_AHEAD)
            if nodes is None:
                return Undecided([Need(each, awaited, int(frontiers.min()))])
            ahead.append(nodes)
        return self._match(self._label_events[side], silence, *ahead)

    def _match(
        self, events: LabelEvents, silence: Silence, queued: Any, nodes: Any, named: Any = None
    ) -> _Sight:
        """Match the impressions that were read ahead with the indexed and the queued clicks.

        `named` has the queued confirmations, if the clicks name their label ids.
        """
        clicks = events.seen(silence.stream, queued, silence.watched_until)
        if named is not None:
            named = self._label_events[Side.ONLY_IF].seen(TOPIC, named, silence.watched_until)
            rows = find(clicks["key"], named["label"])
            clicks["key"][rows >= 0] = named["key"][rows[rows >= 0]]
        last_click = int(clicks["watermark"].max(initial=silence.began))
        if last_click > silence.began:  # the next silence is not held against this one
            silence = silence._replace(watched_until=last_click)

        is_full = MOST_READ_AHEAD.is_reached_by(nodes) and nodes["watermark"][-1] < silence.ended
        nodes = nodes[np.abs(nodes["time"] - nodes["watermark"]) <= self._grace]
        since = int(nodes["watermark"].min(initial=FOREVER))
        clicked = self._first_clicks(nodes, clicks, events.window)
        # Impressions that had none of the stream's clicks before the silence cannot lack them.
        saw_before = since < silence.began - self._grace and not events.last_spoilt(silence.stream)
        unconcerned = not len(nodes) or (saw_before and (clicked == FOREVER).all())
        return _Sight(
            cohort=Cohort(silence, nodes["watermark"].copy(), clicked),
            nodes=nodes,
            clicks=np.sort(clicks["watermark"][clicks["time"] >= since]),
            ends_early=bool(is_full and not unconcerned),
        )

    def _first_clicks(self, nodes: Any, clicks: Any, window: int) -> Ints:
        """Return the watermark of each impression's first click, or FOREVER."""
        rows = find(clicks["key"], nodes["id"])
        clicks = clicks[rows >= 0]
        rows = rows[rows >= 0]
        delays = clicks["time"] - nodes["time"][rows]
        counts = (-self._grace <= delays) & (delays <= window)
        first = np.full(len(nodes), FOREVER)
        np.minimum.at(first, rows[counts], clicks["watermark"][counts])
        return first

    def _lacks_clicks(self, sight: _Sight) -> bool:
        """Whether the impressions lack clicks, even allowing for a change in what was shown."""
        if not sight.cohort.lacks_clicks():
            return False
        rows = staying(sight.cohort, self._features(sight.nodes))
        return rows is None or sight.cohort.only(rows).lacks_clicks()

    def _features(self, nodes: Any) -> Features:
        _, values = self._impressions.blobs(nodes)
        features, parse_errors = self._hasher.hash(values)
        return features.with_blanks(parse_errors)

    @cached_property
    def _hasher(self) -> Hasher:
        return Hasher(FeatureSpec.of(self._settings))

    def _reach(self, cohort: Cohort, window: int) -> int | None:
        """Return how long before an outage an impression could lose a real share of its chance.

        None if no impression did. It is a round number, so that workers agree on it.
        """
        _, began, ended, *_ = cohort.silence
        delays = cohort.delays
        # A whole window costs no more than such an outage has, and leaves no wrong label at all.
        if not len(delays) or (ended != FOREVER and ended - began >= window):
            return window
        taken = delays.searchsorted(delays + (ended - began)) - delays.searchsorted(delays)
        ages = delays[taken >= _REAL_SHARE * len(delays)]
        if not len(ages):
            return None
        reach = self._grace
        while reach < ages.max():
            reach *= 2
        return min(reach, window)

    def _spoilt_partitions(self, sight: _Sight) -> list[int]:
        """Return the partitions of the impressions that an outage may have spoilt, or [NONE].

        Where the topics are co-partitioned, the clicks of one partition are for only one of them.
        """
        count = partial(
            np.bincount, sight.nodes["partition"], minlength=len(self._impressions.table)
        )
        chances = count(sight.cohort.chances_in_reference())
        clicks = count(sight.cohort.in_reference)
        busiest = clicks.argmax()
        expected = chances * clicks[busiest] / max(chances[busiest], 1)
        unaffected = (clicks == 0) & (surprise(clicks, expected, clicks[busiest]) >= BEYOND_CHANCE)
        return np.flatnonzero(~unaffected).tolist() if unaffected.any() else [NONE]


def _were_cut_off(sight: _Sight) -> bool:
    """Whether the clicks show an outage by themselves: they stopped short, and no surge followed.

    When traffic ends, its clicks thin out over about the spread of their delays.
    """
    cohort = sight.cohort
    _, began, ended, *_ = cohort.silence
    if cohort.clicks_made_up:
        return False
    delays = cohort.delays
    if not len(delays):
        return True
    before = np.append(cohort.shown[0], sight.clicks[sight.clicks <= began])
    stretch = int(delays.std() / 2)
    counts = before.searchsorted(before, "right") - before.searchsorted(before - stretch, "right")
    stopped_short = counts[-1] >= max(BEYOND_CHANCE, _THINNED_OUT * counts.max())
    were_steady = np.diff(before).max(initial=0) < stretch  # batches always stop short

    after = sight.clicks[sight.clicks > began]
    rate = len(before) / max(began - before[0], 1)
    surplus = np.arange(1, len(after) + 1) - rate * (after - ended)
    surged = surplus.max(initial=0) >= _SURGE * rate * (ended - began)
    return bool(stopped_short and were_steady and not surged)


def _next_look(cohort: Cohort) -> int:
    """Return the time up to which impressions may leave before a silence is judged again.

    Half of the next look is for impressions that it cannot have touched, to serve as reference.
    """
    middle = int(cohort.shown[len(cohort.shown) // 2])
    untouched_until = cohort.silence.began - cohort.delays.max(initial=0)
    return max(middle, int(untouched_until - (middle - cohort.shown[0])))
