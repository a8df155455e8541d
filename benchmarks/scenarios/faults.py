"""What a pipeline does to events. Some faults lose clicks, and others are harmless.

A fault acts on a selection, as in `lose(clicks(platform("web"), since=2 * HOUR))`. A world's
faults are applied in order.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks.scenarios.streams import NO_IMPRESSION, Fault, Stream, Streams, from_hosts
from benchmarks.scenarios.world import Impressions, Part, everything, uuids
from stream_ftrl.batches import ALL_TIME, Bools, Ints, Span
from stream_ftrl.config.base import SECOND
from tests.trainer.rig import partition_of


@dataclass(frozen=True)
class Selection:
    """A random share of the events of one topic and one part, which arrive within a span."""

    topic: str
    part: Part = everything
    since: int = 0
    lasting: int = ALL_TIME.stop
    share: float = 1.0

    @property
    def until(self) -> int:
        return self.since + self.lasting

    def pick(self, streams: Streams, shown: Impressions, random: Generator) -> tuple[Stream, Bools]:
        """Return the topic's stream, and which of its events are selected."""
        stream = streams[self.topic]
        chosen = self.part(shown)[stream.rows] & (stream.rows != NO_IMPRESSION)
        chosen &= (self.since <= stream.arrivals) & (stream.arrivals < self.until)
        chosen &= random.random(len(chosen)) < self.share
        return stream, chosen


impressions = partial(Selection, "impressions")
clicks = partial(Selection, "clicks")
beacons = partial(Selection, "beacons")


def first_partition(of: int) -> Part:
    """Pick the impressions whose clicks go to the first of this many partitions."""
    return lambda shown: np.array([partition_of(key, of) == 0 for key in shown.ids.tolist()])


# What arrives


def lose(events: Selection) -> Fault:
    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        streams[events.topic] = stream.take(~chosen)

    return fault


def resend(events: Selection) -> Fault:
    """Send the events again at the end of their span, as a shipper does after a restart."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        copies = stream.take(chosen)
        copies.arrivals[:] = events.until
        streams[events.topic] = stream.plus(copies)

    return fault


def add_bots(events: Selection) -> Fault:
    """Add as many events again, at other times, with ids that no impression has."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        bots = stream.take(chosen)
        size = len(bots.rows)
        bots.rows[:] = NO_IMPRESSION
        bots.ids = uuids(size, random)
        bots.times = random.integers(bots.times.min(), bots.times.max(), size)
        bots.arrivals = bots.times + SECOND
        streams[events.topic] = stream.plus(bots)

    return fault


def flood(part: Part, since: int, lasting: int, share: float) -> Fault:
    """Let bots click a share of the part's impressions, as quickly as people do."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        chosen = part(shown) & Span(since, since + lasting).holds(shown.times)
        chosen &= random.random(shown.size) < share
        bots = from_hosts(shown, chosen, shown.click_times, random)
        streams["clicks"] = streams["clicks"].plus(bots)

    return fault


# When it arrives


def hold_back(events: Selection) -> Fault:
    """Deliver the events at the end of their span, with their true times."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.arrivals[chosen] = events.until

    return fault


def pause(events: Selection) -> Fault:
    """Let the events be made and stamped just after their span, as after a deployment."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.times[chosen] += events.lasting
        stream.arrivals[chosen] += events.lasting

    return fault


def upload(events: Selection, every: int) -> Fault:
    """Deliver the events in batches, with their true times."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.arrivals[chosen] = _next_multiple(stream.arrivals[chosen], every)

    return fault


def stamp_by_job(events: Selection, every: int, taking: int) -> Fault:
    """Let a periodic job write the events, and stamp them as it does."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        starts = _next_multiple(stream.arrivals[chosen], every)
        stream.times[chosen] = starts + random.integers(taking, size=len(starts))
        stream.arrivals[chosen] = stream.times[chosen]

    return fault


def _next_multiple(times: Ints, period: int) -> Ints:
    return (times // period + 1) * period


# What it looks like


def upper_case_ids(events: Selection) -> Fault:
    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.ids[chosen] = np.strings.upper(stream.ids[chosen])

    return fault


def mangle_ids(events: Selection) -> Fault:
    """Cut the ids short, as a column of 32 characters does."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.ids[chosen] = stream.ids[chosen].astype("S32")

    return fault


def leave_macro(events: Selection) -> Fault:
    """Send the macro that the id should have replaced."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.ids[chosen] = b"${AUCTION_ID}"

    return fault


def truncate(events: Selection) -> Fault:
    """Cut the records short, so that they are not JSON."""

    def fault(streams: Streams, shown: Impressions, random: Generator) -> None:
        stream, chosen = events.pick(streams, shown, random)
        stream.readable[chosen] = False

    return fault


def leak(name: str, since: int) -> Fault:
    """Add a field that is 0 when an ad is scored, and that the log fills in after a click."""

    def fault(_streams: Streams, shown: Impressions, random: Generator) -> None:
        is_filled = shown.clicked & (shown.times >= since)
        shown.fields[name] = np.zeros(shown.size, np.int64)
        shown.overwritten[name] = is_filled * random.integers(1, 6, shown.size)

    return fault


def clicks_in_arrays(every: int) -> Fault:
    """Let a gateway write one record each period: an object for one click, or else an array."""

    def fault(streams: Streams, _shown: Impressions, _random: Generator) -> None:
        stream = streams["clicks"]
        stream.arrivals = _next_multiple(stream.arrivals, every)
        stream.in_arrays = True

    return fault
