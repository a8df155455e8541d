"""Tells from the delays of label events whether one side writes local times with no offset."""

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.config.base import DAY, HOUR, MINUTE

ZONE_STEP = 15 * MINUTE
"""Every time zone's offset is a multiple of this."""
_FEWEST = 20  # delays
_SKEW = MINUTE  # by which two clocks that are right may differ
_QUICK = 3 * MINUTE  # a tenth of ordinary delays are shorter
_TYPICAL = 10 * MINUTE  # and half of them


def zone_offset(delays: Ints) -> int | None:
    """Return the time zone's offset by which these delays are shifted, or None. All in ms.

    A delay is a label event's time minus its impression's, so the offset is negative if the label
    events are dated too early. Shifted delays crowd just after the offset, or whole hours from it
    where devices are in several zones. Slow purchases and batches are spread over the hour.
    """
    if len(delays) < _FEWEST or not (delays % ZONE_STEP).any():  # rounded times show no delay
        return None
    steps, counts = np.unique((delays + _SKEW) // ZONE_STEP, return_counts=True)
    offset = int(steps[counts.argmax()]) * ZONE_STEP
    if not HOUR <= abs(offset) < DAY:
        return None
    remainders = (delays - offset + _SKEW) % HOUR - _SKEW
    quick, typical = np.quantile(remainders, (0.1, 0.5))
    return offset if quick <= _QUICK and typical <= _TYPICAL else None
