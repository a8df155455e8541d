"""`impressions.arm` in replays, tables and drafts."""

import json

import pandas as pd
import pytest

import stream_ftrl
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from tests.experiments import EVEN, simulate

DAY = simulate(0, requests=12_000, users=1000, lift=1.5)
FRAME = pd.DataFrame(
    {"timestamp": DAY.times, "user": DAY.users, "ad": DAY.ads, "arm": DAY.names, "y": DAY.labels}
)
GROUPED = FRAME.groupby("arm")["y"].agg(impressions="size", clicks="sum").to_dict("index")


def tree(features, /, **impressions):
    sampling = {"negative_rate": 1}
    return {"name": "m", "features": features, "impressions": impressions, "sampling": sampling}


def counts(report):
    return {
        name: {"impressions": arm["impressions"], "clicks": arm["clicks"]}
        for name, arm in report["arms"].items()
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    shown, clicks = (tmp_path_factory.mktemp("arms") / name for name in ("shown", "clicks"))
    with shown.open("w") as impressions, clicks.open("w") as clicked:
        for row in FRAME.itertuples():
            head = {"impression_id": f"i{row.Index}", "timestamp": row.timestamp}
            body = {"user": row.user, "features": {"ad": row.ad, "arm": row.arm}}
            print(json.dumps(head | body), file=impressions)
            if row.y:
                print(json.dumps(head), file=clicked)
    return {"impressions": shown, "clicks": clicks}


def test_a_replay_reports_the_arms_and_does_not_learn_them(files):
    settings = tree({"*": "category"}, arm="features.arm") | {"experiment": {"arms": EVEN}}
    result = stream_ftrl.replay(settings, **files, flush=True)
    without = stream_ftrl.replay(tree({"ad": "category"}), **files, flush=True)
    report = json.loads(json.dumps(result.report))
    assert counts(report) == GROUPED
    assert [arm["verdict"] for arm in report["arms"].values()] == ["cannot tell", "better"]
    assert (report["experiment"]["control"], report["experiment"]["unit"]) == ("a", "user")
    assert "clustered by user, split fits" in repr(result)
    assert report["model_digest"] == without.report["model_digest"]
    assert "arms" not in without.report


@pytest.mark.parametrize("root", ["features", "$"])
@pytest.mark.parametrize("unit", ["user", None])
@pytest.mark.parametrize("features", [{"ad": "category"}, {"*": "category"}], ids=str)
def test_a_table_has_its_arm_and_its_unit_in_any_column(features, unit, root):
    settings = tree(features, arm="arm", features=root) | {"experiment": {"unit": unit}}
    result = stream_ftrl.fit(settings, FRAME, label="y")
    armless = FRAME.drop(columns="arm")
    without = stream_ftrl.fit(tree(features, features=root), armless, label="y")
    assert counts(result.report) == GROUPED
    assert result.report["experiment"]["unit"].removeprefix("features.") == "user"
    assert {arm["verdict"] for arm in result.report["arms"].values()} != {"cannot tell"}
    assert result.report["model_digest"] == without.report["model_digest"]
    scored = result.scorer.predict_batch(FRAME[:9])
    assert scored.tolist() == without.scorer.predict_batch(armless[:9]).tolist()


def test_an_arms_name_cannot_steer_the_terminal():
    frame = FRAME[:500].replace({"arm": {"b": "[red]\x1b[2J"}})
    shown = repr(stream_ftrl.fit(tree({"ad": "category"}, arm="arm"), frame, label="y"))
    assert r"[red]\x1b[2J" in shown


def test_a_draft_keeps_the_arm_and_does_not_list_it(files):
    of_events = stream_ftrl.draft(settings=tree({"*": "category"}, arm="features.arm"), **files)
    of_table = stream_ftrl.draft(FRAME, settings=tree({"*": "category"}, arm="arm"), label="y")
    for draft, path in (of_events, "features.arm"), (of_table, "arm"):
        assert draft["impressions"]["arm"] == path
        assert "ad" in draft["features"]
        assert "arm" not in draft["features"]


@pytest.mark.parametrize(
    "entry", [{"arm": "category"}, {"x": {"kind": "cross", "of": ["arm", "ad"]}}]
)
def test_the_arm_cannot_be_listed_as_a_feature(entry):
    with pytest.raises(SettingsError, match=r"impressions\.arm cannot be a feature"):
        build_settings(tree(entry, arm="features.arm"))
