"""A third kind of event, in simulated logs: what `check` reports and what the draft makes of it."""

import json
import random

import pytest
import yaml

from stream_ftrl.cli.passes import check, replay
from stream_ftrl.errors import StreamFtrlError

T = 1_767_225_600


def funnel(names, label=False, lost=0.0, delay=2, id_="auction"):
    """Three lists of events, of which the second confirms about 40% of the first."""
    draw, logs = random.Random(1), ([], [], [])
    for n in range(900):
        time, key, own = T + 5 * n, f"{draw.getrandbits(48):x}", f"c{draw.getrandbits(48):x}"
        features = {"ad": f"ad{draw.randrange(9)}", "site": f"s{draw.randrange(5)}"}
        logs[0].append({"type": names[0], id_: key, "timestamp": time} | features)
        if draw.random() < 0.4:
            if draw.random() >= lost:
                notice = {"type": names[1], id_: key, "timestamp": time + delay}
                logs[1].append(notice | ({"token": own} if label else {}))
            if draw.random() < 0.3:
                named = {"ref": own} if label else {id_: key}
                logs[2].append({"type": names[2], "timestamp": time + delay + 9} | named)
    return logs


def slates(seen=False):
    """Rankings, with interactions whose type is in a field that rankings lack."""
    draw, events = random.Random(2), []
    for n in range(200):
        time, key = T + 20 * n, f"{draw.getrandbits(48):x}"
        items = [{"id": f"p{k}", "brand": f"b{k % 4}"} for k in draw.sample(range(40), 4)]
        events.append({"event": "ranking", "id": key, "timestamp": time, "items": items})
        for item in items:
            steps = [("impression", 0.5)] * seen + [("click", 0.25), ("purchase", 0.4)]
            for after, (name, chance) in enumerate(steps, 1):
                if draw.random() > chance:
                    break
                about = {"ranking": key, "item": item["id"], "timestamp": time + after}
                events.append({"event": "interaction", "type": name} | about)
    return events


@pytest.fixture
def files(tmp_path):
    def write(**sides):
        """Sides that are given the same list share a file."""
        paths = {}
        for side, events in sides.items():
            path = paths.setdefault(id(events), tmp_path / f"{side}.jsonl")
            ordered = sorted(events, key=lambda event: event["timestamp"])
            path.write_text("".join(json.dumps(event) + "\n" for event in ordered))
        return {side: [paths[id(events)]] for side, events in sides.items()}

    return write


@pytest.fixture
def learn(tmp_path, capsys):
    def learn(given, *overrides, third="clicks"):
        """The draft, and how many positives and negatives a replay with it has."""
        capsys.readouterr()
        check(None, list(overrides), **given, draft=True)
        (config := tmp_path / "draft.yaml").write_text(capsys.readouterr().out)
        drafted = yaml.safe_load(config.read_text())
        given = ({"only_if": given[third]} if "only_if" in drafted else {}) | given
        check(config, **given)
        unguarded = ["join.outage_guard=false"]
        replay(config, unguarded, **given, flush=True, report=tmp_path / "report.json")
        counts = json.loads((tmp_path / "report.json").read_text())["impressions"]
        return drafted, (counts["positive"], counts["negative"])

    return learn


def labels(logs):
    return len(logs[2]), len(logs[1]) - len(logs[2])


@pytest.mark.parametrize("label", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ("bid", "win", "click"),
        ("served", "viewed", "click"),
        ("BidResponse", "impression", "tap"),
        ("decision", "ack", "clicked"),
    ],
)
def test_the_third_kind_is_found_in_a_shared_file(files, learn, names, label):
    logs = funnel(names, label)
    events = [event for log in logs for event in log]
    drafted, counts = learn(files(impressions=events, clicks=events))
    assert drafted["only_if"]["where"] == {"type": names[1]}
    assert drafted["only_if"].get("label_id") == ("token" if label else None)
    assert (set(drafted["features"]), counts) == ({"ad", "site"}, labels(logs))


@pytest.mark.parametrize("label", [False, True])
@pytest.mark.parametrize("third", ["impressions", "clicks"])
def test_it_is_found_in_the_file_of_either_side(files, learn, third, label):
    logs = funnel(("bid", "win", "click"), label, id_="impression_id")
    sides = {"impressions": logs[0], "clicks": logs[2]}
    sides[third] = sides[third] + logs[1]
    assert learn(files(**sides), third=third)[1] == labels(logs)


@pytest.mark.parametrize("label", [False, True])
def test_purchases_are_learnt_only_if_asked_for(files, learn, label):
    logs = funnel(("impression", "click", "purchase"), label)
    events = [event for log in logs for event in log]
    given = files(impressions=events, clicks=events)
    drafted, counts = learn(given)
    assert "only_if" not in drafted
    assert counts == (len(logs[1]), 900 - len(logs[1]))
    assert learn(given, "clicks.where={type: purchase}")[1] == labels(logs)


