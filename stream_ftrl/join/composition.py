"""Finds out whether a silence of clicks comes from a change in what was shown.

When the campaign with most clicks ends, some value of a field is *gone*: the impressions that lack
clicks hardly have it, though those with the reference's clicks did. A burst of traffic that is over
counts as such a value too. Only the impressions whose values are *staying* say what to expect.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Ints
from stream_ftrl.events.features import grouping_entries
from stream_ftrl.join.shortfall import Cohort
from stream_ftrl.metrics.chance import BEYOND_CHANCE, surprise

_MOST = 0.5  # a value is gone if it has lost most of its share, and a field is new if most of it is
_BURST = 8  # times the pace of the impressions in the silence


class _Entries(NamedTuple):
    """For each value of each impression: its row, and numbers for the value and its field."""

    rows: Ints
    values: Ints
    fields: Ints


def staying(cohort: Cohort, features: Features) -> Bools | None:
    """Return the impressions with staying values, of the field that leaves them fewest clicks.

    None if no field explains anything.
    """
    rows, values, fields = _entries(cohort, features)
    chances = cohort.chances_in_reference()
    losses = cohort.chances_in_silence()
    share_before = np.bincount(values, chances[rows]) / chances.sum()
    share_during = np.bincount(values, losses[rows]) / max(losses.sum(), 1)
    is_gone = (share_during < _MOST * share_before)[values]

    # A list has several entries, and its row must count once.
    pairs = np.unique(fields[is_gone] * features.size + rows[is_gone])
    gone_fields, gone_rows = np.divmod(pairs, features.size)
    by_field = partial(np.bincount, minlength=fields.max(initial=0) + 1)
    gone_clicks = by_field(gone_fields, cohort.in_reference[gone_rows])
    gone_chances = by_field(gone_fields, chances[gone_rows])

    # Ids and times always have new values. Such a field must show that those are clicked less.
    is_new = (np.bincount(values, _far_from_silence(cohort)[rows]) == 0)[values]
    is_known = by_field(fields[is_new], losses[rows[is_new]]) < _MOST * losses.sum()
    expected = gone_clicks / np.maximum(gone_chances, 1) * (chances.sum() - gone_chances)
    staying_clicks = cohort.in_reference.sum() - gone_clicks
    is_duller = surprise(staying_clicks, expected, gone_clicks) >= BEYOND_CHANCE

    explained = np.where(is_known | is_duller, gone_clicks, 0)
    if not explained.any():
        return None
    stays = np.ones(features.size, np.bool_)
    stays[gone_rows[gone_fields == explained.argmax()]] = False
    return stays


def _entries(cohort: Cohort, features: Features) -> _Entries:
    """Return the features' entries, and the value 0 of the field 0 for each row of a burst."""
    entries, rows = grouping_entries(features)
    _, values = np.unique(features.keys[entries], return_inverse=True)
    _, fields = np.unique(features.fields[entries], return_inverse=True)
    burst = _burst_rows(cohort)
    zeros = np.zeros_like(burst)
    return _Entries(
        np.append(rows, burst), np.append(values + 1, zeros), np.append(fields + 1, zeros)
    )


def _burst_rows(cohort: Cohort) -> Ints:
    """Return the impressions that came at many times the pace of those in the silence."""
    shown = cohort.shown
    began = cohort.silence.began
    ended = min(cohort.silence.ended, int(shown[-1]) + 1)
    during = int(np.count_nonzero((began < shown) & (shown < ended)))
    gap = max(ended - began, 0) / max(during, 1)
    within_a_gap = shown.searchsorted(shown + gap, "right") - shown.searchsorted(shown - gap)
    return np.flatnonzero(within_a_gap > 2 * _BURST)


def _far_from_silence(cohort: Cohort) -> Bools:
    """Return which impressions are further from the silence than half of the reference's clicks."""
    distances = np.maximum(cohort.silence.began - cohort.shown, cohort.shown - cohort.silence.ended)
    return np.asarray(distances >= np.median(distances[cohort.in_reference]))
