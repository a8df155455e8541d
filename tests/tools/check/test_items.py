"""The draft has the item's id explored, and nothing else."""

import random

import pytest

T = 1_767_225_600_000


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *parents, last = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return tree


def logs(fields, per_request=1):
    """A field has so many values, drawn for each impression, or goes with a request or a user."""
    rng, shown, clicked = random.Random(4), [], []
    for n in range(1200):
        if n % per_request == 0:
            shared = {"request": rng.randrange(40), "user": rng.randrange(60)}
            shared["group"] = shared["user"] % 10
        flat = {k: f"v{shared[v] if v in shared else rng.randrange(v)}" for k, v in fields.items()}
        event = {"impression_id": f"i{n}", "timestamp": T + n // per_request * 7000}
        event["request_id"] = f"r{n // per_request}"
        shown.append(event | {"features": nested(flat | {"os": rng.choice("abc")})})
        if rng.random() < 0.2:
            clicked.append(event | {"timestamp": event["timestamp"] + 9000})
    return shown, clicked


def explored(drafted):
    return [name for name, entry in drafted["features"].items() if "explore" in entry]


@pytest.mark.parametrize(
    ("fields", "per_request", "expected"),
    [
        ({"ad_id": 30, "campaign_id": 8, "site_id": 90}, 1, ["ad_id"]),
        ({"ad.id": 30, "ad.creativeId": 70, "article_id": 90}, 1, ["ad.creativeId"]),
        ({"bid.crid": 30, "bid.cid": 9}, 1, ["bid.crid"]),
        ({"ad_id": 30, "product_id": 90}, 1, ["ad_id"]),
        ({"sku": 30, "last_item_id": 90, "page.product_id": 90}, 1, ["sku"]),
        ({"video_id": 30, "product_id": "request"}, 4, ["video_id"]),
        ({"user_id": "user", "ad_id": "group", "item_id": 30}, 1, ["item_id"]),
        ({"product_id": "request", "x": 30}, 4, []),
        ({"product_id": 30, "offer_id": 50}, 1, []),
        ({"video_id": 30, "campaign_id": 8}, 1, []),
        ({"device.ad_id": 30, "user.item_id": 30, "context.product_id": 30, "adid": 30}, 1, []),
        ({"ad_unit_id": 30, "ad_size": 5, "item_category": 9, "ad": 2}, 1, []),
    ],
)
def test_single_impressions(run, fields, per_request, expected):
    drafted = run(*logs(fields, per_request), draft=True)
    assert explored(drafted) == expected
    assert fields.keys() - {"user_id"} <= drafted["features"].keys()


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda item, position: {"ref": item, "topic": item[-1]}, ["cards.ref"]),
        (lambda item, position: item, ["cards"]),
        (lambda item, position: {"ref": f"p{position}", "topic": item[-1]}, []),
        (lambda item, position: {"ref": f"p{position}", "sku": item}, ["cards.sku"]),
    ],
)
def test_slates(run, element, expected):
    rng, shown, clicked = random.Random(5), [], []
    for n in range(400):
        cards = [element(f"c{item}", at) for at, item in enumerate(rng.sample(range(50), 4))]
        page = {"product_id": f"v{rng.randrange(30)}", "cards": cards}
        shown.append({"list_id": f"l{n}", "timestamp": T + n * 7000} | page)
        if rng.random() < 0.5:
            card = rng.choice(cards)
            ref = card["ref"] if isinstance(card, dict) else card
            clicked.append({"list_id": f"l{n}", "ref": ref, "timestamp": T + n * 7000 + 9000})
    drafted = run(shown, clicked, draft=True)
    assert drafted["impressions"]["each"] == "cards"
    assert explored(drafted) == expected


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("features.campaign={explore: true}", ["campaign"]), ("features.ad_id=category", [])],
)
def test_what_the_user_wrote_stands(run, entry, expected):
    drafted = run(*logs({"ad_id": 30, "campaign": 8}), "features.*=category", entry, draft=True)
    assert explored(drafted) == expected
