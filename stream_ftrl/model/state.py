"""A model's saved arrays: their fingerprint, and how older ones are brought up to date."""

import hashlib

import numpy as np

from stream_ftrl.batches import State
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model.ftrl import ENOUGH_OF_EACH_LABEL
from stream_ftrl.model.table import COUNTS, ROW
from stream_ftrl.model.tuning import Tuner


def upgraded(state: State) -> State:
    """Return the state in the present format.

    What an older format lacks starts as in a new model, so every prediction is what it was.
    """
    new = Tuner.new().views()
    rows = state["rows"]
    missing = COUNTS.itemsize // 8 - len(state["counts"])
    if missing:  # formats 1 to 3 age by event time itself
        state = {**state, "counts": np.pad(state["counts"], (0, missing))}
        counts = state["counts"].view(COUNTS)
        counts["clock"] = counts["watermark"]
    if "tuning" not in state:  # format 1 has no fields
        has_learnt = state["counts"].view(COUNTS)["examples"][0] > 0
        seen = ENOUGH_OF_EACH_LABEL if has_learnt else 0.0  # a bias that has learnt needs no start
        state = {**state, **new, "bias": np.append(state["bias"], [0, seen, seen])}
    if rows.shape[1] < ROW.itemsize:  # formats 1 and 2 have no learnt decay
        new["scales"][:, : state["scales"].shape[1]] = state["scales"]
        rows = np.pad(rows, ((0, 0), (0, ROW.itemsize - rows.shape[1])))
        state = {**state, "scales": new["scales"], "rows": rows}
    return state


def without_vectors(state: State, settings: ModelSettings) -> State:
    """Return the state with no factor vectors, for a model with another number of factors.

    A feature that had a vector gets a new one when it is next seen.
    """
    counts = state["counts"].copy()
    counts.view(COUNTS)["vectors"] = 0
    rows = state["rows"].copy()
    numbers = rows.view(ROW)["vector"]
    numbers[numbers > 0] = 1 - settings.interactions.min_count
    return {**state, "counts": counts, "rows": rows, "vectors": np.zeros(0, np.float32)}


def digest(state: State) -> str:
    """Return a fingerprint of all that a model has learnt. Equal ones will go on the same way."""
    fingerprint = hashlib.sha256()
    for name in sorted(state):
        fingerprint.update(state[name].ravel().data)
    return fingerprint.hexdigest()[:32]
