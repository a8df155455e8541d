"""`check` measures disorder as the join sees it, and the draft's grace loses nothing."""

import json
import random

import pytest
import yaml

from stream_ftrl.cli.passes import replay
from stream_ftrl.errors import StreamFtrlError

T, COUNT = 1_767_225_600, 4000


def traffic(upload=0, share=0.5, click_upload=0, skew=0):
    """In the order of arrival. An app uploads its queue every so often, and at once on a click."""
    rng, shown, clicked = random.Random(1), [], []
    for n in range(COUNT):
        time, app, click = T + 3 * n, rng.random() < share, rng.random() < 0.1
        event = {"impression_id": f"i{n}", "timestamp": time + app * skew}
        wait = rng.uniform(0, upload) * (app and not click)
        shown.append((time + wait, event | {"features": {"app": app, "ad": n % 3}}))
        if click:
            wait = rng.uniform(0, click_upload) * app
            clicked.append((time + wait, event | {"timestamp": event["timestamp"] + 9}))
    return [[e for _, e in sorted(side, key=lambda pair: pair[0])] for side in (shown, clicked)]


def replayed(tmp_path, settings):
    (config := tmp_path / "draft.yaml").write_text(yaml.safe_dump(settings))
    files = {"impressions": [tmp_path / "shown.jsonl"], "clicks": [tmp_path / "clicked.jsonl"]}
    replay(config, **files, flush=True, report=tmp_path / "report.json")
    return json.loads((tmp_path / "report.json").read_text())["impressions"]


def test_the_drafted_grace_keeps_every_upload(run, tmp_path):
    shown, clicked = traffic(upload=900)
    with pytest.raises(StreamFtrlError, match=r"impressions are out of order.*join.grace: 20m"):
        run(shown, clicked)
    drafted = run(shown, clicked, draft=True)
    assert drafted["join"]["grace"] == "20m"
    assert "fresh" not in drafted
    counts = replayed(tmp_path, drafted)
    assert (counts["late"], counts["early"], counts["positive"]) == (0, 0, len(clicked))


def test_the_reported_share_is_what_the_join_drops(run, tmp_path, capsys):
    with pytest.raises(StreamFtrlError) as refusal:
        run(*traffic(upload=900, share=0.06))
    counts = replayed(tmp_path, {"name": "x", "features": {"app": "category"}})
    assert f"{(counts['late'] + counts['early']) / COUNT:.1%} of the imp" in str(refusal.value)


def test_late_clicks_raise_the_grace(run):
    events = traffic(click_upload=1500)
    with pytest.raises(StreamFtrlError, match="clicks are out of order"):
        run(*events)
    assert run(*events, draft=True)["join"]["grace"] == "30m"


def test_a_small_app_is_not_sacrificed(run):
    assert run(*traffic(upload=900, share=0.01), draft=True)["join"]["grace"] == "20m"


@pytest.mark.parametrize("how", [{}, {"upload": 120}, {"share": 0.02, "skew": -(10**7)}])
def test_mild_disorder_and_a_few_wrong_clocks_leave_the_grace(run, how):
    assert "grace" not in run(*traffic(**how), draft=True)["join"]


def test_many_wrong_clocks_are_refused(run):
    with pytest.raises(StreamFtrlError, match="over a day out of order"):
        run(*traffic(share=0.2, skew=-(10**7)))


def test_the_fresh_layer_gets_a_grace_of_its_own(run):
    events = traffic(upload=40)
    assert run(*events, draft=True)["fresh"]["grace"] == "1m"
    with pytest.raises(StreamFtrlError, match=r"Set fresh\.grace: 1m"):
        run(*events, "fresh.enabled=true")
