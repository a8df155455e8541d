"""Simulated tables whose numbers have mixed scales, and buckets for them as one would make them."""

import numpy as np
import pandas as pd

EFFECTS = ("straight", "stepped", "U-shaped", "single values", "all four")
BUCKETS = (5, 10, 20, 50, 100)
NUMBERS = ("price", "age", "bytes", "rate", "balance", "count", "noise")


def table(effect, size, seed=0):
    rng = np.random.default_rng(seed)
    numbers = {
        "price": np.round(rng.lognormal(3, 1, size)) - 0.01,
        "age": rng.integers(18, 80, size),
        "bytes": np.round(10 ** rng.uniform(3, 14, size)),
        "rate": rng.lognormal(-16, 1.5, size),
        "balance": np.round(rng.normal(200, 1000, size), 2),
        "count": rng.poisson(rng.lognormal(0.5, 1.2, size)),
        "noise": rng.uniform(0, 1e6, size),
    }
    site = rng.zipf(1.5, size) % 50
    logit = -1.8 + rng.normal(0, 0.4, 50)[site]
    shapes = EFFECTS[:4] if effect == "all four" else [effect]
    for at, name in enumerate(NUMBERS[:-1]):
        logit += _effect(shapes[at % len(shapes)], numbers[name], rng)
    frame = pd.DataFrame(numbers | {"site": site})
    clicks = rng.random(size) < 1 / (1 + np.exp(-logit))
    return frame.assign(click=clicks, time=1_700_000_000_000 + 100 * np.arange(size))


def _effect(shape, values, rng):
    ranks = pd.Series(values).rank(pct=True).to_numpy()
    if shape == "straight":  # in the value, or in its logarithm where it has a long tail
        spread = np.log(values) if values.min() > 0 and values.max() > 99 * values.min() else values
        return rng.choice([-0.4, 0.4]) * ((spread - spread.mean()) / spread.std()).clip(-4, 4)
    if shape == "stepped":
        return rng.normal(0, 0.5, 4)[np.sort(rng.uniform(0.1, 0.9, 3)).searchsorted(ranks)]
    if shape == "U-shaped":
        return 5 * (ranks - 0.5) ** 2 - 0.4
    common = pd.Series(values).value_counts().index[:9]
    return sum(rng.choice([-1.0, 1.0]) * (values == value) for value in common[::3])


def features(frame, buckets=None):
    """Plain numbers, or else so many quantiles of each."""
    entries = {"site": "category"}
    for name in NUMBERS:
        shares = np.linspace(0, 1, (buckets or 1) + 1)[1:-1]
        bounds = np.unique(np.quantile(frame[name], shares)).tolist()
        entries[name] = {"kind": "number", "buckets": bounds} if buckets else "number"
    return entries
