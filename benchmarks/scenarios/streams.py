"""The events that a world sends, and the Kafka records that they become.

An event has the time that it is stamped with, and the time at which it arrives. Hosts differ in
their clocks and in how long their events take.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from benchmarks.scenarios.world import PLATFORMS, Impressions, Texts, World
from stream_ftrl.batches import Bools, Ints
from stream_ftrl.config.base import SECOND
from stream_ftrl.tools.simulate.messages import Messages

MIDNIGHT = 1_700_006_400_000
"""The epoch time at which every world begins."""
NO_IMPRESSION = -1
_HOSTS = 6


@dataclass
class Stream:
    """The events of one topic, in any order."""

    rows: Ints
    """The impression that each event is about, or NO_IMPRESSION."""
    ids: Texts
    times: Ints
    arrivals: Ints
    readable: Bools
    in_arrays: bool = False
    """Whether events that arrive together are one record."""

    def take(self, chosen: Ints | Bools) -> "Stream":
        return Stream(*(column[chosen] for column in self._columns()), self.in_arrays)

    def plus(self, other: "Stream") -> "Stream":
        pairs = zip(self._columns(), other._columns(), strict=True)
        return Stream(*map(np.concatenate, pairs), self.in_arrays)

    def _columns(self) -> tuple[Ints, Texts, Ints, Ints, Bools]:
        return self.rows, self.ids, self.times, self.arrivals, self.readable


Streams: TypeAlias = dict[str, Stream]
"""By topic. The impressions' has an event for each request, with the row of its first item."""
Fault: TypeAlias = Callable[[Streams, Impressions, Generator], None]
"""Changes what is sent, or when. The truth stays as it is."""


def sent(world: World, shown: Impressions, random: Generator) -> Streams:
    """Return the world's events as its pipeline delivers them.

    In a closed loop every impression has a click here, since the choice decides which are sent.
    """
    clicked = shown.clicked | bool(world.closed_loop)
    streams = {
        "impressions": from_hosts(shown, shown.positions == 0, shown.times, random),
        "clicks": from_hosts(shown, clicked, shown.click_times, random),
    }
    if world.seen is not None:
        in_view_at = shown.times + random.integers(3 * SECOND, size=shown.size)
        in_view_at = np.minimum(in_view_at, shown.click_times)
        streams["beacons"] = from_hosts(shown, shown.seen, in_view_at, random)
    for fault in world.faults:
        fault(streams, shown, random)
    return streams


def from_hosts(shown: Impressions, chosen: Bools, times: Ints, random: Generator) -> Stream:
    rows = np.flatnonzero(chosen)
    hosts = random.integers(_HOSTS, size=len(rows))
    clock_errors = random.integers(-SECOND, SECOND, _HOSTS)
    latencies = random.integers(10, 2 * SECOND, _HOSTS)
    return Stream(
        rows=rows,
        ids=shown.ids[rows],
        times=times[rows] + clock_errors[hosts],
        arrivals=times[rows] + latencies[hosts],
        readable=np.ones(len(rows), np.bool_),
    )


def records(topic: str, stream: Stream, world: World, shown: Impressions) -> Messages:
    """Return a stream's records in order of arrival, keyed by id and stamped by the broker."""
    stream = stream.take(np.lexsort((stream.times, stream.arrivals)))
    if topic == "impressions":
        logged = replace(shown, fields=shown.fields | shown.overwritten)
        values = requests(stream.rows, stream.times, world, logged)
    else:
        values = _label_events(stream, world)
    values = np.where(stream.readable, values, values.astype("S30"))
    if not stream.in_arrays:
        return Messages(stream.ids.tolist(), values.tolist(), MIDNIGHT + stream.arrivals)
    arrivals, firsts = np.unique(stream.arrivals, return_index=True)
    groups = [group.tolist() for group in np.split(values, firsts[1:])]
    arrays = [b"[%s]" % b",".join(group) if len(group) > 1 else group[0] for group in groups]
    return Messages([b""] * len(arrays), arrays, MIDNIGHT + arrivals)


def requests(rows: Ints, times: Ints, world: World, shown: Impressions) -> Texts:
    """Return the JSON of the requests that begin at these rows: each an impression or a slate."""
    times = MIDNIGHT + times
    if world.slate == 1:
        return _format(b'{"timestamp":%,%}', times, _item(shown, rows))
    items = [_item(shown, rows + position) for position in range(world.slate)]
    template = b'{"timestamp":%,"request_id":%,"items":[' + b",".join([b"{%}"] * len(items)) + b"]}"
    return _format(template, times, rows // world.slate, *items)


def _item(shown: Impressions, rows: Ints) -> Texts:
    """Return an impression's members. Its `row` is no feature, and leads back to the truth."""
    features = _format(
        b'"platform":"%","site":"s%","campaign":"c%"',
        np.array(PLATFORMS, "S")[shown.platforms[rows]],
        shown.sites[rows],
        shown.campaigns[rows],
    )
    for name, values in shown.fields.items():
        features = _format(b'%,"' + name.encode() + b'":%', features, values[rows])
    return _format(b'"impression_id":"%","row":%,"features":{%}', shown.ids[rows], rows, features)


def _label_events(stream: Stream, world: World) -> Texts:
    members = _format(b'"impression_id":"%","timestamp":%', stream.ids, MIDNIGHT + stream.times)
    if world.slate == 1:
        return _format(b"{%}", members)
    return _format(b'{%,"request_id":%}', members, stream.rows // world.slate)


def _format(template: bytes, *columns: Texts | Ints) -> Texts:
    """Fill in each % of the template from a column, for all rows at once."""
    first, *literals = template.split(b"%")
    texts = np.array(first)
    for column, literal in zip(columns, literals, strict=True):
        if column.dtype.kind == "i":
            width = len(str(np.abs(column).max(initial=0))) + 1
            column = column.astype(f"S{width}")
        texts = np.strings.add(texts, np.strings.add(column, literal))
    return texts
