"""A model's saved arrays: their fingerprint, and the steps from older ones."""

import hashlib

import numpy as np

from stream_ftrl.batches import State
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model.ftrl import ENOUGH
from stream_ftrl.model.table import COUNTS, ROW
from stream_ftrl.model.tuning import Tuner


def upgraded(state: State) -> State:
    """What an older format lacks starts as in a new model, so every prediction is what it was."""
    new, rows = Tuner.new().views(), state["rows"]
    if "tuning" not in state:  # format 1 has no fields
        seen = ENOUGH if state["counts"][0] else 0.0  # a bias that has learnt needs no start
        state = {**state, **new, "bias": np.append(state["bias"], [0, seen, seen])}
    if rows.shape[1] < ROW.itemsize:  # formats 1 and 2 have no forgetting
        new["scales"][:, : state["scales"].shape[1]] = state["scales"]
        rows = np.pad(rows, ((0, 0), (0, ROW.itemsize - rows.shape[1])))
        state = {**state, "scales": new["scales"], "rows": rows}
    return state


def without_vectors(state: State, settings: ModelSettings) -> State:
    """For another number of factors. A feature that had a vector gets one when it is next seen."""
    counts, rows = state["counts"].copy(), state["rows"].copy()
    counts.view(COUNTS)["vectors"] = 0
    numbers = rows.view(ROW)["vector"]
    numbers[numbers > 0] = 1 - settings.interactions.min_count
    vectors = np.zeros(0, np.float32)
    return {**state, "counts": counts, "rows": rows, "vectors": vectors}


def digest(state: State) -> str:
    """A fingerprint of all that a model has learnt: equal for models that will go on alike."""
    fingerprint = hashlib.sha256()
    for name in sorted(state):
        fingerprint.update(state[name].ravel().data)
    return fingerprint.hexdigest()[:32]
