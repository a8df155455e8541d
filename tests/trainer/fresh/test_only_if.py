"""The fresh layer and the checks of a replay, on simulated funnels."""

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.errors import StreamFtrlError
from tests.funnel import START, Funnel, sometimes
from tests.harness import cli

ROWS, STEP, LAUNCH = 150_000, 36, 115_000
SHARES = np.array([0.9, 0.4, 0.9, 0.4, 0.7, 0.7])
MEAN_WAITS = SECOND * np.array([1, 5, 40, 100, 20, 20])
RATES = np.array([0.1, 0.2, 0.15, 0.1, 0.1, 0.3])
"""Of six campaigns. The last takes the place of the one before it."""


def settings(**sections):
    return {"name": "m", "features": {"*": "category"}, "only_if": {}} | sections


def uneven(kind):
    """With each impression's true rate, given its campaign."""
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    campaigns = rng.integers(5, size=ROWS)
    campaigns += (campaigns == 4) & (rows >= LAUNCH)
    waits, rates = rng.exponential(MEAN_WAITS[campaigns]), RATES[campaigns]
    seen = sometimes(rng, SHARES[campaigns], waits)
    # Half of a campaign's confirmations come before its median, and those may be clicked more.
    keen = np.where(waits < np.log(2) * MEAN_WAITS[campaigns], 1.6, 0.4) if kind == "keen" else 1
    after = rng.exponential((40 if kind == "purchases" else 5) * SECOND, ROWS)
    clicked = sometimes(rng, rates * keen, seen + after)
    own_ids_from = 0 if kind == "purchases" else np.inf
    return Funnel(START + STEP * rows, campaigns, seen, clicked, own_ids_from), rates


@pytest.mark.parametrize(("kind", "rate"), [("beacons", 1), ("keen", 0.3), ("purchases", 1)])
def test_slow_confirmations_leave_each_campaign_calibrated(tmp_path, kind, rate):
    funnel, rates = uneven(kind)
    files, losses, launches = funnel.files(tmp_path), [], []
    for enabled in (False, True):
        tree = settings(
            only_if={"label_id": "own"} if kind == "purchases" else {},
            fresh={"enabled": enabled, "window": "30s"},
            sampling={"negative_rate": rate},
        )
        result = stream_ftrl.replay(tree, **files, flush=True)
        rows = np.array([int(name[1:]) for name in result.predictions["impression_id"]])
        served, campaigns = result.predictions["served_prediction"], funnel.campaigns[rows]
        soon_after = (rows > LAUNCH + 3 * MINUTE // STEP) & (rows < LAUNCH + 15 * MINUTE // STEP)
        ratios = [
            np.mean((served / rates[rows])[soon_after & (campaigns == c)]) for c in (0, 1, 2, 3, 5)
        ]
        losses.append(result.report["served_log_loss"])
        launches.append(ratios[-1])
    assert ratios[:-1] == pytest.approx([1] * 4, abs=0.12)
    assert launches[0] < 0.6 and launches[1] == pytest.approx(1, abs=0.2)
    assert losses[1] < losses[0]


def replay_with_late_records(tmp_path, funnel, late, **only_if):
    """The `late` impressions are written half an hour after their time."""
    files = funnel.files(tmp_path)
    lines = np.array(files["impressions"].read_text().splitlines())
    order = np.argsort(funnel.times + late * 30 * MINUTE, kind="stable")
    files["impressions"].write_text("\n".join(lines[order]))
    return stream_ftrl.replay(settings(only_if=only_if), **files, flush=True, served=False).report


def test_late_bids_are_refused_only_if_they_bias_what_is_learnt(tmp_path, caplog):
    rng, size = np.random.default_rng(0), 60_000
    won = sometimes(rng, 0.1, rng.random(size) * SECOND)
    clicked = sometimes(rng, 0.2, won + rng.random(size) * MINUTE)
    funnel = Funnel(START + 400 * np.arange(size), np.arange(size) % 4, won, clicked)
    replay_with_late_records(tmp_path, funnel, np.zeros(size, bool))
    assert "confirmed" not in caplog.text

    some = rng.random(size) < 0.35
    report = replay_with_late_records(tmp_path, funnel, some & np.isinf(won))
    assert report["impressions"]["late"] > 0.25 * size
    with pytest.raises(StreamFtrlError, match="too high"):
        replay_with_late_records(tmp_path, funnel, some & np.isfinite(won) & np.isinf(clicked))


def test_purchases_after_late_clicks_are_not_blamed_on_a_few_late_impressions(tmp_path):
    rng, size = np.random.default_rng(0), 60_000
    clicked = sometimes(rng, 0.2, rng.exponential(MINUTE, size))
    bought = sometimes(rng, 0.1, clicked + rng.random(size) * MINUTE)
    funnel = Funnel(START + 400 * np.arange(size), np.arange(size) % 4, clicked, bought, 0)
    late = rng.random(size) < 0.04
    report = replay_with_late_records(tmp_path, funnel, late, window="1m", label_id="own")
    counts = report["impressions"]
    assert counts["positive"] / counts["negative"] == pytest.approx(1 / 9, rel=0.1)


def test_produce_refuses_only_if_and_its_advice_works(tmp_path):
    (config := tmp_path / "m.yaml").write_text("{name: m, features: {a: category}, only_if: {}}")
    files = "--impressions", tmp_path / "i", "--clicks", tmp_path / "c"
    command = "produce", "-c", config, "--events", 10, *files
    assert "--set only_if=null" in cli(*command, code=2).stderr
    assert "Wrote 10 " in cli(*command, "--set", "only_if=null").stdout
