"""A model's saved arrays: their fingerprint, and the step up from checkpoints of format 1."""

import hashlib

import numpy as np

from stream_ftrl.batches import State
from stream_ftrl.model.bias import ENOUGH
from stream_ftrl.model.tuning import Tuner


def upgraded(state: State) -> State:
    """Format 1 has no fields. All scales start at 1, so every prediction is what it was."""
    if "tuning" in state:
        return state
    seen = ENOUGH if state["counts"][0] else 0.0  # a bias that has learnt needs no start
    return {
        **state,
        **Tuner.new().views(),
        "bias": np.append(state["bias"], [0, seen, seen]),
        "rows": np.pad(state["rows"], ((0, 0), (0, 1))),
    }


def digest(state: State) -> str:
    """A fingerprint of all that a model has learnt: equal for models that will go on alike."""
    fingerprint = hashlib.sha256()
    for name in sorted(state):
        fingerprint.update(state[name].ravel().data)
    return fingerprint.hexdigest()[:32]
