"""History in plain NumPy, from its definition. Every past is worked out anew from the whole log."""

from typing import NamedTuple

import numpy as np
import xxhash

HALF_LIVES = np.array([3600, 7 * 86400])
STEPS_A_LAG = 32


class Log(NamedTuple):
    """Examples in time order, with one field. A value of -1 is absent."""

    times: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @property
    def seconds(self):
        return self.times // 1000


def step_of(lag):
    return max(lag // 1000 // STEPS_A_LAG, 1)


def known_at(log, row, lag):
    """Return how many examples a row is learnt with: those of the steps that ended a lag ago."""
    horizon = (log.times[row] - lag) // 1000 // step_of(lag) * step_of(lag)
    return log.seconds.searchsorted(horizon)


def categories(log, value, known, lag):
    """Return the six categories of a value after so many examples, or none if it has no past."""
    own = np.flatnonzero(log.values[:known] == value)
    if value < 0 or not len(own):
        return []
    first, last = log.seconds[own[[0, -1]]]
    kept = 0.5 ** ((last - log.seconds[own]) / HALF_LIVES[:, None])
    n = kept @ log.weights[own]
    c = kept @ (log.weights * log.labels)[own]
    counts = np.rint(2 * np.log2(n + 1))
    lifts = 128 + np.rint(6 * np.log((c + 1) / (n * _click_rate(log, own[-1] + 1, lag) + 1)))
    now = log.seconds[:known][log.values[:known] >= 0][-1]
    idle_hours = 256 * min((now - last) // 3600, 2)
    by_half_life = np.array([counts, lifts], int) + np.array([idle_hours, 0])
    minutes = [int(now - since) // 60 for since in (last, first)]
    return [*by_half_life.ravel().tolist(), *(each.bit_length() for each in minutes)]


def _click_rate(log, known, lag):
    """Return the overall rate, in which the examples of one step count as of its first."""
    steps = log.seconds[:known] // step_of(lag)
    seconds = log.seconds[steps.searchsorted(steps)]
    weights = log.weights[:known] * 0.5 ** ((seconds[-1] - seconds) / HALF_LIVES[-1])
    return np.average(log.labels[:known], weights=weights)


def keys(name, found):
    seed = xxhash.xxh64_intdigest(f"history of {name}".encode())
    texts = ((category | part << 24).to_bytes(4, "little") for part, category in enumerate(found))
    return [xxhash.xxh64_intdigest(text, seed) for text in texts]
