"""Fit a simulated data frame, look at the predictions, and score with the result. Needs pandas."""

import numpy as np
import pandas as pd

import stream_ftrl

rng, size = np.random.default_rng(0), 50_000
log = pd.DataFrame(
    {
        "shown_at": pd.date_range("2026-01-01", periods=size, freq="5s", tz="UTC"),
        "site": rng.choice(["news", "sport", "games"], size),
        "ad": rng.integers(0, 40, size),
    }
)
log["click"] = rng.random(size) < 0.02 + 0.2 * ((log.site == "sport") & (log.ad < 10))

settings = {
    "name": "example",
    "features": {"site": "category", "ad": "category"},
    "sampling": {"negative_rate": 0.5},
}
result = stream_ftrl.fit(settings, log, label="click", time="shown_at")
loss = result.report["log_loss"]
print(f"log loss {loss:.4f} and a constant's {loss / result.report['normalized_entropy']:.4f}")

# Negatives are sampled, so every mean takes the weights.
rows = pd.DataFrame(result.predictions)
rows["expected"] = rows.prediction * rows.weight
print(rows.groupby(rows.time.dt.date)[["label", "expected"]].sum())

for ad in (3, 30):
    chance = result.scorer.predict({"features": {"site": "sport", "ad": ad}})
    print(f"ad {ad} on sport: {chance:.1%}")
