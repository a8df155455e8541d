"""Simulated traffic with what tests and benchmarks plant in it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, Bools, Features, Floats, Hashes, Ints, LabelledRows
from stream_ftrl.join.rules import importance
from stream_ftrl.tools.simulate import traffic as plain
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.tools.simulate.traffic import (
    BLOCK,
    SCATTER,
    Codes,
    Ranks,
    World,
    WorldField,
    draw_ranks,
    scramble,
    sigmoid,
)

_CHURNING_CARDINALITY = 1000
_ITEMS, _CAMPAIGNS = 200, 10
_MOOD, _APPEAL, _NOVELTY = 1.0, 0.5, 1.0  # in the logit


class Traffic(plain.Traffic):
    """The product's traffic, which takes the other `options`, with these as well.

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
        late_clicks: float = plain.Traffic.late_clicks,
        request_size: int = 0,
        slates: bool = False,
        uneven: bool = False,
        item_lifetime: int | None = None,
        id_lifetime: int | None = None,
        launches: Mapping[int, float] | None = None,
        median_delay: int | None = None,
        mean_delays: Sequence[float] = (),
        drift_at: int | None = None,
        **options: Any,
    ) -> None:
        self.late_clicks = late_clicks
        self.request_size = request_size
        self._slates = slates and request_size > 0
        self._uneven = uneven
        self._item_lifetime = item_lifetime
        self._id_lifetime = id_lifetime
        self._launches = launches or {}
        self._median_delay = median_delay
        self._mean_delays = np.array(mean_delays)
        self._drift_at = drift_at
        if drift_at is not None:
            rng = np.random.default_rng([options.get("seed", 0), 0, 1])
            self._drifted = World(self._world_fields(fields), click_rate, interactions, rng)
        super().__init__(fields, click_rate=click_rate, interactions=interactions, **options)
        self.widths += [8] * (len(self._block.codes) - fields)

    def next(self, size: int, clicks_before: int | None = None) -> "TrafficBatch":
        return TrafficBatch(**vars(super().next(size, clicks_before)))

    def drain(self) -> "TrafficBatch":
        """No more impressions, and every click that is still to come."""
        return self.next(0, clicks_before=np.iinfo(np.int64).max)

    def batches(
        self, events: int, size: int = BLOCK, drain: bool = True
    ) -> Iterator["TrafficBatch"]:
        """The next `events` impressions, and then the rest of their clicks."""
        for done in range(0, events, size):
            yield self.next(min(size, events - done))
        if drain:
            yield self.drain()

    def _world_fields(self, count: int) -> list[WorldField]:
        fields = super()._world_fields(count)
        return _uneven(fields) if self._uneven else fields

    def _impressions(self, indices: Ints, draws: Floats) -> tuple[Codes, Floats]:
        shifts = np.zeros(BLOCK, np.float32)
        if self._slates:
            requests = indices // self.request_size
            for field in range(0, len(draws), 2):
                draws[field] = self._uniform(requests, field)
            shifts += _MOOD * self._bell(requests, -1)
        ranks = draw_ranks(self._fields, draws)
        codes = self._codes(ranks, indices)
        if self._item_lifetime:
            shelves = self._rng(2, indices).integers(_ITEMS, size=BLOCK)
            lives, ages = np.divmod(indices / self._item_lifetime + shelves / _ITEMS, 1)
            items = (shelves + _ITEMS * lives).astype(np.uint32)
            shifts += _APPEAL * self._bell(items, -2) + _NOVELTY * (np.exp(-3 * ages) - 1 / 3)
            codes = np.vstack([codes, (items + 1) * SCATTER])
        logits = self._world.logits(ranks)
        if self._drift_at is not None:
            logits = np.where(indices < self._drift_at, logits, self._drifted.logits(ranks))
        probabilities = sigmoid(logits + shifts)
        if self._launches or self._mean_delays.size:
            campaigns, factors = self._campaigns(indices)
            probabilities = np.minimum(probabilities * factors, 0.99)
            codes = np.vstack([codes, (campaigns + 1) * SCATTER])
        return codes, probabilities

    def _click_delays(self, indices: Ints, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._mean_delays.size:
            means = self._mean_delays[self._first_campaigns(indices)]
            return np.minimum(-means * np.log1p(-draws), self.window)
        if self._median_delay:
            return self.window * draws ** math.log2(self.window / self._median_delay)
        return super()._click_delays(indices, draws)

    def _campaigns(self, indices: Ints) -> tuple[Codes, Floats]:
        """Each impression's campaign, and the factor of its click rate."""
        first = self._first_campaigns(indices)
        campaigns, factors = first.astype(np.uint32), np.ones(BLOCK, np.float32)
        for number, (event, factor) in enumerate(sorted(self._launches.items())):
            own = (first == number % _CAMPAIGNS) & (indices >= event)
            campaigns[own], factors[own] = _CAMPAIGNS + number, factor
        return campaigns, factors

    def _first_campaigns(self, indices: Ints) -> Ints:
        """The campaign that each impression would be of, had none been launched."""
        return self._rng(3, indices).integers(_CAMPAIGNS, size=BLOCK)

    def _rng(self, purpose: int, indices: Ints) -> np.random.Generator:
        """A block's own generator for one purpose."""
        return np.random.default_rng([self.seed, purpose, int(indices[0])])

    def _uniform(self, numbers: NDArray[Any], purpose: int) -> Floats:
        """A draw that belongs to each number, in whichever block it turns up."""
        salt = np.uint64(hash((self.seed, purpose, 0)) % 2**64)
        bits = scramble(scramble(numbers.astype(np.uint64) + salt))
        return ((bits >> np.uint64(40)) * 2.0**-24).astype(np.float32)

    def _bell(self, numbers: NDArray[Any], purpose: int) -> Floats:
        """Such a draw with mean 0 and deviation 1, and nearly normal."""
        draws = [self._uniform(numbers, 10 * purpose - part) for part in range(3)]
        return np.asarray(2 * np.sum(draws, axis=0) - 3, np.float32)

    def _codes(self, ranks: Ranks, indices: Ints) -> Codes:
        """The id that holds each rank. A new id takes over the effects of the one it replaces."""
        serials = (ranks + 1).astype(np.uint32)
        for row, field in zip(serials, self._fields, strict=True):
            if self._id_lifetime and field.cardinality >= _CHURNING_CARDINALITY:
                phases = (row * SCATTER) * 2.0**-32  # ids retire one by one, not all at once
                row += (indices / self._id_lifetime + phases).astype(np.uint32) * field.cardinality
        return serials * SCATTER


class TrafficBatch(plain.TrafficBatch):
    traffic: Traffic

    @property
    def ids(self) -> list[str]:
        return [digits.tobytes().decode() for digits in self._id_digits(self.indices)]

    def of_launch(self, number: int) -> Bools:
        """Which impressions are of the campaign that was launched as this one, counted from 0."""
        return np.asarray(
            self.codes[-1] == (np.array([_CAMPAIGNS + number + 1], np.uint32) * SCATTER)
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
        return Features(starts, scramble(keys.ravel()), ones, np.ones(keys.size, np.bool_), names)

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
        return scramble((self.indices // size + 1 if size else 0 * self.indices).astype(np.uint64))

    def _messages(self, indices: Ints, times: Ints, rest: list[Any]) -> Messages:
        if self.traffic.request_size:
            requests = self._id_digits(~(indices // self.traffic.request_size))
            rest = [b',"request_id":"', requests[:, :16], b'"', *rest]
        return super()._messages(indices, times, rest)


def _uneven(fields: list[WorldField]) -> list[WorldField]:
    """As in real logs: each useful field is worth half as much as the one before, the later half
    of the fields are noise, and only the first three that can interact do."""
    useful = [at for at, field in enumerate(fields[: len(fields) // 2 + 1]) if field.strength]
    paired = [at for at, field in enumerate(fields) if field.interacts][:3]
    return [
        WorldField(field.cardinality, 0.5 ** useful.index(at) if at in useful else 0, at in paired)
        for at, field in enumerate(fields)
    ]
