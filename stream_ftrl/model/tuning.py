"""Self-tuning: each field learns a scale for its linear weights, one for its factors, and a decay.

One learning rate cannot suit both a user id and an hour of the day. So the scales are learnt too,
by their *hypergradient*: the slope of the likelihood in the scale's logarithm. For one example it
is the error times the field's part of the logit. Over a period, T sums the hypergradients and B
their squares. Q, which starts at 0.01, gains the squares too. At the period's end

    log scale += 0.25 T / (sqrt(Q) + 0.5 B);    Q *= 0.98

A scale that moves changes every published weight of its field. So it stands still within a period,
and takes its steps only once they add up to 5%.

The decay rate q, whose hypergradient `ftrl.step_with_decay` gives, is learnt in the same way. Its
Q starts at 1e-12, and

    log q += 0.5 T / (sqrt(Q) + B), by at most 1

K is the share of the field's past that has not decayed. As it falls, q takes over from the linear
scale, whose steps are multiplied by K squared. Otherwise the scale of a drifting field would shrink
without end, since stale weights are always too large, and the field would stop learning.

A field's *id* is the hash of its name. Its *number* fits in a byte of a row, and finds its scales.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import HISTORY_PARTS, State
from stream_ftrl.config.base import HOUR
from stream_ftrl.kernels import inline, kernel, subroutine

UNKNOWN_FIELD = 0
"""The number in a row from a checkpoint of format 1, until it is next learnt. Its scales stay 1."""
OTHER_FIELDS = 255
"""The number that new fields share, once those below it are taken."""
_LAST_FOR_PARTS = 200  # the numbers above are kept for whole fields

# The columns of `Tuner.scales`.
LINEAR = 0
FACTORS = 1
DECAY = 2

_SCALE = np.dtype(
    [
        ("value", "<f8"),  # the scale in use, or q
        ("target", "<f8"),  # the scale with all its steps taken, or K
        ("hypergradients", "<f8"),  # T
        ("squares", "<f8"),  # B
        ("past_squares", "<f8"),  # Q
    ]
)
_PROGRESS = np.dtype(
    [
        ("fields", "<i8"),  # the last number that was given out
        ("examples", "<i8"),
        ("period_start", "<i8"),  # in examples
        ("period_clock", "<i8"),  # at its start
    ]
)

_LOWEST_SCALE = math.exp(-4)
_HIGHEST_SCALES = (math.exp(4), math.exp(2.3))  # LINEAR and FACTORS
_HISTORY_SCALES = (0.25, 0.1)  # small, so that a history which says nothing costs next to nothing
_LEAST_MOVE = 0.05  # in the logarithm of a scale
_PAST_KEPT = 0.98  # from one period to the next

# Decay rates are per hour.
_FIRST_DECAY = math.log(2) / (7 * 24)  # a half-life of a week
_SLOWEST_DECAY = math.exp(-12)
_FASTEST_DECAY = math.exp(3)

_SHORTEST_PERIOD = 256  # examples
_PERIODS_IN_ALL = 50  # a period ends once it has this part of all examples

_REMEMBERED_REQUESTS = 2**16
SIBLING_SECONDS = 5
"""Without request ids, examples that are this close may be items of one slate."""
_SETTLED_ROOT_N = 10.0  # from here on, one slate hardly moves a weight


class Tuner(NamedTuple):
    """All that self-tuning remembers."""

    field_ids: NDArray[np.uint32]
    """By the field's number."""
    scales: Any
    """A _SCALE by the field's number, then LINEAR, FACTORS or DECAY."""
    progress: Any
    """One record of _PROGRESS."""
    requests: NDArray[np.uint32]
    """Half of the hash of each recent request, placed by the other half."""

    @classmethod
    def new(cls) -> Self:
        scales = np.zeros((OTHER_FIELDS + 1, 3), _SCALE)
        scales["value"] = 1
        scales["target"] = 1
        scales["past_squares"] = 0.01
        scales["value"][:, DECAY] = _FIRST_DECAY
        scales["past_squares"][:, DECAY] = 1e-12
        return cls(
            field_ids=np.zeros(len(scales), np.uint32),
            scales=scales,
            progress=np.zeros(1, _PROGRESS),
            requests=np.zeros(_REMEMBERED_REQUESTS, np.uint32),
        )

    def views(self) -> State:
        """Return the arrays as a checkpoint stores them, without a copy."""
        return {
            "field_ids": self.field_ids,
            "scales": self.scales.view(np.float64),
            "tuning": self.progress.view(np.int64),
            "requests": self.requests,
        }


# Numbering the fields


@subroutine
def number_of(tuner: Tuner, field_id: int) -> int:
    """Return the field's number. A new field takes the next, or else shares OTHER_FIELDS."""
    progress = tuner.progress[0]
    for number in range(1, progress.fields + 1):
        if tuner.field_ids[number] == field_id:
            return number
    if progress.fields < OTHER_FIELDS:
        progress.fields += 1
        tuner.field_ids[progress.fields] = field_id
    return int(progress.fields)


@subroutine
def number_of_part(tuner: Tuner, field_id: int, part: int, parts: int) -> int:
    """Return the number of one of a field's `parts`, such as the resolutions of a number.

    The first has the field's own. The others take numbers in a row, or share the field's if too
    few would be left for other fields.
    """
    own = number_of(tuner, field_id)
    progress = tuner.progress[0]
    if part == 0:
        return own
    for number in range(own + 1, min(progress.fields + 1, OTHER_FIELDS)):
        if tuner.field_ids[number] == field_id:
            return number + part - 1
    if progress.fields + parts - 1 > _LAST_FOR_PARTS:
        return own
    for _ in range(parts - 1):
        progress.fields += 1
        tuner.field_ids[progress.fields] = field_id
    return int(progress.fields) - parts + 1 + part


