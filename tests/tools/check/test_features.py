"""How the draft reads each field of simulated impressions, and why it leaves one out."""

import numpy as np
import pandas as pd
import pytest

import stream_ftrl
from tests.history.worlds import World

START = 1_767_225_600_000
SIZE = 12_000


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def log(rng, logits=0, **columns):
    chances = 1 / (1 + np.exp(1.4 - np.broadcast_to(logits, SIZE)))
    times = START + 1000 * np.arange(SIZE)
    own = {"timestamp": times, "site": rng.choice(list("abc"), SIZE)}
    return pd.DataFrame(own | columns | {"click": rng.random(SIZE) < chances})


def test_whole_numbers_are_read_in_the_way_that_predicts(rng):
    counts = rng.lognormal(4, 1.5, SIZE).astype(int)
    spread = rng.integers(0, 50_000, SIZE)
    coded = rng.integers(0, 200, SIZE)
    effects = rng.normal(0, 1, 200)
    logits = np.log1p(counts) / 3 + spread / 25_000 + effects[coded] - 2
    noise = {"e": rng.lognormal(4, 1.5, SIZE).astype(int), "f": rng.integers(0, 200, SIZE)}
    drafted = stream_ftrl.draft(log(rng, logits, a=counts, b=spread, d=coded, **noise))
    kinds = [drafted["features"][name] for name in "abdef"]
    assert kinds == ["number", "number", "category", "number", "category"]


@pytest.mark.parametrize("separator", "^|; ")
def test_a_joined_history_is_a_list(rng, separator):
    pasts = [rng.choice(3000, rng.integers(2, 10)) for _ in range(SIZE)]
    drafted = stream_ftrl.draft(log(rng, past=[separator.join(map(str, each)) for each in pasts]))
    assert drafted["features"]["past"] == {"kind": "list", "separator": separator}


def test_what_happens_only_after_a_click_is_left_out(rng):
    is_wanted = rng.random(SIZE) < 0.02  # it is nearly always clicked, and known before
    frame = log(rng, 4 * is_wanted, wanted=is_wanted)
    after = {"like": 0.08, "q": 0.01, "spent": 0.02}
    for name, chance in after.items():
        frame[name] = (frame.click & (rng.random(SIZE) < chance)).astype(int)
    frame["spent"] = np.where(frame.spent, rng.uniform(1, 90, SIZE).round(2), np.nan)
    frame["status"] = np.where(frame.like, "done", rng.choice(["served", "viewed"], SIZE))
    drafted = stream_ftrl.draft(frame)
    assert list(drafted["features"]) == ["site", "wanted"]
    assert "# 'wanted' has values that are 9" in str(drafted)
    assert all(f"# Left out, since '{name}' gives the label away" in str(drafted) for name in after)


def test_sampling_weights_are_no_leak_and_the_note_leads_to_the_true_rate(rng):
    frame = log(rng)
    frame["w"] = np.where(frame.click, 1, np.where(frame.site == "a", 10, 20))
    drafted = stream_ftrl.draft(frame)
    [note] = [line for line in str(drafted).splitlines() if "'w'" in line]
    assert "--weight" in note
    assert "gives the label away" not in note
    scorer = stream_ftrl.fit(drafted, frame, label="click", weight="w").scorer
    rate = np.average(scorer.predict_batch(frame), weights=frame.w)
    assert rate == pytest.approx(np.average(frame.click, weights=frame.w), rel=0.15)


def test_every_column_is_a_feature_or_has_a_note(rng):
    columns = {
        "constant": "x",
        "nonce": [f"n{n}" for n in range(SIZE)],
        "row": np.arange(SIZE),
        "signup_date": pd.to_datetime(rng.integers(0, 900, SIZE), unit="D", origin="2020"),
        "session_id": [f"s{n // 40}" for n in range(SIZE)],
        "mail": [f"u{n % 90}@example.com" for n in range(SIZE)],
        "propensity": rng.random(SIZE),
        "pctr": rng.random(SIZE),
        "vector": list(rng.random((SIZE, 4))),
        "objects": [[{"a": 1}, {"a": n % 2}] for n in range(SIZE)],
    }
    drafted = stream_ftrl.draft(log(rng, **columns))
    assert list(drafted["features"]) == ["site"]
    assert [name for name in columns if f"# Left out, since '{name}' " not in str(drafted)] == []


def test_odd_values_and_names_are_read_as_the_hasher_reads_them(run):
    heads = [{"impression_id": f"i{n}", "timestamp": START + 900 * n} for n in range(900)]
    odd = [
        {"$os": n % 3, "*": n % 4, "huge": 10**400 + n % 20, "price": f"{n * n % 997}.5"}
        | {"geo": {"city": n % 5} if n % 9 else "unknown", "request": f"req {n}"}
        for n in range(900)
    ]
    drafted = run(
        [head | own for head, own in zip(heads, odd, strict=True)], heads[::7], draft=True
    )
    categories = dict.fromkeys(["$os", "huge", "geo.city"], "category")
    assert drafted["features"] == categories | {"price": "number"}


def test_ids_beside_the_object_of_features_are_kept(run):
    heads = [{"impression_id": f"i{n}", "timestamp": START + 900 * n} for n in range(900)]
    shown = [head | {"user_id": n % 99, "features": {"os": n % 3}} for n, head in enumerate(heads)]
    assert list(run(shown, heads[::7], draft=True)["features"]) == ["user_id", "features.os"]


def test_a_table_keeps_the_features_that_are_listed(rng):
    given = {"name": "t", "features": {"site": {"linear_only": True}}}
    assert (
        stream_ftrl.draft(log(rng, other=rng.random(SIZE)), given)["features"] == given["features"]
    )


def test_an_id_of_a_large_catalogue_is_judged_by_the_whole_sample(rng, monkeypatch):
    monkeypatch.setattr("stream_ftrl.tools.check.fields._MOST_ROWS", 1000)
    assert "q" in stream_ftrl.draft(log(rng, q=rng.integers(0, 30_000, SIZE)))["features"]


def test_a_user_who_has_not_come_back_yet_is_kept(rng):
    drafted = stream_ftrl.draft(log(rng, user_id=[f"u{n}" for n in range(SIZE)]))
    assert "user_id" in drafted["features"]
    assert "snapshots forget" in str(drafted)


def test_the_user_and_the_item_get_history_and_it_helps():
    world = World(ageing=0.8, moods=1, rows=30_000, days=1, items=300, users=50, visits=100)
    table = world.table().select(["user", "item", "time", "click"])
    drafted = stream_ftrl.draft(table)
    assert [drafted["features"][name]["history"] for name in ("user", "item")] == [True, True]
    plain = drafted | {"features": {"user": "category", "item": "category"}}
    ours, theirs = (stream_ftrl.fit(each, table, label="click").report for each in (drafted, plain))
    assert ours["served_log_loss"] < theirs["served_log_loss"]


@pytest.mark.parametrize("cut", [lambda frame: frame[:500], lambda f: f.drop(columns="timestamp")])
def test_a_sample_that_cannot_show_it_harmless_gives_no_history(rng, cut):
    drafted = stream_ftrl.draft(cut(log(rng, user_id=rng.integers(0, 99, SIZE))))
    assert drafted["features"]["user_id"] == "category"


def test_the_draft_of_kuairand_is_as_good_as_the_readme_says(shared_data):
    table = shared_data / "kuairand/log.parquet"
    report = stream_ftrl.fit(stream_ftrl.draft(table), table, label="click").report
    assert report["served_log_loss"] <= 0.5937
