"""What a rig serves."""

from tests.traffic import Traffic

SAMPLE = Traffic(6).next(20).impressions.values


def predictions(rig):
    return rig.scorer.predict_batch(SAMPLE).tolist()
