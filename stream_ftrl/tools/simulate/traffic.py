"""Simulated ad traffic whose true click probabilities are known.

Events are drawn in fixed blocks, each from its own seed, so the stream does not depend on how it
is cut into batches. `world` says what is planted in it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, Bools, Features, Floats, Hashes, Ints, LabelledRows
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.join.rules import importance
from stream_ftrl.tools.simulate import world
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.tools.simulate.world import FIELD_CYCLE, Ranks, World, draw_ranks

BLOCK = 8192
LATEST_CLICK = 1.25
"""The longest delay of a late click, in windows."""
_NEVER = -1
_CHURNING_CARDINALITY = 1000
_ITEMS, _CAMPAIGNS = 200, 10
_MOOD, _APPEAL, _NOVELTY = 1.0, 0.5, 1.0  # in the logit
_SCATTER = np.uint32(0x9E3779B1)  # odd, so distinct numbers stay distinct, in the low 16 bits too


class _Block(NamedTuple):
    """Events run along the last axis of every column."""

    codes: NDArray[np.uint32]
    probabilities: Floats
    labels: Bools
    delays: Ints

    def take(self, events: slice) -> "_Block":
        return _Block._make(column[..., events] for column in self)


class Traffic:
    """An endless, seeded stream of impressions and their clicks.

    fields: categorical fields, with 4 to a million ids each. Some have no effect.
    click_rate: the share of impressions that are clicked within the window.
    interactions: the deviation of the logit's pairwise part. 0 plants none.
    window: the longest delay of a click that counts. Half come within an eighth of it.
    late_clicks: clicks that come after the window, for each one that counts.
    request_size: impressions in a row that share a request id. 0 leaves request ids out.
    slates: a request's impressions share every other field, and a mood that no field shows.
    uneven: fields are of very unequal worth, half are noise, and three pairs interact strongly.
    item_lifetime: adds a field of 200 items, each replaced after so many events. An item has an
        appeal of its own, and is clicked most while it is new.
    id_lifetime: events after which each id of the large fields gives way to a new one.
    launches: adds a field of ten campaigns. From each of these events on, one of them is new, and
        is clicked so many times as often as usual.
    median_delay: of the clicks that count, in place of an eighth of the window.
    mean_delays: of the clicks of each of those ten campaigns, in place of one law for all. A new
        campaign takes over the delays of the one that it replaces.
    drift_at: the event from which all effects are drawn anew.
    """

    def __init__(
        self,
        fields: int = 22,
        *,
        click_rate: float = 0.1,
        interactions: float = 1.0,
        events_per_second: float = 100,
        start: int = 1_700_000_000_000,
        window: int = 10 * MINUTE,
        late_clicks: float = 0.02,
        request_size: int = 0,
        slates: bool = False,
        uneven: bool = False,
        item_lifetime: int | None = None,
        id_lifetime: int | None = None,
        launches: Mapping[int, float] | None = None,
        median_delay: int | None = None,
        mean_delays: Sequence[float] = (),
        drift_at: int | None = None,
        seed: int = 0,
    ) -> None:
        self.events_per_second, self.start, self.window = events_per_second, start, window
        self.request_size, self.seed = request_size, seed
        self.position = 0
        """How many impressions have been handed out."""
        self._fields = list(islice(cycle(FIELD_CYCLE), fields))
        if uneven:
            self._fields = world.uneven(self._fields)
        self._slates, self._item_lifetime = slates and request_size > 0, item_lifetime
        self._late_chance = late_clicks * click_rate / (1 - click_rate)
        self._id_lifetime, self._drift_at = id_lifetime, drift_at
        self._launches, self._mean_delays = launches or {}, np.array(mean_delays)
        self._delay_power = math.log2(window / median_delay) if median_delay else 3
        self._worlds = [
            World(self._fields, click_rate, interactions, np.random.default_rng([seed, 0, era]))
            for era in range(1 if drift_at is None else 2)
        ]
        self._block = self._draw(0)
        self._unsent = np.empty((2, 0), np.int64)  # each coming click's impression, and its time
        self.widths = [4 if field.cardinality < 100 else 8 for field in self._fields]
        """Hex digits in each field's values."""
        self.widths += [8] * (len(self._block.codes) - fields)

    def time_of(self, indices: Ints | int) -> Ints:
        elapsed = np.multiply(indices, SECOND) / self.events_per_second
        return np.asarray(elapsed).astype(np.int64) + self.start

    @property
    def clicks_to_come(self) -> int:
        return int(self._unsent.shape[1])

    def next(self, size: int, clicks_before: int | None = None) -> "TrafficBatch":
        """The next impressions, and the clicks before a time: by default, the next impression's."""
        indices = np.arange(self.position, self.position + size)
        rows, times = self._advance(size), self.time_of(indices)
        clicks = np.stack([indices, times + rows.delays])[:, rows.delays != _NEVER]
        unsent = np.concatenate([self._unsent, clicks], axis=1)
        due = unsent[1] < (self.time_of(self.position) if clicks_before is None else clicks_before)
        self._unsent = unsent[:, ~due]
        return TrafficBatch(
            self, indices, times, rows.labels, rows.probabilities, rows.codes, unsent[:, due]
        )

    def drain(self) -> "TrafficBatch":
        """No more impressions, and every click that is still to come."""
        unsent, self._unsent = self._unsent, self._unsent[:, :0]
        rows, none = self._block.take(slice(0)), np.empty(0, np.int64)
        return TrafficBatch(self, none, none, rows.labels, rows.probabilities, rows.codes, unsent)

    def batches(
        self, events: int, size: int = BLOCK, drain: bool = True
    ) -> Iterator["TrafficBatch"]:
        """The next `events` impressions, and then the rest of their clicks."""
        for done in range(0, events, size):
            yield self.next(min(size, events - done))
        if drain:
            yield self.drain()

    def _advance(self, size: int) -> _Block:
        pieces = [self._block.take(slice(0))]
        stop = self.position + size
        while self.position < stop:
            first = self.position % BLOCK
            pieces.append(self._block.take(slice(first, first + stop - self.position)))
            self.position += len(pieces[-1].labels)
            if self.position % BLOCK == 0:
                self._block = self._draw(self.position)
        return _Block._make(np.concatenate(column, axis=-1) for column in zip(*pieces, strict=True))

    def _draw(self, first: int) -> _Block:
        rng = np.random.default_rng([self.seed, 1, first])
        indices = np.arange(first, first + BLOCK)
        draws, shifts = (
            rng.random((len(self._fields), BLOCK), np.float32),
            np.zeros(BLOCK, np.float32),
        )
        if self._slates:
            requests = indices // self.request_size
            for field in range(0, len(draws), 2):
                draws[field] = self._uniform(requests, field)
            shifts += _MOOD * self._bell(requests, -1)
        ranks = draw_ranks(self._fields, draws)
        codes = self._codes(ranks, indices)
        if self._item_lifetime:
            places = np.random.default_rng([self.seed, 2, first]).integers(_ITEMS, size=BLOCK)
            lives, ages = np.divmod(indices / self._item_lifetime + places / _ITEMS, 1)
            items = (places + _ITEMS * lives).astype(np.uint32)
            shifts += _APPEAL * self._bell(items, -2) + _NOVELTY * (np.exp(-3 * ages) - 1 / 3)
            codes = np.vstack([codes, (items + 1) * _SCATTER])
        drifted = BLOCK if self._drift_at is None else max(0, self._drift_at - first)
        eras = zip(self._worlds, (slice(drifted), slice(drifted, None)), strict=False)
        probabilities = np.concatenate(
            [w.probabilities(ranks[:, at], shifts[at]) for w, at in eras]
        )
        if self._launches or self._mean_delays.size:
            places = np.random.default_rng([self.seed, 3, first]).integers(_CAMPAIGNS, size=BLOCK)
            campaigns, factors = places.astype(np.uint32), np.ones(BLOCK, np.float32)
            for number, (event, factor) in enumerate(sorted(self._launches.items())):
                own = (places == number % _CAMPAIGNS) & (indices >= event)
                campaigns[own], factors[own] = _CAMPAIGNS + number, factor
            probabilities = np.minimum(probabilities * factors, 0.99)
            codes = np.vstack([codes, (campaigns + 1) * _SCATTER])
        click, lateness, wait = rng.random((3, BLOCK))
        labels = click < probabilities
        waits = self.window * wait**self._delay_power
        if self._mean_delays.size:
            waits = np.minimum(-self._mean_delays[places] * np.log1p(-wait), self.window)
        # Late clicks fall on unclicked impressions, so `probabilities` stays the labels' truth.
        late_delays = 1 + self.window * (1 + wait * (LATEST_CLICK - 1))
        delays = np.select(
            [labels, lateness < self._late_chance],
            [waits, late_delays],
            _NEVER,
        )
        return _Block(codes, probabilities, labels, delays.astype(np.int64))

    def _uniform(self, numbers: NDArray[Any], purpose: int) -> Floats:
        """A draw that belongs to each number, in whichever block it turns up."""
        salt = np.uint64(hash((self.seed, purpose, 0)) % 2**64)
        bits = _scramble(_scramble(numbers.astype(np.uint64) + salt))
        return ((bits >> np.uint64(40)) * 2.0**-24).astype(np.float32)

    def _bell(self, numbers: NDArray[Any], purpose: int) -> Floats:
        """Such a draw with mean 0 and deviation 1, and nearly normal."""
        draws = [self._uniform(numbers, 10 * purpose - part) for part in range(3)]
        return np.asarray(2 * np.sum(draws, axis=0) - 3, np.float32)

    def _codes(self, ranks: Ranks, indices: Ints) -> NDArray[np.uint32]:
        """The id that holds each rank. A new id takes over the effects of the one it replaces."""
        serials = (ranks + 1).astype(np.uint32)
        for row, field in zip(serials, self._fields, strict=True):
            if self._id_lifetime and field.cardinality >= _CHURNING_CARDINALITY:
                phases = (row * _SCATTER) * 2.0**-32  # ids retire one by one, not all at once
                row += (indices / self._id_lifetime + phases).astype(np.uint32) * field.cardinality
        return serials * _SCATTER


