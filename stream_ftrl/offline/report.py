"""What `--report` writes."""

import math
from typing import Any

from stream_ftrl.monitoring.status import Status

_QUALITY = "log_loss", "auc", "normalized_entropy", "calibration"


def report(status: Status, digest: str) -> dict[str, Any]:
    assert status.join and status.model and status.quality
    served = _figures(status.served, *_QUALITY, "examples") if status.served else {}
    extras: dict[str, Any] = {}
    if status.logged:
        qualities, difference = status.logged
        both = {
            name: _figures(each, "examples", "log_loss", "calibration")
            for name, each in qualities.items()
        }
        both["ours"] |= _figures(difference, *difference._fields)
        extras["logged_prediction"] = both
    if status.join.confirmations:
        extras["confirmations"] = status.join.confirmations
        extras["clicked_unconfirmed"] = status.join.clicked_unconfirmed
    if status.slices:
        names = "impressions", "clicks", "log_loss", "calibration"
        extras["slices"] = {
            field: {value: _figures(each, *names) for value, each in values.items()}
            for field, values in status.slices.items()
        }
    return {
        **{f"served_{name}": figure for name, figure in served.items()},
        "impressions": status.join.impressions,
        "clicks": status.join.clicks,
        **_figures(status.quality, *_QUALITY),
        "features": status.model.features,
        "nonzero_weights": status.model.nonzero_weights,
        "model_digest": digest,
        "field_importance": status.importance,
        **extras,
    }


def _figures(source: object, *names: str) -> dict[str, Any]:
    """JSON has no NaN."""
    values = {name: getattr(source, name) for name in names}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
