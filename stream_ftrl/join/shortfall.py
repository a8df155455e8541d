"""Counts the clicks that a silence lacks, from the impressions around it and their own clicks.

Clicks that the silence cannot have touched are the *reference*: those that came before it, and
those of impressions after it. Take one that came d after its impression. Had every impression been
clicked with that delay, some of those clicks would belong to the reference, and the others would be
due in the silence or just after it. The ratio of the two is how many clicks this one stands for.

So traffic that pauses or ends lacks none. Nor does a silence whose clicks come just after it.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Ints
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.metrics.chance import BEYOND_CHANCE, falls_short

# The time looked at is at most twice the silence, so an outage leaves at most half of its clicks.
_MADE_UP = 0.75


class Silence(NamedTuple):
    """A time without clicks, in watermarks."""

    stream: int
    began: int
    ended: int
    watched_until: int
    """Clicks up to then may make up for it."""
    timeout: int
    """The stream's, when it fell silent."""


class Cohort(NamedTuple):
    """The impressions around a silence, in the order of their watermarks."""

    silence: Silence
    shown: Ints
    clicked: Ints
    """The watermark of each one's first click, or FOREVER."""

    def only(self, rows: Bools) -> "Cohort":
        return Cohort(self.silence, self.shown[rows], self.clicked[rows])

    @property
    def in_reference(self) -> Bools:
        """Which impressions have a click of the reference."""
        came_before = self.clicked <= self.silence.began
        shown_after = self.shown >= self.silence.ended
        return np.asarray(came_before | (shown_after & (self.clicked != FOREVER)))

    @property
    def delays(self) -> Ints:
        """The delays of the reference's clicks, in ascending order."""
        return np.sort((self.clicked - self.shown)[self.in_reference])

    @property
    def clicks_made_up(self) -> int:
        """How many impressions from before the silence's end were clicked after it."""
        return int(np.count_nonzero((self.clicked != FOREVER) & ~self.in_reference))

    def lacks_clicks(self) -> bool:
        """Whether clicks are missing beyond chance, and were not made up just afterwards."""
        stands_for = self._stands_for(self._undisturbed_delays())
        expected = stands_for.sum()
        if not expected:
            return False
        seen = self.clicks_made_up
        basis = expected**2 / (stands_for**2).sum()  # the effective number of reference clicks
        return seen < _MADE_UP * expected and falls_short(seen, expected, basis)

    def _undisturbed_delays(self) -> Ints:
        """Return the reference's delays, with 0 for each click that waited out an earlier silence.

        Such a click shows the click rate, but not how slow the clicks of other times are.
        """
        reference = self.only(self.in_reference)
        earlier = reference.clicked[reference.clicked <= self.silence.began]
        times = np.sort(np.append(self.shown[:1], earlier))
        gaps = np.diff(times)
        resumptions = times[1:][gaps * len(gaps) > BEYOND_CHANCE * gaps.sum()]
        resumed_by = partial(resumptions.searchsorted, side="right")
        waited = resumed_by(reference.shown) < resumed_by(reference.clicked)
        return np.where(waited, 0, reference.clicked - reference.shown)

    def _stands_for(self, delays: Ints) -> NDArray[np.float64]:
        """Return how many clicks in and after the silence each reference click implies."""
        _, began, ended, watched_until, _ = self.silence
        before_end = self.shown.searchsorted(ended)

        def ratios(delays: Ints) -> NDArray[np.float64]:
            due_before = self.shown.searchsorted(began - delays, "right")
            due_at_all = self.shown.searchsorted(watched_until - delays, "right")
            reference = due_before + (due_at_all - before_end).clip(min=0)
            touched = (due_at_all.clip(max=before_end) - due_before).clip(min=0)
            return np.asarray(touched / reference.clip(min=1))

        # Few impressions had the time for the slowest clicks, so their ratios would be wild.
        return ratios(delays).clip(max=1 + ratios(np.zeros(1, np.int64)))

    def chances_in_silence(self) -> NDArray[np.float64]:
        """Return the share of each impression's chance of a click that lies in the silence."""
        return self._chances_by(self.silence.ended - 1) - self._chances_by(self.silence.began)

    def chances_in_reference(self) -> NDArray[np.float64]:
        """Return the share of each impression's chance of a click that lies in the reference."""
        _, began, ended, watched_until, _ = self.silence
        return self._chances_by(np.where(self.shown < ended, began, watched_until))

    def _chances_by(self, until: Ints | int) -> NDArray[np.float64]:
        """Return the share of each impression's chance of a click that has passed by a time."""
        delays = self.delays
        return np.asarray(delays.searchsorted(until - self.shown, "right") / max(len(delays), 1))
