"""Events that would give wrong labels: rewards of 0, ids that recur, and envelopes."""

import json
import random

import pytest

import stream_ftrl
from stream_ftrl.errors import StreamFtrlError

T = 1_767_225_600_000


def decisions(feedback):
    """`feedback` gives the fields of an impression's event, by whether it was clicked, or None."""
    rng, shown, clicked, clicks = random.Random(1), [], [], 0
    for n in range(4000):
        head = {"impression_id": f"i{n}", "timestamp": T + 900 * n}
        features = {"ad": rng.randrange(6), "mobile": rng.random() < 0.5}
        shown.append(head | {"features": features})
        is_clicked = rng.random() < (0.5 if features["ad"] == 0 else 0.04)
        clicks += is_clicked
        if (own := feedback(rng, is_clicked, features)) is not None:
            clicked.append(head | {"timestamp": head["timestamp"] + 5000} | own)
    return shown, clicked, clicks


@pytest.mark.parametrize(
    "feedback",
    [
        lambda rng, hit, _: {"reward": float(hit)} if hit or rng.random() < 0.5 else None,
        lambda rng, hit, _: {"q": hit * rng.randint(1, 9)} if hit or rng.random() < 0.3 else None,
        lambda _, hit, __: {"q": hit},
        lambda _, hit, __: {"q": 1 if hit else -1},
        lambda _, hit, __: {"reward": str(int(hit)), "retried": False},
        lambda _, hit, __: {"q": 1 if hit else None},
        # These are all clicks, whatever is 0 in them.
        lambda rng, hit, _: {"converted": rng.random() < 0.1} if hit else None,
        lambda rng, hit, _: {"label": rng.randrange(3)} if hit else None,
        lambda rng, hit, _: (
            rng.choice([{"input": "tap", "force": 1}, {"input": "mouse"}]) if hit else None
        ),
        lambda rng, hit, _: {"button": rng.randrange(2)} if hit else None,
        lambda _, hit, features: {"q": features["mobile"], "r": features["ad"]} if hit else None,
    ],
)
def test_only_true_clicks_are_learnt_as_clicks(run, tmp_path, feedback):
    shown, clicked, clicks = decisions(feedback)
    drafted = run(shown, clicked, draft=True)
    files = {"impressions": tmp_path / "shown.jsonl", "clicks": tmp_path / "clicked.jsonl"}
    counts = stream_ftrl.replay(drafted, **files, flush=True).report["impressions"]
    assert (counts["positive"], counts["negative"]) == (clicks, len(shown) - clicks)


@pytest.mark.parametrize(
    "feedback",
    [
        lambda rng, hit, _: {"q": "a" if hit else "b"} if hit or rng.random() < 0.3 else None,
        lambda rng, hit, _: {"q": int(hit), "r": rng.random() < 0.1},
        lambda _, hit, __: {"cost": -int(hit)},
    ],
)
def test_events_that_may_be_no_clicks_are_a_doubt_that_the_user_can_settle(run, feedback):
    sides = decisions(feedback)[:2]
    with pytest.raises(StreamFtrlError, match=r"are clicks.*set clicks\.where"):
        run(*sides, draft=True)
    key, value = next((k, v) for k, v in feedback(random.Random(0), True, {}).items())
    settled = run(*sides, f"clicks.where.{key}={value}", draft=True)
    assert settled["clicks"]["where"] == {key: str(value)}


def test_a_second_kind_of_impression_is_not_dropped_in_silence(run):
    shown, clicked, _ = decisions(lambda _, hit, __: {"type": "click"} if hit else None)
    shown = [
        e | {"type": f"{'banner' if n % 9 else 'video'}_impression"} for n, e in enumerate(shown)
    ]
    with pytest.raises(StreamFtrlError, match=r"banner.*video.*set impressions\.where"):
        run(sorted(shown + clicked, key=lambda event: event["timestamp"]), None, draft=True)