@kernel
def register(tuner: Tuner, field_id: int, parts: int) -> None:
    """Give out the numbers of a field and of its parts."""
    number_of_part(tuner, field_id, parts - 1, parts)


def own_numbers(tuner: Tuner, field_id: int) -> list[int]:
    """Return the numbers that the field shares with no other."""
    numbers: list[int] = (np.flatnonzero(tuner.field_ids[1:OTHER_FIELDS] == field_id) + 1).tolist()
    return numbers


def set_histories(tuner: Tuner, histories: Mapping[int, int], self_tuning: bool) -> None:
    """Start the scales of any new history. `histories` has the id of each, by its field's id.

    Such a field keeps its first decay rate, for which Q is infinite. Left to learn one, its weights
    would chase the same recent labels as its history, and far less well.
    """
    decays = tuner.scales[:, DECAY]
    new = Tuner.new().scales[0, DECAY]
    was_fixed = np.isinf(decays["past_squares"])
    decays["past_squares"][was_fixed] = new["past_squares"]
    for field_id, history_id in histories.items():
        register(tuner, history_id, HISTORY_PARTS)
        own = own_numbers(tuner, field_id)
        if not was_fixed[own].all():
            decays[own] = new
            parts = own_numbers(tuner, history_id) if self_tuning else []
            for name in ("value", "target"):
                tuner.scales[name][parts, :DECAY] = _HISTORY_SCALES
        decays["past_squares"][own] = np.inf


# Gathering hypergradients


@inline
def is_first_of_its_request(tuner: Tuner, request: np.uint64) -> bool:
    """Remember the request, and return whether it is new.

    Later items of a slate would teach the scales to chase their siblings' labels.
    """
    cell = request % np.uint64(_REMEMBERED_REQUESTS)
    tag = np.uint32(request >> np.uint64(32))
    is_first = tuner.requests[cell] != tag
    tuner.requests[cell] = tag
    return bool(is_first)


@inline
def may_tune(row: Any, just_seen: bool) -> bool:
    """Return whether a feature may give hypergradients, where no request id tells slates apart.

    A young weight that has just learnt may be made mostly of its siblings' labels.
    """
    return not (just_seen and row.root_n < np.float32(_SETTLED_ROOT_N))


@inline
def add_hypergradient(scale: Any, hypergradient: float, earlier: float) -> float:
    """Add one entry's hypergradient to T and B, and return the `earlier` of the field's next entry.

    `earlier` sums those of the field's entries before it in this example. So B gains the square of
    their total, and a list counts as one.
    """
    scale.hypergradients += hypergradient
    scale.squares += hypergradient * (hypergradient + 2 * earlier)
    return earlier + hypergradient


# Taking the steps


@inline
def count_example(tuner: Tuner, clock: int) -> None:
    """Count a learnt example, and take the steps if it ends a period.

    A period is 2% of all examples, or an hour of the model's clock, and at least 256 examples.
    """
    progress = tuner.progress[0]
    if progress.examples == progress.period_start:
        progress.period_clock = clock
    progress.examples += 1
    length = progress.examples - progress.period_start
    if length < _SHORTEST_PERIOD:
        return
    elapsed = clock - progress.period_clock
    if _PERIODS_IN_ALL * length >= progress.examples or elapsed >= HOUR:
        _end_period(tuner, max(elapsed, 0) / HOUR, length / progress.examples)
        progress.period_start = progress.examples


@subroutine
def _end_period(tuner: Tuner, hours: float, share: float) -> None:
    """Move every field's decay rate and scales. The period had this share of all examples."""
    for number in range(1, tuner.progress[0].fields + 1):
        scales = tuner.scales[number]
        _tune_decay(scales[DECAY], hours, share)
        k = scales[DECAY].target
        _tune_scale(scales[LINEAR], k**2, _HIGHEST_SCALES[LINEAR])
        _tune_scale(scales[FACTORS], 1.0, _HIGHEST_SCALES[FACTORS])


@inline
def _tune_scale(scale: Any, damping: float, highest: float) -> None:
    """Take the step log scale += damping * 0.25 T / (sqrt(Q) + 0.5 B), and clear T and B."""
    if 0 < scale.squares < math.inf:
        scale.past_squares += scale.squares
        size = math.sqrt(scale.past_squares) + 0.5 * scale.squares
        step = 0.25 * scale.hypergradients / size
        step *= damping
        scale.target = min(max(scale.target * math.exp(step), _LOWEST_SCALE), highest)
        if abs(math.log(scale.target / scale.value)) > _LEAST_MOVE:
            scale.value = scale.target
        scale.past_squares *= _PAST_KEPT
    scale.hypergradients = scale.squares = 0.0


@inline
def _tune_decay(rate: Any, hours: float, share: float) -> None:
    """Bring K up to date, take the step log q += 0.5 T / (sqrt(Q) + B), and clear T and B."""
    if 0 < rate.squares < math.inf:
        rate.target = rate.target * math.exp(-rate.value * hours) * (1 - share) + share
        rate.past_squares += rate.squares
        step = 0.5 * rate.hypergradients / (math.sqrt(rate.past_squares) + rate.squares)
        step = min(max(step, -1), 1)
        rate.value = min(max(rate.value * math.exp(step), _SLOWEST_DECAY), _FASTEST_DECAY)
        rate.past_squares *= _PAST_KEPT
    rate.hypergradients = rate.squares = 0.0