@dataclass(frozen=True)
class TrafficBatch:
    traffic: Traffic
    indices: Ints
    """Each impression's place in the stream."""
    times: Ints
    labels: Bools
    """What a join with the traffic's window makes of each impression."""
    probabilities: Floats
    """The true chance of a click. Their log loss is the floor: no model can expect less."""
    codes: NDArray[np.uint32]
    """The feature values: one row for each field."""
    arrivals: Ints
    """Two rows: the index of each click's impression, and the click's time."""

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def ids(self) -> list[str]:
        return [key.decode() for key in _rows(self._id_digits(self.indices))]

    def of_launch(self, number: int) -> Bools:
        """Which impressions are of the campaign that was launched as this one, counted from 0."""
        return np.asarray(
            self.codes[-1] == (np.array([_CAMPAIGNS + number + 1], np.uint32) * _SCATTER)
        )

    def losses(self) -> NDArray[np.float64]:
        """Each impression's log loss under the true probabilities."""
        truth = self.probabilities.astype(np.float64)
        return -np.log(np.where(self.labels, truth, 1 - truth))

    def features(self) -> Features:
        """The rows with no JSON between. Their keys are not the ones that hashing would give."""
        fields = len(self.codes)
        keys = self.codes.T.astype(np.uint64, order="C")
        keys |= np.arange(1, fields + 1, dtype=np.uint64) << 32
        starts = np.arange(self.size + 1) * fields
        ones = np.ones(keys.size, np.float32)
        names = np.tile(np.arange(fields, dtype=np.uint32), self.size)
        return Features(starts, _scramble(keys.ravel()), ones, np.ones(keys.size, np.bool_), names)

    def rows(self, rate: float = 1.0) -> LabelledRows:
        """The examples that a join would make, with this share of the negatives."""
        draws = np.where(
            self.labels, EXEMPT, np.random.default_rng(self.indices[:1]).random(self.size)
        )
        columns = self.labels, importance(draws, rate), self.times, self.requests(), draws
        rows = LabelledRows(self.features(), *columns)
        return rows if rate == 1 else rows.take(np.flatnonzero(rows.weights))

    def requests(self) -> Hashes:
        size = self.traffic.request_size
        return _scramble((self.indices // size + 1 if size else 0 * self.indices).astype(np.uint64))

    @cached_property
    def impressions(self) -> Messages:
        parts: list[bytes | NDArray[np.uint8]] = []
        for field, width in enumerate(self.traffic.widths):
            opening = b'",' if field else b',"features":{'
            parts += [opening + b'"field_%02d":"' % field, _hex(self.codes[field])[:, :width]]
        return self._messages(self.indices, self.times, [*parts, b'"}}'])

    @cached_property
    def clicks(self) -> Messages:
        indices, times = self.arrivals[:, np.argsort(self.arrivals[1], kind="stable")]
        return self._messages(indices, times, [b"}"])

    def _messages(
        self, indices: Ints, times: Ints, rest: list[bytes | NDArray[np.uint8]]
    ) -> Messages:
        """Every part has a fixed width, so the JSON is written as columns of one byte matrix."""
        ids = self._id_digits(indices)
        parts = [b'{"impression_id":"', ids, b'","timestamp":', _decimal(times)]
        if self.traffic.request_size:
            requests = self._id_digits(~(indices // self.traffic.request_size))
            parts += [b',"request_id":"', requests[:, :16], b'"']
        columns: list[Any] = [
            np.broadcast_to(np.frombuffer(part, np.uint8), (len(ids), len(part)))
            if isinstance(part, bytes)
            else part
            for part in parts + rest
        ]
        return Messages(_rows(ids), _rows(np.concatenate(columns, axis=1)), times)

    def _id_digits(self, indices: Ints) -> NDArray[np.uint8]:
        """32 hex digits, which differ between streams with another seed or start."""
        stream = np.uint64(hash((self.traffic.seed, self.traffic.start)) % 2**64)
        first = _scramble(_scramble(indices.astype(np.uint64)) ^ stream)
        return np.concatenate([_hex(first), _hex(_scramble(first.copy()))], axis=1)


def _scramble(bits: Hashes) -> Hashes:
    """A bijection that leaves no pattern in the high or the low bits. Works in place."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits *= np.uint64(multiplier)
        bits ^= bits >> np.uint64(31)
    return bits


def _hex(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    digits = numbers.astype(numbers.dtype.newbyteorder("<")).tobytes().hex().encode()
    return np.frombuffer(digits, np.uint8).reshape(-1, 2 * numbers.itemsize)


def _decimal(times: Ints) -> NDArray[np.uint8]:
    """13 digits, which last until the year 2286. JSON allows leading spaces, but no zeros."""
    heads = times[:, None] // 10 ** np.arange(12, -1, -1)
    leading = (heads == 0) & (np.arange(13) < 12)
    return np.where(leading, ord(" "), ord("0") + heads % 10).astype(np.uint8)


def _rows(matrix: NDArray[np.uint8]) -> list[bytes]:
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"S{matrix.shape[1]}").ravel().tolist()
    return rows