def test_an_array_that_clicks_echo_is_no_slate(run):
    shown, clicked, _ = decisions(lambda _, hit, own: {"tag": f"t{own['ad']}"} if hit else None)
    for event in shown:
        event["features"]["tags"] = [f"t{event['features']['ad']}", "all"]
    assert "each" not in run(shown, clicked, draft=True)["impressions"]


def test_a_slate_that_seldom_has_a_second_item_is_one(run):
    rng, shown, clicked = random.Random(2), [], []
    for n in range(3000):
        head = {"impression_id": f"r{n}", "timestamp": T + 900 * n}
        items = [{"ref": f"s{k}", "topic": k % 3} for k in rng.sample(range(40), 1 + (n % 30 == 0))]
        shown.append(head | {"items": items})
        clicked += [head | {"ref": item["ref"]} for item in items if rng.random() < 0.2]
    drafted = run(shown, clicked, draft=True)
    assert drafted["impressions"]["each"] == "items"
    assert {"items.ref", "items.topic"} <= drafted["features"].keys()


def test_a_slate_whose_items_cannot_be_linked_is_a_doubt(run):
    rng, shown, clicked = random.Random(2), [], []
    for n in range(600):
        head = {"impression_id": f"r{n}", "timestamp": T + 900 * n}
        items = [{"sku": f"s{k}"} for k in rng.sample(range(40), 4)]
        shown.append(head | {"os": n % 3, "items": items})
        clicked += [head | {"place": k} for k in range(1, 5) if rng.random() < 0.2]
    with pytest.raises(StreamFtrlError, match="which item of 'items' a click's 'place' names"):
        run(shown, clicked, draft=True)
    assert run(shown, clicked, "impressions.each=null", draft=True)["features"] == {
        "os": "category"
    }


def retargeted(gap):
    """Each user sees one ad three times, `gap` apart, and every fifth then buys."""
    shown, bought = [], []
    for n in range(600):
        head = {"user": f"u{n // 2}", "ad": f"a{n % 2 + n // 2 % 5}"}
        times = [T + 20_000 * n + gap * view for view in range(3)]
        shown += [head | {"timestamp": t, "features": {"site": t // gap % 3}} for t in times]
        bought += [head | {"timestamp": times[-1] + 60_000}] * (n % 5 == 0)
    return sorted(shown, key=lambda event: event["timestamp"]), bought


BY_USER_AND_AD = "impressions.id=[user, ad]", "clicks.id=[user, ad]", "join.window=2h"


@pytest.mark.parametrize(
    ("given", "draft"), [(BY_USER_AND_AD, False), (BY_USER_AND_AD, True), ((), True)]
)
def test_a_purchase_that_credits_several_impressions_is_refused(run, given, draft):
    with pytest.raises(
        StreamFtrlError, match=r"\d{3} would be learnt as clicked, though only 120"
    ) as e:
        run(*retargeted(gap=1_200_000), *given, draft=draft)
    assert "duplicates" not in str(e.value)


def test_an_id_that_recurs_only_after_the_window_is_sound(run):
    printed = run(*retargeted(gap=1_200_000), *BY_USER_AND_AD[:2], "join.window=2m")
    assert "usable: 1,800." in printed


@pytest.mark.parametrize("draft", [False, True])
def test_events_in_an_envelope_are_named(run, draft):
    sides = decisions(lambda _, hit, __: {} if hit else None)[:2]
    heads = (
        {"ts": e["timestamp"], "key": e["impression_id"], "partition": 0} for s in sides for e in s
    )
    dumps = [[next(heads) | {"payload": json.dumps(event)} for event in side] for side in sides]
    with pytest.raises(
        StreamFtrlError, match=r"JSON text under 'payload'.*jq -c '\.payload \| fromjson'"
    ):
        run(*dumps, draft=draft)


def test_json_text_beside_the_features_is_only_noted(run):
    shown, clicked, _ = decisions(lambda _, hit, __: {} if hit else None)
    for n, event in enumerate(shown):
        event["features"]["extra"] = json.dumps({"a": n % 3, "since": "2025-01-02T03:04:05Z"})
    assert "# Left out, since 'extra' holds JSON as text" in run(
        shown, clicked, draft=True, text=True
    )
