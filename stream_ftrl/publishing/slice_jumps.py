"""Tests each slice's newest labels against its own past, and against the served version.

A new campaign surprises the served version too, but it has no past at another rate. So the test
needs no warm-up, and leaves a new slice free to find its level.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools
from stream_ftrl.publishing.evidence import EvidenceBatch
from stream_ftrl.publishing.label_sample import Column, LabelSample
from stream_ftrl.publishing.slice_counts import ALL, SliceCounts
from stream_ftrl.weights.log import Past

JUMP, MOVE = math.log(3), math.log(1.5)  # in the logit
_SURE, _LIKELY = 5.5, 3.0  # in deviations: thousands of slices are tested for each version
_MEMORY = 5000  # clicks of all slices, over which the past fades
_REMEMBERED = 1000  # slices: every manifest has them
_FEWEST_CLICKS, _MEASURED_CLICKS, _PRIOR_CLICKS = 15, 30, 3
_LARGEST_SHARE = 2 / 3  # more is the traffic as a whole, which has checks of its own
_DRIFTING_SHARE, _FEWEST_DRIFTING = 0.1, 3


class Cause(NamedTuple):
    key: int
    past: tuple[float, float]
    jumped: bool
    """If not, it is only new."""


class SliceJumps:
    """Counts are pairs: of clicked impressions, and of the others."""

    def __init__(
        self, batches: list[EvidenceBatch], served: Column, past: Past, learnt: int
    ) -> None:
        """`past` has the examples before the position `learnt`."""
        self.counts, self._served = SliceCounts(batches, list(past)), served
        places = {key: place for place, key in enumerate(self.counts.keys.tolist())}
        self._labels, weights = LabelSample.of(batches)
        self._weights = weights * np.exp((self._labels.cumsum() - self._labels.sum()) / _MEMORY)
        unclicked = weights * (1 - self._labels)
        # Sampled impressions say less than their weights add up to.
        self._worth = np.array([1, (unclicked.sum() + 1) / (unclicked @ unclicked + 1)])
        self._unseen = np.arange(batches[-1].stop - len(weights), batches[-1].stop) >= learnt
        self._known, fade = [places[key] for key in past], -(self._labels @ self._unseen) / _MEMORY
        self._past = np.reshape(list(past.values()), (-1, 2)).T * math.exp(fade)
        self.leave_out(np.zeros_like(self._unseen))

    def leave_out(self, rows: Bools) -> None:
        """These are accounted for, so they must not move the other slices that have them."""
        self._weights = weights = self._weights * ~rows
        pair = weights * self._labels, weights * (1 - self._labels)
        sums = self.counts.sums(*pair, weights * self._served, *(c * self._unseen for c in pair))
        now, unseen = sums[:2], sums[3:, self._known]
        within = now[..., -1:] - now
        self._totals, stored = now[..., -1].copy(), within.copy()
        self._totals[:, self._known] = self._past + unseen[..., -1]
        stored[:, self._known] = self._totals[:, self._known, None] - unseen
        # Each span is tested twice. The stored past is longer, but may have a slow jump's start.
        self._before = np.concatenate([within, stored], axis=2).clip(0)
        self._now, self._expected = np.tile(now, 2), np.tile(sums[2], 2)

    def strongest(self) -> Cause | None:
        """While any slice has jumped: the one that best explains it."""
        now, shown = self._now, self._now.sum(axis=0)
        served = np.stack([self._expected, (shown - self._expected).clip(0)])
        move, error = _logit(now) - _logit(self._before), _logit(now) - _logit(served)
        others = [_logit((each[:, :1] - each).clip(0)) for each in (now, self._before)]
        change, others_moved = self._change(), others[0] - others[1]
        surprise = self._deviations(now, served)
        large = (np.maximum(now[0], served[0]) >= _FEWEST_CLICKS) & (
            self._totals.sum(axis=0) < _LARGEST_SHARE * self._totals[:, ALL].sum()
        )[:, None]
        side = np.sign(move)
        jumped = (
            large
            & (np.minimum(side * move, side * (move - others_moved)) > JUMP)
            & (side * error > MOVE)
            & (change > np.where(surprise > _SURE, _LIKELY, _SURE))
        )
        if not jumped.any():
            return None
        new = large & (abs(error) > JUMP) & (surprise > _SURE)
        place = int(((jumped | new) * surprise).max(axis=1).argmax())
        key = int(self.counts.keys[place])
        if not jumped[place].any():
            return Cause(key, tuple(self._totals[:, place].tolist()), jumped=False)
        # A short past says little, so it is drawn towards the usual rate.
        usual = self._before[:, ALL] + 1
        pasts = self._before[:, place] + _PRIOR_CLICKS * usual / usual[0]
        of_the_jump = np.where(jumped[place], side[place] * _logit(pasts), np.inf)
        clicks, unclicked = pasts[:, of_the_jump.argmin()]
        return Cause(key, (float(clicks), float(unclicked)), jumped=True)

    def is_drifting(self) -> bool:
        """Whether many of the slices that are left have moved. Bots make none of them fall."""
        move = _logit(self._now) - _logit(self._before)
        due = self._now.sum(axis=0) / (1 + np.exp(-_logit(self._before)))
        measured = np.minimum(due, self._before[0]) >= _MEASURED_CLICKS
        moved = measured & (np.minimum(abs(move), abs(move - move[ALL])) > MOVE)
        moved &= self._change() > _LIKELY
        many = np.maximum(_DRIFTING_SHARE * measured.sum(axis=0), _FEWEST_DRIFTING)
        falls = (moved & (move < 0)).sum(axis=0)
        return bool(((moved.sum(axis=0) >= many) & (falls >= many / 2)).any())

    def past(self) -> Past:
        places = np.argsort(-self._totals.sum(axis=0), kind="stable")[:_REMEMBERED]
        counts = map(tuple, self._totals.T[places].round(1).tolist())
        return dict(zip(self.counts.keys[places].tolist(), counts, strict=True))

    def _change(self) -> Column:
        both = self._now + self._before
        return np.hypot(self._deviations(self._now, both), self._deviations(self._before, both))

    def _deviations(self, counts: Column, like: Column) -> Column:
        """How unlikely the counts are at the rate of `like`: the root of the G statistic."""
        counts, like = (each * self._worth[:, None, None] + 1e-9 for each in (counts, like))
        expected = like * counts.sum(axis=0) / like.sum(axis=0)
        return np.asarray(np.sqrt(2 * (counts * np.log(counts / expected)).sum(axis=0).clip(0)))


def _logit(counts: Column) -> Column:
    return np.asarray(np.log((counts[0] + 0.5) / (counts[1] + 0.5)))
