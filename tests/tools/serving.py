"""Served predictions of rows that are hashed already."""

import numpy as np

from stream_ftrl.model.model import Model
from stream_ftrl.tools.served import PublishSchedule, ServedVersions


def serve(settings, batches, early=None):
    """One for each row, those that came before any version too."""
    schedule = PublishSchedule(settings, early)
    versions = ServedVersions(Model(settings.model), schedule)
    rounds = (each for rows in batches for each in schedule.rounds(rows))
    return np.concatenate([versions.play(each)[1][~each.early] for each in rounds])
