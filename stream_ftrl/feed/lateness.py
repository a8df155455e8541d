"""Finds when the impressions that are dropped as `late` or `early` leave the labels biased.

If they are like the others, they take as large a share of the clicks with them as they have of
the impressions. The click rate of what is learnt is off by the ratio of the shares that are left.
With `only_if`, only confirmed impressions matter: a losing bid may be logged as late as it likes.
"""

import math

import numpy as np

from stream_ftrl.config.base import format_duration
from stream_ftrl.join.stats import JoinStats

_RECENT_CLICKS, _SIGMAS = 5000, 4
_BIAS, _MUCH = 1.1, 0.1
_PLAIN_BIAS = 1.25  # stray clicks look like those of dropped impressions, so a few prove nothing


class Lateness:
    def __init__(self, origin: JoinStats) -> None:
        self._last, self._recent = _counts(origin), np.zeros(5)
        self.problem: str | None = None

    def review(self, stats: JoinStats) -> None:
        """Older counts fade. A single review judges all since the origin."""
        new, self._last = _counts(stats) - self._last, _counts(stats)
        self._recent = self._recent * math.exp(-max(new[2], 0) / _RECENT_CLICKS) + new
        kept, dropped, due, covered, orphans = self._recent.tolist()
        if stats.confirmations:  # a dropped impression that was confirmed leaves an orphan
            dropped = min(dropped, orphans)
        self.problem = None
        if min(kept, dropped, covered, due) <= 0:
            return
        share, lost = dropped / (kept + dropped), due - covered
        bias = covered / due / (1 - share)
        too_low = lost <= 1.2 * dropped and 1 / bias > (_BIAS if share > _MUCH else _PLAIN_BIAS)
        beyond_chance = abs(lost - share * due) > _SIGMAS * math.sqrt(due * share * (1 - share))
        if (bias > _BIAS or too_low) and beyond_chance:
            self.problem = (
                f"{share:.0%} of the impressions are dropped as late or early, and "
                f"{max(lost, 0) / due:.0%} of the clicks find no impression, so predictions would "
                f"be about {abs(bias - 1):.0%} too {'low' if too_low else 'high'}. "
                f"{grace_remedy(stats)}, or mend the delay or the clock of their producer"
            )


def grace_remedy(stats: JoinStats) -> str:
    if stats.needed_grace:
        return f"Set join.grace to {format_duration(stats.needed_grace)}"
    return "Set join.grace as `stream-ftrl check` suggests"


def _counts(stats: JoinStats) -> np.ndarray:
    shown = stats.impressions
    kept = sum(shown[name] for name in ("positive", "negative", "sampled_out", "skipped"))
    dropped, orphans = shown["late"] + shown["early"], 0
    if confirmations := stats.confirmations:
        kept, orphans = confirmations["matched"], confirmations["unmatched"]
    return np.array([kept, dropped, stats.clicks_due, stats.clicks_covered, orphans])
