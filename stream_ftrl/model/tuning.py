"""Self-tuning: each field learns a scale for its linear weights, and one for its factors.

A scale's *signal* is the example's error times the field's share of the logit, which is the slope
of the likelihood in the scale's logarithm. Over a period, T sums the signals and B their squares.
Q, which starts at 0.01, gains the squares too. At the period's end

    log scale += 0.25 T / (sqrt(Q) + 0.5 B);    Q *= 0.98

A scale that moves changes every published weight of its field. So it stands still within a period,
and takes its steps only once they add up to 5%.

The rate q gathers its signals, from `fading`, in the same way. Its Q starts at 1e-12, and

    log q += 0.5 T / (sqrt(Q) + B), by at most 1

K is the share of the field's past that has not faded. As it falls, q takes over from the linear
scale, whose steps are multiplied by K squared. Otherwise the scale of a drifting field would shrink
without end, since stale weights are always too large, and the field would stop learning.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import RESOLUTIONS, State
from stream_ftrl.config.base import HOUR
from stream_ftrl.kernels import inline, kernel, subroutine

UNKNOWN_FIELD, OTHER_FIELDS = 0, 255
"""Numbers of fields. A row from a checkpoint of format 1 has the first until it is next learnt,
and those scales stay 1. Once the numbers between are taken, new fields share the last."""
LINEAR, FACTORS, FORGETTING = range(3)

_SCALE = np.dtype([(name, "<f8") for name in ("value", "target", "signals", "squares", "history")])
_PROGRESS = np.dtype(
    [(n, "<i8") for n in ("fields", "examples", "period_start", "period_watermark")]
)
_LOWEST, _HIGHEST = math.exp(-4), (math.exp(4), math.exp(2.3))
_LEAST_MOVE = 0.05
_FIRST_RATE, _SLOWEST, _FASTEST = math.log(2) / (7 * 24), math.exp(-12), math.exp(3)  # per hour
_SHORTEST_PERIOD = 256
_REMEMBERED_REQUESTS = 2**16
_LAST_FOR_RESOLUTIONS = 200
SIBLING_SECONDS, _SETTLED_ROOT_N = 5, 10.0


class Tuner(NamedTuple):
    field_ids: NDArray[np.uint32]
    """By the field's number."""
    scales: Any
    """By the field's number, then LINEAR, FACTORS or FORGETTING."""
    progress: Any
    requests: NDArray[np.uint32]
    """Half of the hash of each recent request, placed by the other half."""

    @classmethod
    def new(cls) -> Self:
        scales = np.zeros((OTHER_FIELDS + 1, 3), _SCALE)
        scales["value"], scales["target"], scales["history"] = 1, 1, 0.01
        scales[:, FORGETTING] = _FIRST_RATE, 1, 0, 0, 1e-12
        requests = np.zeros(_REMEMBERED_REQUESTS, np.uint32)
        return cls(np.zeros(len(scales), np.uint32), scales, np.zeros(1, _PROGRESS), requests)

    def views(self) -> State:
        return {
            "field_ids": self.field_ids,
            "scales": self.scales.view(np.float64),
            "tuning": self.progress.view(np.int64),
            "requests": self.requests,
        }


@subroutine
def number_of(tuner: Tuner, field_id: int) -> int:
    progress = tuner.progress[0]
    for number in range(1, progress.fields + 1):
        if tuner.field_ids[number] == field_id:
            return number
    if progress.fields < OTHER_FIELDS:
        progress.fields += 1
        tuner.field_ids[progress.fields] = field_id
    return int(progress.fields)


@subroutine
def number_of_resolution(tuner: Tuner, field_id: int, resolution: int) -> int:
    """The finer ones take numbers in a row, or share if too few are left for other fields."""
    first, progress = number_of(tuner, field_id), tuner.progress[0]
    if resolution == 0:
        return first
    for number in range(first + 1, min(progress.fields + 1, OTHER_FIELDS)):
        if tuner.field_ids[number] == field_id:
            return number + resolution - 1
    if progress.fields + RESOLUTIONS - 1 > _LAST_FOR_RESOLUTIONS:
        return first
    for _ in range(RESOLUTIONS - 1):
        progress.fields += 1
        tuner.field_ids[progress.fields] = field_id
    return int(progress.fields) - RESOLUTIONS + 1 + resolution


@kernel
def register(tuner: Tuner, field_id: int) -> int:
    return number_of(tuner, field_id)


@inline
def is_first_of_its_request(tuner: Tuner, request: np.uint64) -> bool:
    """Later items of a slate would teach the scales to chase their siblings' labels."""
    place, tag = request % np.uint64(_REMEMBERED_REQUESTS), np.uint32(request >> np.uint64(32))
    first, tuner.requests[place] = tuner.requests[place] != tag, tag
    return bool(first)


@inline
def may_tune(row: Any, lately: bool) -> bool:
    """Without a request id: a young weight that has just learnt may be mostly its siblings'."""
    return not (lately and row.root_n < np.float32(_SETTLED_ROOT_N))


@inline
def add_signal(scale: Any, signal: float, earlier: float) -> float:
    """`earlier` sums the field's other entries in this example: a list gives one signal in all."""
    scale.signals += signal
    scale.squares += signal * (signal + 2 * earlier)
    return earlier + signal


@inline
def count_example(tuner: Tuner, watermark: int) -> None:
    """A period is 2% of all examples, or an hour of event time, and at least 256 examples."""
    progress = tuner.progress[0]
    if progress.examples == progress.period_start:
        progress.period_watermark = watermark
    progress.examples += 1
    length = progress.examples - progress.period_start
    if length >= _SHORTEST_PERIOD and (
        50 * length >= progress.examples or watermark - progress.period_watermark >= HOUR
    ):
        _end_period(
            tuner, max(watermark - progress.period_watermark, 0) / HOUR, length / progress.examples
        )
        progress.period_start = progress.examples


@subroutine
def _end_period(tuner: Tuner, hours: float, share: float) -> None:
    """`share` is the period's, of all examples."""
    for number in range(1, tuner.progress[0].fields + 1):
        rate = tuner.scales[number, FORGETTING]
        _tune_forgetting(rate, hours, share)
        for kind in (LINEAR, FACTORS):
            scale = tuner.scales[number, kind]
            if 0 < scale.squares < math.inf:
                scale.history += scale.squares
                step = 0.25 * scale.signals / (math.sqrt(scale.history) + 0.5 * scale.squares)
                step *= rate.target**2 if kind == LINEAR else 1.0
                scale.target = min(max(scale.target * math.exp(step), _LOWEST), _HIGHEST[kind])
                if abs(math.log(scale.target / scale.value)) > _LEAST_MOVE:
                    scale.value = scale.target
                scale.history *= 0.98
            scale.signals = scale.squares = 0.0


@inline
def _tune_forgetting(rate: Any, hours: float, share: float) -> None:
    """A rate's `target` holds K."""
    if 0 < rate.squares < math.inf:
        rate.target = rate.target * math.exp(-rate.value * hours) * (1 - share) + share
        rate.history += rate.squares
        step = 0.5 * rate.signals / (math.sqrt(rate.history) + rate.squares)
        rate.value = min(max(rate.value * math.exp(min(max(step, -1), 1)), _SLOWEST), _FASTEST)
        rate.history *= 0.98
    rate.signals = rate.squares = 0.0
