"""Splits a server's requests between the arms of an experiment, by the hash of a user's id.

The hash is a step on a ring, all of which the control holds at first. Each other arm takes its
share from a fixed point of its own. So an arm that grows keeps its users, and takes new ones only
from the control, until it reaches the next arm.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bytes, Ints
from stream_ftrl.config.experiment import SHARE_STEPS, ExperimentSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.canonical import NOWHERE, new_text
from stream_ftrl.events.ids import hash_id
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.events.paths import find
from stream_ftrl.events.scanner import NUMBER, STRING, Tape, new_tape, scan
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import kernel
from stream_ftrl.serving.formula import Formula, check_all_used

log = logging.getLogger(__name__)

_CONTROL = 0
_NO_ID = -1
# Where on the ring each arm after the control starts, and which way it grows.
_ORIGINS = (0, 1), (0, -1), (1 / 2, 1), (1 / 2, -1), (1 / 4, 1), (1 / 4, -1), (3 / 4, 1)


class Arm(NamedTuple):
    """What answers a request."""

    name: str | None
    """None outside the experiment."""
    formula: Formula


class Arms:
    """Finds each request's arm. Without an experiment, all are outside it. It is for one thread."""

    def __init__(self, experiment: ExperimentSettings, score: str | None, models: Sequence[str]):
        """Prepare the formulas. `score` is that of any arm that has none of its own."""
        if experiment.arms and not experiment.unit:
            raise SettingsError("experiment.unit must give the path of the user's id in a context")
        self.arms = [
            Arm(name, Formula(arm.score or score, models)) for name, arm in experiment.arms.items()
        ]
        outside = self.arms[_CONTROL].formula if self.arms else Formula(score, models)
        self.outside = Arm(None, outside)
        self.formulas = [arm.formula for arm in self.arms] or [outside]
        check_all_used(models, self.formulas)

        self._unit = experiment.unit or ""
        self._path = np.frombuffer(self._unit.encode(), np.uint8)
        self._seed = np.uint64(hash_text(experiment.name))
        self._arm_of_step: list[Arm] = [
            self.arms[at] for at in _ring(list(experiment.shares.values()))
        ]
        self._tape = new_tape(MAX_RECORD_BYTES)
        self._text = new_text(MAX_RECORD_BYTES)
        self._has_warned = False

    def of(self, context: bytes) -> Arm:
        """Return a request's arm. One without an id gets the control's formula, and no name."""
        if not self.arms:
            return self.outside
        step = self._step_of(context)
        if step != _NO_ID:
            return self._arm_of_step[step]
        if not self._has_warned:
            self._has_warned = True
            log.warning("a context has no id at %r, so it is outside the experiment", self._unit)
        return self.outside

    def prepare(self) -> None:
        """Load the kernel, which the first request would wait for."""
        if self.arms:
            self._step_of(b"{}")

    def _step_of(self, context: bytes) -> int:
        data = np.frombuffer(context, np.uint8)
        return _hash_unit(data, self._path, self._seed, self._tape, self._text)


def _ring(shares: Sequence[float]) -> Ints:
    """Return the arm that holds each step of the ring, or nothing if there are no arms."""
    owners = np.full(SHARE_STEPS if shares else 0, _CONTROL)
    for arm, share in enumerate(shares[1:], 1):
        origin, direction = _ORIGINS[arm - 1]
        steps = np.roll(np.arange(SHARE_STEPS), -int(origin * SHARE_STEPS))[::direction]
        free = steps[owners[steps] == _CONTROL]
        owners[free[: round(share * SHARE_STEPS)]] = arm
    return owners


@kernel
def _hash_unit(data: Bytes, path: Bytes, seed: np.uint64, tape: Tape, text: Bytes) -> int:
    """Return the step of the id at a path, which must be a number or some text."""
    node = NOWHERE if scan(data, 0, len(data), tape) else find(data, tape, 0, path, text)
    if node == NOWHERE or tape[node].kind not in (NUMBER, STRING):
        return _NO_ID
    if tape[node].start == tape[node].end:
        return _NO_ID
    return int(np.int64(hash_id(data, tape[node], text, seed) % np.uint64(SHARE_STEPS)))
