"""The draft finds the request that only impressions name, and the position."""

import random

import pytest

T = 1_767_225_600_000


def slates(scroll=0, step=7000, **names):
    """A session has three pages of five items. `names` says which ids are logged, and as what."""
    rng, shown, clicked = random.Random(2), [], []
    for n in range(1500):
        page, place = divmod(n, 5)
        session = page // 30 * 10 + page % 10
        ids = {"page": 7000 + page, "session": f"s{session}", "user": f"u{session % 40}"}
        ids |= {"place": place, "batch": f"b{page // 4}"}
        event = {"impression_id": f"i{n}", "timestamp": T + page * step + place * scroll}
        features = {"ad": f"a{rng.randrange(9)}"} | {names[k]: ids[k] for k in names}
        shown.append(event | {"features": features})
        if rng.random() < 0.2:
            clicked.append(event | {"timestamp": event["timestamp"] + 9000})
    return [sorted(side, key=lambda event: event["timestamp"]) for side in (shown, clicked)]


@pytest.mark.parametrize(
    "how",
    [
        {"page": "page_id"},
        {"page": "x", "session": "y", "user": "z"},
        {"page": "x", "session": "y", "place": "rank", "scroll": 4000},
        {"page": "x", "session": "session_id", "step": 10},
    ],
)
def test_the_request_is_found_by_its_values(run, how):
    drafted = run(*slates(**how), draft=True)
    assert drafted["impressions"]["request_id"] == f"features.{how['page']}"
    assert how["page"] not in drafted["features"]


@pytest.mark.parametrize(
    "how",
    [
        {"session": "y", "user": "z", "place": "rank"},
        {"session": "session_id", "user": "user_id", "step": 10},
        {"batch": "x", "user": "user_id", "step": 10},
    ],
)
def test_a_session_a_user_or_a_batch_is_no_request(run, how):
    assert "request_id" not in run(*slates(**how), draft=True)["impressions"]


def test_a_session_that_is_part_of_the_id_is_no_request(run):
    shown, clicked = slates(session="y", page="x")
    for event in shown + clicked:
        page, place = divmod(int(event.pop("impression_id")[1:]), 5)
        event |= {"y": f"s{page // 30 * 10 + page % 10}", "n": page % 30 // 10 * 5 + place}
        event.get("features", {}).pop("y", None)
    drafted = run(shown, clicked, draft=True)
    assert drafted["impressions"]["id"] == ["y", "n"]
    assert drafted["impressions"]["request_id"] == "features.x"
    assert "request_id" not in drafted["clicks"]


@pytest.mark.parametrize("name", ["position", "rank", "x"])
@pytest.mark.parametrize("request_id", [{}, {"page": "page_id"}])
def test_what_numbers_each_slate_is_a_position(run, name, request_id):
    drafted = run(*slates(place=name, **request_id), draft=True)
    assert drafted["features"][name] == {"kind": "position"}


@pytest.mark.parametrize("name", ["rank", "job_position", "pos_terminal", "position"])
def test_a_loyalty_tier_is_no_position(run, name):
    shown, clicked = slates(user=name, page="page_id")
    for event in shown:
        event["features"][name] = int(event["features"][name][1:]) % 4 + 1
    assert run(shown, clicked, draft=True)["features"][name] == "category"


@pytest.mark.parametrize("name", ["rank", "job_position"])
def test_a_rank_that_no_slate_explains_is_a_category_with_a_note(run, name):
    shown, clicked = slates(scroll=1400)
    for n, event in enumerate(shown):
        event["features"] |= {name: n * n % 7 + 1} if n % 3 else {}
    text = run(shown, clicked, draft=True, text=True)
    assert f"  {name}: category\n" in text
    assert f"# If '{name}' is where it was shown, give it `kind: position`." in text
