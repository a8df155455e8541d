"""Months of simulated traffic, in which the effects of some fields drift."""

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.config.base import DAY
from tests.model.reference import labelled

SIZES = 50, 200, 1000, 20, 100, 500
DRIFTING = 2, 10, 30, None, None, None
"""For each field, the days in which its effects lose their likeness by a factor of e."""
STEADY = (None,) * 6


def months(memories, seed=0, days=180, daily=10_000):
    """Rows, and their true click rates. Values are unevenly common, and days unevenly busy."""
    rng = np.random.default_rng(seed)
    size, busy = days * daily, rng.lognormal(0, 0.4, 4 * days)
    steps = np.sort(rng.choice(len(busy), size, p=busy / busy.sum()))
    watermarks = 1_700_000_000_000 + np.sort((steps + rng.random(size)) * DAY / 4).astype(np.int64)
    codes, logit = (rng.random((size, len(SIZES))) ** 2 * SIZES).astype(int), -2.6
    for field, memory in enumerate(memories):
        effects = rng.normal(0, 0.45, (len(busy), SIZES[field]))
        kept = np.exp(-1 / (4 * memory)) if memory else 1
        for step in range(1, len(busy)):
            effects[step] = kept * effects[step - 1] + np.sqrt(1 - kept**2) * effects[step]
        logit = logit + effects[steps, codes[:, field]]
    keys = ((codes * 6 + np.arange(1, 7)).astype(np.uint64) * 0x9E3779B97F4A7C15).ravel()
    ones, fields = np.ones(keys.size, np.float32), np.tile(np.arange(6, dtype=np.uint32), size)
    features, truth = (
        Features(np.arange(size + 1) * 6, keys, ones, ones > 0, fields),
        1 / (1 + np.exp(-logit)),
    )
    return labelled(features, rng.random(size) < truth, watermarks=watermarks), truth


def sampled(rows, rate):
    kept = np.random.default_rng(0).random(rows.size) < rate
    return rows._replace(weights=np.where(rows.labels, 1, kept / rate).astype(np.float32))
