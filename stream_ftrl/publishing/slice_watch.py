"""Finds the slices whose click rate has jumped, as in a flood of bots on one campaign.

Only a slice that the served version once predicted well can jump, so a new campaign is free to find
its level. It stays shifted until the model is back near the served rate, because the model
remembers a flood for longer than the recent labels do.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Features, Ints
from stream_ftrl.fresh.corrections import Correction
from stream_ftrl.publishing.checks import Incumbent
from stream_ftrl.publishing.evidence import EvidenceBatch
from stream_ftrl.publishing.label_sample import Column, LabelSample, odds_apart, predict_all, scales
from stream_ftrl.scoring.predictor import Predictor

JUMP, _NEAR, _KNOWN = 3.0, 1.25, 1.5  # factors between odds
_WATCHED, _MOST_STEADY, _FEWEST_CLICKS = 100, 500, 10


class SliceFindings(NamedTuple):
    steady: tuple[int, ...]
    shifted: dict[int, float]
    """By key: what must be added to its linear weight, to keep the served rate."""
    others: list[EvidenceBatch]
    """The evidence without the shifted slices."""

    def restrain(self, fresh: Correction) -> Correction:
        """The fresh layer meets a flood long before the gate does."""
        steady, shifted = (
            np.isin(fresh.keys, np.fromiter(keys, np.uint64))
            for keys in (self.steady, self.shifted)
        )
        most = np.where(steady, math.log(JUMP), np.inf)
        values = fresh.values.clip(-most, most).astype(np.float32)
        return Correction(fresh.keys[~shifted], values[~shifted])


def watch_slices(
    fields: Sequence[int], candidate: Predictor, incumbent: Incumbent, batches: list[EvidenceBatch]
) -> SliceFindings:
    steady, shifted = dict.fromkeys(incumbent.traffic.steady), dict(incumbent.traffic.held)
    if not batches:
        return SliceFindings(tuple(steady), shifted, batches)
    features, whole = (
        Features.joined([batch.rows.features for batch in batches]),
        LabelSample.of(batches),
    )
    ours, served = (
        candidate.predict(features),
        predict_all(incumbent.predictor, incumbent.rows_of(batches)),
    )
    kept, odds = np.ones(features.size, np.bool_), ours / (1 - ours)
    for key, rows, value in _slices(fields, features, list(shifted)):
        sample, expected = LabelSample(whole.labels[rows], whole.weights[rows]), served[rows]
        moved = odds_apart(sample.mean(ours[rows]), sample.mean(expected))
        if key in steady and (
            moved > (_NEAR if key in shifted else JUMP)
            or any(
                sample.newest(n).is_miscalibrated(expected[-n:], JUMP) for n in scales(len(rows))
            )
        ):
            offset = _offset(sample, odds[rows], sample.mean(expected))
            shifted[key], kept[rows] = offset / value, False
            odds[rows] *= math.exp(offset)  # another slice may have the same rows
        else:
            shifted.pop(key, None)
        known = (
            sample.labels.sum() >= _FEWEST_CLICKS
            and odds_apart(sample.click_rate, sample.mean(expected)) < _KNOWN
        )
        if known or key in steady:
            steady[key] = steady.pop(key, None)  # the least recently seen go first
    starts = np.cumsum([batch.rows.size for batch in batches])[:-1]
    others = [
        batch.only(own)
        for batch, own in zip(batches, np.split(kept, starts), strict=True)
        if own.any()
    ]
    return SliceFindings(tuple(steady)[-_MOST_STEADY:], shifted, others)


def _slices(
    fields: Sequence[int], features: Features, also: list[int]
) -> Iterator[tuple[int, Ints, float]]:
    """The key, the rows and the mean feature value of each slice that is watched."""
    for field in fields:
        entries, rows = features.of_field(field)
        keys = features.keys[entries]
        values, counts = np.unique(keys, return_counts=True)
        counts[np.isin(values, np.array(also, np.uint64))] = len(keys)
        for key in values[np.argsort(-counts)[:_WATCHED]]:
            own = keys == key
            yield int(key), rows[own], float(features.values[entries[own]].mean())


def _offset(sample: LabelSample, odds: Column, rate: float) -> float:
    """What to add to the logits, so that the mean prediction is `rate`."""
    factor = 1.0
    for _ in range(8):
        mean = sample.mean(factor * odds / (1 + factor * odds))
        factor *= rate / (1 - rate) * (1 - mean) / mean
    return math.log(factor)
