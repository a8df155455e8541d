"""Labels a sample's impressions, for the test of leaks that training applies."""

import numpy as np

from stream_ftrl.batches import Blobs, Events, Features, Hashes, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.training.field_names import FieldNames
from stream_ftrl.training.leaks import Leak, LeakWatch

_BATCH = 4096


def sampled_leaks(
    settings: Settings, records: Blobs, features: Features, ids: Hashes, clicks: Events
) -> list[Leak]:
    """`records`, `features` and `ids` are of the sound impressions."""
    spec = FeatureSpec.of(settings)
    names = FieldNames(Hasher(spec), spec.listed)
    names.observe(records, features)
    labels, weights = np.isin(ids, clicks.ids[clicks.faults == 0]), np.ones(len(ids), np.float32)
    rows = LabelledRows.unlabelled(features)._replace(labels=labels, weights=weights)
    watch = LeakWatch(settings, names.of)
    found: dict[str, Leak] = {}
    for start in range(0, rows.size, _BATCH):
        watch.add(rows.between(start, start + _BATCH))
        found |= {leak.name: leak for leak in watch.leaks() if leak.sure}
    return list(found.values())