@pytest.mark.parametrize("label", [False, True])
def test_a_third_file_gets_its_id_time_and_window(files, learn, label):
    logs = funnel(("bid", "win", "click"), label, delay=200)
    for event in logs[1]:
        event["bid_id"] = event.pop("auction")
    losses = [
        {"type": "loss", "bid_id": e["auction"], "timestamp": e["timestamp"]} for e in logs[0]
    ]
    won = {event["bid_id"] for event in logs[1]}
    notices = logs[1] + [event for event in losses if event["bid_id"] not in won]
    drafted, counts = learn(files(impressions=logs[0], clicks=logs[2], only_if=notices))
    assert (drafted["only_if"]["id"], drafted["only_if"]["window"]) == ("bid_id", "5m")
    assert counts == labels(logs)


@pytest.mark.parametrize("seen", [False, True])
def test_rankings_are_the_impressions_and_purchases_are_not(files, learn, seen):
    events = slates(seen)
    drafted, counts = learn(files(impressions=events, clicks=events))
    assert drafted["impressions"]["where"] == {"event": "ranking"}
    types = [event.get("type") for event in events]
    shown = types.count("impression") if seen else 800
    assert counts == (types.count("click"), shown - types.count("click"))


@pytest.mark.parametrize("values", [{"won": (False, True)}, {"result": ("LOST", "WON")}])
def test_bids_that_say_that_they_lost_are_left_out(files, learn, values):
    bids, wins, clicks = logs = funnel(("bid", "win", "click"))
    won = {win["auction"] for win in wins}
    events = [bid | {k: v[bid["auction"] in won] for k, v in values.items()} for bid in bids]
    events += clicks
    assert learn(files(impressions=events, clicks=events))[1] == labels(logs)


def test_a_click_may_list_its_one_item(files, learn):
    events = [
        {"eventType": event.get("type", "view"), "timestamp": event["timestamp"]}
        | {"query": event.get("id") or event["ranking"], "index": f"shop_{'ab'[n % 2]}"}
        | {"objects": [item["id"] for item in event.get("items", [])] or [event["item"]]}
        for n, event in enumerate(slates())
    ]
    drafted, counts = learn(files(impressions=events, clicks=events))
    clicks = sum(event["eventType"] == "click" for event in events)
    assert (counts, drafted["features"]["index"]) == ((clicks, 800 - clicks), "category")


@pytest.mark.parametrize(
    ("logs", "doubt"),
    [
        (funnel(("bid", "win", "click"), lost=1), "no win notice names them"),
        (funnel(("offer", "win", "click"), lost=0.5), "whether only what .*win.* names was shown"),
        (funnel("abc"), "are clicks: set clicks.where"),
        (funnel("abc", label=True), "are clicks: set clicks.where"),
    ],
)
def test_a_draft_names_its_doubt(files, logs, doubt):
    events = [event for log in logs for event in log]
    with pytest.raises(StreamFtrlError, match=doubt):
        check(**files(impressions=events, clicks=events), draft=True)


def test_check_reports_what_is_confirmed(files, capsys):
    bids, wins, clicks = funnel(("bid", "win", "click"), lost=0.1, delay=90, id_="impression_id")
    given = files(impressions=bids, clicks=clicks, only_if=wins)
    features = ["impressions.features=$", "features={ad: category}"]
    check(None, features, **given)
    printed = capsys.readouterr().out
    lost = {click["impression_id"] for click in clicks} - {win["impression_id"] for win in wins}
    assert f"only_if: {len(wins)} records" in printed
    assert f"confirmed: {len(wins) / 900:.1%}" in printed
    assert f"not learnt: {len(lost)} of {len(clicks)} clicked" in printed
    assert "of them. Suggested: 2m.\n" in printed
    with pytest.raises(StreamFtrlError, match=r"confirmed within 1m\. Set only_if\.window: 2m"):
        check(None, [*features, "only_if.window=1m"], **given)
    with pytest.raises(StreamFtrlError, match="no sampled event of only_if names one"):
        check(None, [*features, "only_if.id=type"], **given)
    with pytest.raises(StreamFtrlError, match="holds both clicks and only_if"):
        check(None, features, **given | {"only_if": given["clicks"]})


def test_features_are_judged_on_what_is_confirmed(files):
    bids, wins, clicks = funnel(("bid", "win", "click"), id_="impression_id")
    won = {win["impression_id"] for win in wins}
    for bid in bids:
        bid["features"] = {"ad": 1} if bid["impression_id"] in won else {"reason": "low"}
    with pytest.raises(StreamFtrlError, match="never occurs: 'reason'"):
        given = files(impressions=bids, clicks=clicks, only_if=wins)
        check(None, ["features.reason=category"], **given)


@pytest.mark.parametrize("names", [("bid", "win", "click"), ("served", "impression", "click")])
def test_one_file_may_be_given_for_all_three(files, learn, names):
    logs = funnel(names, label=True)
    events = [event for log in logs for event in log]
    given = files(impressions=events, clicks=events, only_if=events)
    assert learn(given)[1] == labels(logs)
    assert learn(given, f"only_if.where={{type: {names[1]}}}")[1] == labels(logs)
