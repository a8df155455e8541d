"""Takes forgotten keys out of what is published."""

from typing import TypeVar

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Hashes
from stream_ftrl.training.forgetting import among
from stream_ftrl.weights.file import Version
from stream_ftrl.weights.log import TrafficProfile
from stream_ftrl.weights.rows import SortedWeights
from stream_ftrl.weights.tables import Rows

Value = TypeVar("Value")


def keys_of(version: Version) -> Hashes:
    return np.concatenate([rows.keys for rows in version.weights.tables])


def erased(
    version: Version, traffic: TrafficProfile, keys: Hashes
) -> tuple[Version, TrafficProfile]:
    """The keys must ascend."""

    def of_rows(rows: Rows) -> Rows:
        places = rows.keys.searchsorted(keys[among(keys, rows.keys)])
        if not len(places):
            return rows
        return Rows(np.delete(rows.keys, places), np.delete(rows.values, places, 0))

    def of_slices(by_key: dict[int, Value]) -> dict[int, Value]:
        doomed = among(np.array(list(by_key), np.uint64), keys)
        return dict(item for item, gone in zip(by_key.items(), doomed, strict=True) if not gone)

    weights = version.weights
    if any(table.look_up(keys).any() for table in weights[1:]):
        linear, factors, corrections, evidence = map(of_rows, weights.tables)
        weights = SortedWeights(weights.bias, linear, factors, corrections, evidence)
    slices = {name: of_slices(getattr(traffic, name)) for name in ("past", "jumps", "held")}
    return Version(version.header, weights), structs.replace(traffic, **slices)
