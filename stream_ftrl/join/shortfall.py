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

from stream_ftrl.batches import Bools, Features, Ints
from stream_ftrl.events.features import GROUPING, at_resolution
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.metrics.chance import BEYOND_CHANCE, falls_short, surprise

# The time looked at is at most twice the silence, so an outage leaves at most half of its clicks.
_MADE_UP = 0.75
_GONE = 0.5  # a value is gone if its share of the traffic has fallen to this part of what it was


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

    def staying(self, features: Features) -> Bools | None:
        """Return the impressions that are like those in the silence, if the others had the clicks.

        When the campaign with most clicks ends, some value of a field is gone during the silence.
        The field that shows this most clearly decides. None if no field shows it beyond chance.
        """
        entries = np.flatnonzero(at_resolution(features, GROUPING))
        rows = features.starts.searchsorted(entries, "right") - 1
        during = (self.silence.began < self.shown) & (self.shown < self.silence.ended)
        _, values = np.unique(features.keys[entries], return_inverse=True)
        share_during = np.bincount(values, during[rows]) / max(during.sum(), 1)
        share_outside = np.bincount(values, ~during[rows]) / max((~during).sum(), 1)
        gone = (share_during < _GONE * share_outside)[values]
        if not gone.any():
            return None

        # A list has several entries, and its row must count once.
        _, fields = np.unique(features.fields[entries[gone]], return_inverse=True)
        fields, rows = np.divmod(np.unique(fields * features.size + rows[gone]), features.size)
        chances = self.chances_in_reference()
        clicks = self.in_reference
        gone_chances = np.bincount(fields, chances[rows])
        gone_clicks = np.bincount(fields, clicks[rows])
        gone_rate = gone_clicks / np.maximum(gone_chances, 1)
        expected = gone_rate * (chances.sum() - gone_chances)
        surprises = surprise(clicks.sum() - gone_clicks, expected, gone_clicks)
        if surprises.max() < min(BEYOND_CHANCE, clicks.sum() / 2):  # few clicks can show no more
            return None
        staying = np.ones(len(self.shown), np.bool_)
        staying[rows[fields == surprises.argmax()]] = False
        return staying

    def chances_in_reference(self) -> NDArray[np.float64]:
        """Return the share of each impression's chance of a click that lies in the reference."""
        _, began, ended, watched_until, _ = self.silence
        delays = self.delays
        until = np.where(self.shown < ended, began, watched_until)
        return np.asarray(delays.searchsorted(until - self.shown, "right") / max(len(delays), 1))
