"""Simulated ad traffic whose true click probabilities are known.

    logit = bias + sum_f w[f, rank_f] + sum_{f<g} <v[f, rank_f], v[g, rank_g]>

Fields are independent, and within a field the id of rank r has a chance of about 1/r (Zipf).
Every w and v has mean zero under those chances. An interaction therefore adds nothing, on
average, to the logit of any one id, and a linear model cannot learn it.

Events are drawn in fixed blocks, each from its own seed, so the stream does not depend on how it
is cut into batches.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from threading import Event
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Hashes, Ints
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.tools.simulate.messages import Messages

BLOCK = 8192
LATEST_CLICK = 1.25
"""The longest delay of a late click, in windows."""
SCATTER = np.uint32(0x9E3779B1)  # odd, so distinct numbers stay distinct, in the low 16 bits too
_NEVER = -1
RANK = 3
LINEAR_DEVIATION = 0.8
_CALIBRATION_ROWS = 50_000

Ranks = NDArray[np.int32]
"""One row for each field, one column for each event."""
Codes = NDArray[np.uint32]
"""The feature values, in the same shape."""


class WorldField(NamedTuple):
    cardinality: int
    strength: float
    """The relative size of the linear effects."""
    interacts: bool = False


FIELD_CYCLE = (
    WorldField(30, 1.0, interacts=True),
    WorldField(200, 1.0, interacts=True),
    WorldField(8, 1.0),
    WorldField(100_000, 0.4),
    WorldField(60, 0.0, interacts=True),
    WorldField(1_000, 0.0),
    WorldField(4, 1.0),
    WorldField(500, 1.0, interacts=True),
    WorldField(3_000, 0.7),
    WorldField(24, 0.0),
    WorldField(1_000_000, 0.0),
)


def draw_ranks(fields: list[WorldField], draws: Floats) -> Ranks:
    """From uniform draws. Rank r has the chance log((r + 2) / (r + 1)) / log(cardinality + 1)."""
    cardinalities = np.array([[field.cardinality] for field in fields], np.int32)
    draws *= np.log1p(cardinalities, dtype=np.float32)
    ranks: Ranks = np.minimum(np.exp(draws).astype(np.int32), cardinalities) - 1
    return ranks


class World:
    """One draw of all effects, with the bias that gives the click rate asked for."""

    def __init__(
        self,
        fields: list[WorldField],
        click_rate: float,
        interactions: float,
        rng: np.random.Generator,
    ) -> None:
        scale = LINEAR_DEVIATION / np.linalg.norm([field.strength for field in fields])
        self._linear = {
            index: _effects(field, 1, scale * field.strength, rng)[0]
            for index, field in enumerate(fields)
            if field.strength
        }
        paired = [index for index, field in enumerate(fields) if field.interacts]
        terms = max(1, RANK * len(paired) * (len(paired) - 1) // 2)
        scale = (interactions**2 / terms) ** 0.25
        self._vectors = {index: _effects(fields[index], RANK, scale, rng) for index in paired}
        ranks = draw_ranks(fields, rng.random((len(fields), _CALIBRATION_ROWS), np.float32))
        self._bias = _bias_for(click_rate, self._effect(ranks))

    def logits(self, ranks: Ranks) -> Floats:
        return self._effect(ranks) + self._bias

    def _effect(self, ranks: Ranks) -> Floats:
        effect = np.zeros(ranks.shape[1], np.float32)
        for field, weights in self._linear.items():
            effect += weights.take(ranks[field])
        earlier = np.zeros((RANK, ranks.shape[1]), np.float32)
        for field, table in self._vectors.items():
            vectors = table.take(ranks[field], axis=1)
            effect += (earlier * vectors).sum(axis=0)
            earlier += vectors
        return effect


def _effects(field: WorldField, rows: int, deviation: float, rng: np.random.Generator) -> Floats:
    """Random effects with mean zero and the given deviation, under the ids' own chances."""
    chances = np.diff(np.log1p(np.arange(field.cardinality + 1))) / np.log1p(field.cardinality)
    effects = rng.standard_normal((rows, field.cardinality))
    effects -= (effects * chances).sum(axis=1, keepdims=True)
    effects *= deviation / np.sqrt((effects**2 * chances).sum(axis=1, keepdims=True))
    return effects.astype(np.float32)


def _bias_for(click_rate: float, effects: Floats) -> float:
    low, high = -30.0, 30.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        if sigmoid(effects + middle).mean() < click_rate:
            low = middle
        else:
            high = middle
    return low


def sigmoid(logits: Floats) -> Floats:
    # Beyond 16, float32 rounds the result to 1, and the floor's log loss would be undefined.
    return np.asarray(1 / (1 + np.exp(-logits.clip(-60, 16))), np.float32)


