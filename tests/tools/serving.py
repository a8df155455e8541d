"""Served predictions of rows that are hashed already."""

import numpy as np

from stream_ftrl.batches import ALL_TIME
from stream_ftrl.model.model import Model
from stream_ftrl.tools.served import Arrivals, PublishSchedule, ServedVersions


def serve(settings, batches, early=None):
    """One for each row, as if a version were there at once. `early` has each batch's labels."""
    schedule = PublishSchedule(settings, early is not None, ALL_TIME.start, judges_all=True)
    versions = ServedVersions(Model(settings.model), schedule)
    served = []
    for rows in batches:
        arrivals = Arrivals(rows, np.ones(rows.size, np.bool_), early and next(early))
        for each in schedule.plan(arrivals).rounds:
            served.append(versions.serve(each, versions.learn(each)[1])[each.impressions])
    schedule.close()
    return np.concatenate(served)
