"""Writes the recipes' simulated samples: `python -m tests.tools.check.samples`.

In each, an item's topic decides its chance of a click, and nothing else does.
"""

import gzip
import json
import random
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

RECIPES = Path(__file__).parents[3] / "config/recipes"
START = 1_767_225_600_000
CHANCES = {"sport": 0.7, "travel": 0.04, "finance": 0.04, "garden": 0.04}
TOPICS = list(CHANCES)


class Item(NamedTuple):
    number: int
    topic: str
    price: float
    clicked_at: int | None
    confirmed: bool = True


class View(NamedTuple):
    number: int
    id: str
    time: int
    user: str
    device: str
    country: str
    items: list[Item]

    @property
    def clicks(self):
        return [(position, item) for position, item in enumerate(self.items) if item.clicked_at]


def views(rng, count, slate):
    for number in range(count):
        time, items = START + number * 3_600_000 // count + rng.randrange(1000), []
        for item in rng.sample(range(24), rng.randint(2, slate) if slate > 1 else 1):
            topic = TOPICS[item % 4]
            click = time + rng.randrange(2000, 50_000) if rng.random() < CHANCES[topic] else None
            items.append(Item(item, topic, round(1.3**item + 0.49, 2), click))
        context = rng.choice(["mobile", "desktop"]), rng.choice(["DE", "FR", "US"])
        yield View(number, token(rng), time, f"u{rng.randrange(150)}", *context, items)


def partly_confirmed(rng, view, shares):
    """`shares` has the chance of a confirmation at each position. Without one there is no click."""
    items = [
        item if rng.random() < share else item._replace(clicked_at=None, confirmed=False)
        for item, share in zip(view.items, shares, strict=False)
    ]
    return view._replace(items=items)


def token(rng):
    return f"x{rng.getrandbits(32):08x}"


def iso(time):
    return f"{datetime.fromtimestamp(time // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{time % 1000:03}Z"


def feed_slates(rng, view):
    items = [
        {"post_id": f"p{i.number}", "topic": i.topic, "score": round(rng.random(), 2)}
        for i in view.items
    ]
    viewer = {"id": view.user, "device": view.device, "country": view.country}
    viewer["interests"] = "|".join(rng.sample(TOPICS, rng.randint(1, 3)))
    slate = {"feed_id": view.id, "served_at": iso(view.time), "viewer": viewer, "items": items}
    yield "impressions", view.time, slate | {"surface": "home"}
    for _, item in view.clicks:
        click = {"feed": view.id, "post": f"p{item.number}", "viewer": {"id": view.user}}
        yield "clicks", item.clicked_at, click | {"clicked_at": iso(item.clicked_at)}


def openrtb(rng, view):
    imp = [
        {
            "id": str(position + 1),
            "tagid": f"{item.topic}-{item.number // 12}",
            "banner": {"w": 300, "h": rng.choice([250, 600]), "pos": rng.choice([1, 3])},
            "bidfloor": round(rng.uniform(0.1, 2), 1),
            "bidfloorcur": "USD",
        }
        for position, item in enumerate(view.items)
    ]
    site = {"domain": rng.choice(["a.example", "b.example"]), "cat": [f"IAB{rng.randint(1, 4)}"]}
    device = {"devicetype": 4 if view.device == "mobile" else 2, "ip": f"192.0.2.{view.user[1:]}"}
    device["geo"] = {"country": {"DE": "DEU", "FR": "FRA", "US": "USA"}[view.country]}
    request = {"id": view.id, "imp": imp, "site": site, "device": device, "user": {"id": view.user}}
    yield "impressions", view.time, request | {"at": 1, "tmax": 120, "ext": {"ts": view.time}}
    for position, item in view.clicks:
        click = {"auction_id": view.id, "auction_imp_id": str(position + 1), "ts": item.clicked_at}
        yield "clicks", item.clicked_at, click


def feed_viewability(rng, view):
    yield from feed_slates(rng, view)
    for position, item in enumerate(view.items):
        if item.confirmed:
            time = view.time + 250 * position + rng.randrange(100, 700)
            yield "seen", time, {"feed": view.id, "post": f"p{item.number}", "seen_at": iso(time)}


