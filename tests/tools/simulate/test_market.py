import json
from collections import defaultdict

import numpy as np
import pytest

from stream_ftrl import Chooser, Scorer
from stream_ftrl.tools.simulate.market import FEATURES, Market
from stream_ftrl.tools.simulate.messages import write_lines
from tests.harness import cli
from tests.traffic import Traffic

WINDOW = 60_000


def market(old_ads, **options):
    return Market(Traffic(3, click_rate=0.2, interactions=0, window=WINDOW), old_ads, **options)


def events(messages):
    return [json.loads(value) for value in messages.values]


def test_each_ad_has_its_own_click_rate_and_delays():
    ours = market(4)
    batches = [ours.next(20_000), ours.next(20_000), ours.next(0, clicks_before=2**62)]
    clicks = [click for batch in batches for click in events(batch.clicks)]
    clicked = {click["impression_id"]: click["timestamp"] for click in clicks}
    assert len(clicked) == len(clicks) and sorted(clicked.values()) == list(clicked.values())
    delays = defaultdict(list)
    for event in (event for batch in batches for event in events(batch.impressions)):
        delay = clicked.get(event["impression_id"], np.nan) - event["timestamp"]
        delays[event["features"]["ad"]].append(delay)

    for ad in ours.ads:
        own = np.array(delays[ad.name])
        assert np.isfinite(own).mean() == pytest.approx(0.2 * ad.appeal, rel=0.15)
        assert np.nanmean(own) == pytest.approx(ad.mean_delay, rel=0.15)
        assert np.nanmin(own) >= 0 and np.nanmax(own) <= WINDOW
    assert max(ad.mean_delay for ad in ours.ads) > 2 * min(ad.mean_delay for ad in ours.ads)


def test_what_the_chooser_picks_is_what_is_logged(tmp_path):
    ours = market(4, most_waiting=1000)
    shown, clicks, config, weights = (tmp_path / name for name in ("i", "c", "m.yaml", "w"))
    write_lines([ours.next(30_000)], shown, clicks)
    config.write_text(json.dumps({"name": "market", "features": FEATURES}))
    files = "--impressions", shown, "--clicks", clicks, "--weights-out", weights
    cli("replay", "-c", config, "--set=join.window=1m", "--set=join.grace=1s", *files)

    ours.chooser = Chooser({"click": Scorer.load(weights)})
    new = ours.launch(2)
    logged = [event["features"]["ad"] for event in events(ours.next(1500).impressions)]
    assert (len(logged), ours.position) == (1000, 31_500)
    assert logged == [ours.ads[ad].name for ad in ours.shown.ads[-1000:]]
    best = max(ours.ads[:new], key=lambda ad: ad.appeal)
    assert max(set(logged), key=logged.count) == best.name
    assert 0 < logged.count(ours.ads[new].name) < 500
