"""Served predictions of rows that are hashed already."""

from contextlib import closing

import numpy as np

from stream_ftrl.batches import ALL_TIME
from stream_ftrl.model.model import Model
from stream_ftrl.tools.served import Arrivals, PublishSchedule, ServedVersions, Wanted


def serve(settings, batches, early=None, wanted=Wanted.ALL):
    """One for each row, as if a version were there at once. `early` has each batch's labels."""
    schedule = PublishSchedule(settings, early is not None, ALL_TIME.start, wanted)
    versions = ServedVersions(Model(settings.model), schedule)

    def rounds():
        for rows in batches:
            at_first = np.ones(rows.size, np.bool_)
            yield from schedule.plan(Arrivals(rows, at_first, early and next(early))).rounds
        yield from schedule.last_rounds()

    with closing(schedule):
        served = [versions.serve(r, versions.learn(r)[1])[r.impressions] for r in rounds()]
    return np.concatenate(served)