def openrtb_wins(rng, view):
    yield from openrtb(rng, view)
    for position, item in enumerate(view.items):
        if item.confirmed:
            time = view.time + rng.randrange(150, 1900)
            win = {"auction_id": view.id, "auction_imp_id": str(position + 1), "ts": time}
            yield "wins", time, win | {"auction_price": round(rng.uniform(2, 5), 2)}


def purchases(rng, view):
    """The click is the confirmation here, and the purchase is the label."""
    (item,) = view.items
    clicked_at = view.time + rng.randrange(1000, 20_000) if item.confirmed else None
    click_id, clicked = token(rng), item._replace(clicked_at=clicked_at)
    for file, time, event in snowplow(rng, view._replace(items=[clicked])):
        if event["event_name"] == "ad_click":
            event["unstruct_event_com_snowplowanalytics_snowplow_ad_click_1"]["clickId"] = click_id
        yield file, time, event
    if item.clicked_at:
        time = item.clicked_at + clicked_at - view.time
        order = {"order_id": token(rng), "click_id": click_id, "total": item.price}
        yield "orders", time, order | {"created_at": iso(time)}


def segment(rng, view):
    def call(time, kind, **fields):
        page = {"path": "/" if view.device == "mobile" else "/sale"}
        context = {"locale": f"en-{view.country}", "page": page}
        context["library"] = {"name": "analytics.js", "version": "4.1.0"}
        common = {"messageId": token(rng), "anonymousId": view.user, "context": context}
        times = {"timestamp": iso(time), "receivedAt": iso(time + 300), "sentAt": iso(time + 100)}
        return "events", time, {"type": kind, **fields, **common, **times}

    (item,) = view.items
    shown = {"impression_id": view.id, "promotion_id": f"promo{item.number}", "name": item.topic}
    shown["position"] = rng.choice(["top", "side"])
    if view.number % 9 == 0:
        yield call(view.time - 900, "page", name="Home", properties={"path": "/"})
    yield call(view.time, "track", event="Promotion Viewed", properties=shown)
    if time := item.clicked_at:
        yield call(time, "track", event="Promotion Clicked", properties=shown)
        if view.number % 5 == 0:
            yield call(
                time + 9000, "track", event="Product Added", properties={"price": item.price}
            )


def snowplow(rng, view):
    def event(time, name, fields=None):
        atomic = {"app_id": "shop", "platform": "web", "event_id": token(rng), "event_name": name}
        atomic |= {"event": "unstruct" if fields else name, "domain_userid": view.user}
        atomic |= {"collector_tstamp": iso(time + 200), "derived_tstamp": iso(time)}
        atomic |= {"geo_country": view.country}
        device = "Phone" if view.device == "mobile" else "Desktop"
        atomic["contexts_nl_basjes_yauaa_context_1"] = [{"deviceClass": device}]
        own = {f"unstruct_event_com_snowplowanalytics_snowplow_{name}_1": fields} if fields else {}
        return "events", time, atomic | own

    (item,) = view.items
    ad = {"impressionId": view.id, "bannerId": str(item.number), "campaignId": item.topic}
    ad |= {"zoneId": rng.choice("789"), "costModel": "cpm", "cost": item.price}
    if view.number % 7 == 0:
        yield event(view.time - 900, "page_view")
    if view.number % 40 == 0:
        yield event(view.time + 5000, "link_click", {"targetUrl": "https://shop.example/help"})
    yield event(view.time, "ad_impression", ad)
    if time := item.clicked_at:
        yield event(time, "ad_click", ad | {"targetUrl": "https://shop.example/"})