class _Block(NamedTuple):
    """Events run along the last axis of every column."""

    codes: Codes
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

    A subclass can plant more in it, through `_world_fields`, `_impressions` and `_click_delays`.
    """

    late_clicks = 0.02
    """Clicks that come after the window, for each one that counts."""

    def __init__(
        self,
        fields: int = 22,
        *,
        click_rate: float = 0.1,
        interactions: float = 1.0,
        events_per_second: float = 100,
        start: int = 1_700_000_000_000,
        window: int = 10 * MINUTE,
        seed: int = 0,
    ) -> None:
        self.events_per_second = events_per_second
        self.start = start
        self.window = window
        self.seed = seed
        self.position = 0
        """How many impressions have been handed out."""
        self._fields = self._world_fields(fields)
        self.widths = [4 if field.cardinality < 100 else 8 for field in self._fields]
        """Hex digits in each field's values."""
        self._late_chance = self.late_clicks * click_rate / (1 - click_rate)
        rng = np.random.default_rng([seed, 0, 0])
        self._world = World(self._fields, click_rate, interactions, rng)
        self._block = self._draw(0)
        self._unsent = np.empty((2, 0), np.int64)  # each coming click's impression, and its time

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
        draws = rng.random((len(self._fields), BLOCK), np.float32)
        codes, probabilities = self._impressions(indices, draws)
        click, lateness, wait = rng.random((3, BLOCK))
        labels = click < probabilities
        # Late clicks fall on unclicked impressions, so `probabilities` stays the labels' truth.
        late_delays = 1 + self.window * (1 + wait * (LATEST_CLICK - 1))
        delays = np.select(
            [labels, lateness < self._late_chance],
            [self._click_delays(indices, wait), late_delays],
            _NEVER,
        )
        return _Block(codes, probabilities, labels, delays.astype(np.int64))

    def _world_fields(self, count: int) -> list[WorldField]:
        return list(islice(cycle(FIELD_CYCLE), count))

    def _impressions(self, indices: Ints, draws: Floats) -> tuple[Codes, Floats]:
        """Turn a block's uniform draws into its feature values and its chances of a click."""
        ranks = draw_ranks(self._fields, draws)
        return (ranks + 1).astype(np.uint32) * SCATTER, sigmoid(self._world.logits(ranks))

    def _click_delays(self, indices: Ints, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn a block's uniform draws into delays within the window."""
        return self.window * draws**3


@dataclass(frozen=True)
class TrafficBatch:
    traffic: Traffic
    indices: Ints
    """Each impression's number in the stream."""
    times: Ints
    labels: Bools
    """What a join with the traffic's window makes of each impression."""
    probabilities: Floats
    """The true chance of a click. Their log loss is the floor: no model can expect less."""
    codes: Codes
    arrivals: Ints
    """Two rows: the index of each click's impression, and the click's time."""

    @property
    def size(self) -> int:
        return len(self.indices)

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
        first = scramble(scramble(indices.astype(np.uint64)) ^ stream)
        return np.concatenate([_hex(first), _hex(scramble(first.copy()))], axis=1)


def scramble(bits: Hashes) -> Hashes:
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


# Traffic that happens now

TICK_SECONDS = 0.05
Batch_co = TypeVar("Batch_co", covariant=True)


class Stream(Protocol[Batch_co]):
    """`Traffic`, or a `Market`."""

    start: int
    events_per_second: float

    @property
    def position(self) -> int: ...

    @property
    def clicks_to_come(self) -> int: ...

    def next(self, size: int, clicks_before: int | None = None) -> Batch_co: ...


def paced(
    traffic: Stream[Batch_co],
    events: int | None = None,
    stop: Event | None = None,
    clock: Callable[[], int] = wall_time,
) -> Iterator[Batch_co]:
    """Hand out each impression and click once the clock has passed its time.

    What is already due comes at full speed, so traffic that starts in the past is a backlog that
    goes on live. It ends when `stop` is set, or after `events` impressions and all their clicks.
    """
    stop = stop or Event()
    last = math.inf if events is None else traffic.position + events
    while not stop.is_set() and (traffic.position < last or traffic.clicks_to_come):
        now = clock()
        due = math.ceil((now - traffic.start) * traffic.events_per_second / SECOND)
        size = int(max(0, min(due, last, traffic.position + BLOCK) - traffic.position))
        # Clicks must not overtake impressions that are due and have not been handed out.
        behind = traffic.position + size < min(due, last)
        yield traffic.next(size, clicks_before=None if behind else now)
        if not behind:
            stop.wait(TICK_SECONDS)
