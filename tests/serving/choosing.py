"""Models whose logits and variances are known by hand."""

import numpy as np

from stream_ftrl import Scorer
from stream_ftrl.batches import Weights
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.serving.columns import read_plain_columns
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.scorer import source_of
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

BIAS = -2.0


def model(
    logits, evidence=None, field="ad", features=None, version=7, path="features", **impressions
):
    """A header and weights. The field's values are 0, 1, 2..., with a spread of 1 if explored."""
    explored = [] if evidence is None else [field]
    explored += [name for name, entry in (features or {}).items() if entry.get("explore")]
    fields = {"site": {}, field: {"explore": evidence is not None}} | (features or {})
    impressions["features"] = path
    settings = build_settings({"name": "m", "features": fields, "impressions": impressions})
    keys = np.array([hash_text(str(n), hash_text(field)) for n in range(len(logits))], np.uint64)
    weights = Weights(BIAS, keys, np.float32(logits), keys[:0], np.empty((0, 1), np.float32))
    weights = weights._replace(spreads=tuple((name, 1.0) for name in explored))
    if evidence is not None:
        weights = weights._replace(evidence_keys=keys, evidence=np.float32(evidence))
    return Header.of(settings, version, None, 0, 0).describing(weights), weights


def scorer(*arguments, **options):
    header, weights = model(*arguments, **options)
    return Scorer(Version(header, SortedWeights.of(weights)))


def plain_predictions(scorer, requests):
    """What one call makes of many pairs of a context and candidates. None where it gives way."""
    model = source_of(scorer).model
    events = [model.reader.request(*request)[0] for request in requests]
    read = read_plain_columns(Formula(None, ["p"]), {"p": model}, events, explore=False)
    return [each and each.columns["p"].tolist() for each in read]


def ads(*bids):
    return [{"bid": bid, "features": {"ad": ad}} for ad, bid in enumerate(bids)]
