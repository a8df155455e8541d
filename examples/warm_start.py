"""Fit a simulated data frame, see what was learnt, and save the weights. Needs pandas."""

import numpy as np
import pandas as pd

import stream_ftrl

rng = np.random.default_rng(0)
size = 50_000
log = pd.DataFrame(
    {
        "shown_at": pd.date_range("2026-01-01", periods=size, freq="5s", tz="UTC"),
        "site": rng.choice(["news", "sport", "games"], size),
        "ad": rng.integers(0, 40, size),
    }
)
log["click"] = rng.random(size) < 0.02 + 0.2 * ((log.site == "sport") & (log.ad < 10))

settings = {"name": "example", "features": {"site": "category", "ad": "category"}}
result = stream_ftrl.fit(settings, log, label="click", time="shown_at")
loss = result.report["log_loss"]
print(f"log loss {loss:.4f} and a constant's {loss / result.report['normalized_entropy']:.4f}")

scorer = result.scorer
print(pd.DataFrame(scorer.effects(log)).nlargest(5, "effect"))
for ad in (3, 30):
    print(f"ad {ad} on sport: {scorer.predict({'site': 'sport', 'ad': ad}):.1%}")

scorer.save("weights.safetensors")
print("to serve it: stream-ftrl serve --weights weights.safetensors")