def ga4(rng, view):
    def event(time, name, positions=(), **parameters):
        parameters |= {"ga_session_id": START // 1000 + int(view.user[1:])}
        pairs = [
            {"key": key, "value": {"int_value" if isinstance(v, int) else "string_value": v}}
            for key, v in parameters.items()
        ]
        items = [
            {"item_id": f"sku{item.number}", "item_category": item.topic, "price": item.price}
            | {"item_list_index": str(position)}
            for position, item in positions
        ]
        row = {"event_date": "20260101", "event_timestamp": time * 1000, "event_name": name}
        row |= {"event_params": pairs, "user_pseudo_id": view.user, "platform": "WEB"}
        row |= {"user_first_touch_timestamp": (START - 10**7 * int(view.user[1:])) * 1000}
        row |= {"device": {"category": view.device}, "geo": {"country": view.country}}
        return "events", time, row | {"items": items}

    page = {"page_location": f"https://shop.example/{rng.choice(['new', 'sale'])}"}
    if view.number % 3 == 0:
        yield event(view.time - 900, "page_view", **page)
    yield event(view.time, "view_item_list", enumerate(view.items), list_view_id=view.id, **page)
    for click in view.clicks:
        yield event(click[1].clicked_at, "select_item", [click], list_view_id=view.id, **page)
        if view.number % 4 == 0:
            yield event(click[1].clicked_at + 800, "view_item", [click], **page)


def cloudevents(rng, view):
    def event(time, kind, data):
        head = {"specversion": "1.0", "id": token(rng), "source": "/ads", "subject": view.id}
        head |= {"type": f"com.example.ad.{kind}", "time": iso(time)}
        return "events", time, head | {"datacontenttype": "application/json", "data": data}

    (item,) = view.items
    data = {"ad": item.number, "topic": item.topic, "device": view.device}
    yield event(view.time, "shown", data | {"visitor_age": rng.randint(18, 70)})
    if time := item.clicked_at:
        yield event(time, "clicked", {"button": "primary"})
    elif view.number % 10 == 0:
        yield event(view.time + 4000, "dismissed", {"reason": "not relevant"})


def debezium(rng, view):
    def change(table, time, op, row):
        source = {"connector": "postgresql", "name": "ads", "db": "ads", "schema": "public"}
        source |= {"table": table, "ts_ms": time + 5, "lsn": time - START + 10**7}
        envelope = {"before": None, "after": row, "source": source, "op": op, "ts_ms": time + 250}
        return table, time, envelope

    (item,) = view.items
    row = {"id": view.number + 1, "ad_id": item.number, "topic": item.topic, "device": view.device}
    row |= {"billed": False, "created_at": view.time * 1000}
    yield change("impressions", view.time, "c", row)
    if view.number % 6 == 0:
        yield change("impressions", view.time + 70_000, "u", row | {"billed": True})
    if time := item.clicked_at:
        # Both tables count their rows from 1, so their own ids match by chance.
        click = {"id": None, "impression_id": row["id"], "created_at": time * 1000}
        yield change("clicks", time, "c", click)


SHAPES = {
    "feed-slates": (feed_slates, 500, 6),
    "openrtb": (openrtb, 600, 3),
    "segment": (segment, 900, 1),
    "snowplow": (snowplow, 900, 1),
    "ga4": (ga4, 450, 5),
    "cloudevents": (cloudevents, 1000, 1),
    "debezium": (debezium, 1000, 1),
    "feed-viewability": (feed_viewability, 700, 6),
    "openrtb-wins": (openrtb_wins, 1100, 3),
    "purchases": (purchases, 1000, 1),
}
# The chance of a confirmation at each position, and the files of impressions, only_if and clicks.
FUNNELS = {
    "feed-viewability": ((0.95, 0.7, 0.5, 0.35, 0.25, 0.2), ("impressions", "seen", "clicks")),
    "openrtb-wins": ((0.35, 0.35, 0.35), ("impressions", "wins", "clicks")),
    "purchases": ((0.6,), ("events", "events", "orders")),
}


def simulate(name):
    """The content of each file, and how many impressions are clicked and not clicked."""
    (shape, count, slate), rng, files = SHAPES[name], random.Random(name), {}
    shown = list(views(rng, count, slate))
    if name in FUNNELS:
        shown = [partly_confirmed(rng, view, FUNNELS[name][0]) for view in shown]
    for file, _, event in sorted((e for v in shown for e in shape(rng, v)), key=lambda e: e[1]):
        lines = files.setdefault(f"{file}.jsonl.gz", [])
        if "after" in event and event["after"]["id"] is None:
            event["after"]["id"] = len(lines) + 1
        lines.append(json.dumps(event, separators=(",", ":")) + "\n")
    positive = sum(len(view.clicks) for view in shown)
    negative = sum(item.confirmed for view in shown for item in view.items) - positive
    return {file: "".join(lines).encode() for file, lines in files.items()}, positive, negative


if __name__ == "__main__":
    for recipe in SHAPES:
        for file, content in simulate(recipe)[0].items():
            (RECIPES / recipe / file).write_bytes(gzip.compress(content, mtime=0))
