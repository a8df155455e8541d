"""Served predictions of rows that are hashed already."""

import numpy as np

from stream_ftrl.evaluation.served import ServedVersions
from stream_ftrl.evaluation.timetable import Timetable
from stream_ftrl.model.centring import Centring
from stream_ftrl.model.model import Model


def serve(settings, batches, early=None, centring=None):
    """One for each row, those that came before any version too."""
    timetable = Timetable(settings, early)
    versions = ServedVersions(Model(settings.model), centring or Centring(), timetable)
    rounds = (each for rows in batches for each in timetable.rounds(rows))
    return np.concatenate([versions.play(each)[1][~each.early] for each in rounds])
