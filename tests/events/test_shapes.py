"""Filters, slates, paths into arrays and times, each against plain Python."""

import json
import math
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from stream_ftrl.batches import FILTERED, Blobs
from stream_ftrl.config.events import ClickSettings, ImpressionSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import MAX_ITEMS, ParseError
from tests.events.reference import as_bytes, hasher, key, records
from tests.events.times import NOW

MOMENT = 1_700_000_000_000
BASE = {"impression_id": 1, "timestamp": MOMENT}


@pytest.mark.parametrize(
    ("where", "passing"),
    [
        ({"a": "x"}, ["x", ["y", "x"]]),
        ({"a": 7}, [7, 7.0, "7"]),
        ({"a": "7.0"}, [7, 7.0, "7"]),
        ({"a": [True, "y"]}, [True, "y", ["y", "x"]]),
        ({"a": {"not": ["x", 7]}}, ["y", True, None, "absent", {"b": "x"}]),
        ({"a": "x", "impression_id": 2}, []),
    ],
)
def test_where_compares_as_categories_do(where, passing):
    values = ["x", "y", 7, 7.0, "7", True, ["y", "x"], None, "absent", {"b": "x"}]
    events = [BASE if value == "absent" else BASE | {"a": value} for value in values]
    parse_errors = (
        Decoder(ClickSettings(where=where)).decode(records(*events), NOW).parse_errors.tolist()
    )
    assert parse_errors == [0 if repr(v) in map(repr, passing) else FILTERED for v in values]


def test_what_is_filtered_needs_no_id_time_or_slate():
    decoder = Decoder(ImpressionSettings(where={"type": "view"}, each="items"))
    batch = records({"type": "page"}, b"", {"type": "view", "items": []}, {"type": "view"}, b"{")
    assert decoder.decode(batch, NOW).parse_errors.tolist() == [FILTERED] * 3 + [
        ParseError.MISSING_ITEMS,
        ParseError.NOT_JSON,
    ]


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_slate_gives_the_records_and_events_of_its_flattened_twin(seed, numbered):
    rng, slates, twins = random.Random(seed), [], []
    for request in range(200):
        items = [
            rng.choice([{"sku": n, "é": [n]}, {"sku": f'"{n}'}, {}, n, "x"])
            for n in range(rng.randrange(1, 9))
        ]
        slates.append(
            {"request_id": request, "list": {"items": items, "z": 1}, "timestamp": MOMENT}
        )
        for position, item in enumerate(items):
            inner = {"items": item}
            if numbered and isinstance(item, dict):
                inner["items"] = item | {"$position": position}
            elif numbered:
                inner["items.$position"] = position
            twins.append(slates[-1] | {"list": inner | {"z": 1}})
    shape = {"id": ["request_id", "list.items.$position" if numbered else "list.items.sku"]}
    texts = [json.dumps(slate, indent=rng.choice([None, 1])).encode() for slate in slates]
    split, events = Decoder(ImpressionSettings(each="list.items", **shape)).split(
        records(*texts), NOW
    )
    assert [json.loads(split.values.item(row)) for row in range(split.size)] == twins
    assert split.offsets.tolist() == [twin["request_id"] for twin in twins]
    flat = Decoder(ImpressionSettings(**shape)).decode(records(*twins), NOW)
    assert all((ours == theirs).all() for ours, theirs in zip(events[:4], flat[:4], strict=True))


def test_a_slate_has_a_stated_limit():
    slates = [BASE | {"items": [0] * size} for size in (MAX_ITEMS, MAX_ITEMS + 1)]
    slates.append(slates[0] | {"context": "x" * 20_000})
    parse_errors = (
        Decoder(ImpressionSettings(each="items")).decode(records(*slates), NOW).parse_errors
    )
    assert parse_errors.tolist() == [0] * MAX_ITEMS + [ParseError.TOO_MANY_ITEMS] * 2


def test_the_parts_of_an_id_are_matched_one_by_one():
    pairs = [("a", "bc"), ("ab", "c"), ("bc", "a"), (7, "x"), ("7", "x"), ("a", None)]
    events = Decoder(ClickSettings(id=["p", "q"])).decode(
        records(*(BASE | {"p": p, "q": q} for p, q in pairs)), NOW
    )
    assert len(set(events.ids[:5].tolist())) == 4
    assert events.parse_errors.tolist() == [0] * 5 + [ParseError.BAD_ID]


EVENT = {
    "imp": [{"banner": {"w": 300}, "tag": "p"}, {"tag": "q", "bid": 2}, {"tag": "p"}, {}],
    "params": [{"key": "a", "value": {"s": "x"}}, {"key": "b.c/1", "value": {"s": ["y", "z"]}}],
    "text": " p| q q||p|",
    "utm[source]": "literal",
    "by_year": {"2024": "member"},
}


@pytest.mark.parametrize(
    ("name", "rule", "values"),
    [
        ("imp.0.banner.w", "category", [300]),
        ("imp[0].banner.w", "category", [300]),
        ("imp[1].banner.w", "category", []),
        ("imp.9.tag", "category", []),
        ("imp[*].tag", "list", ["p", "q"]),
        ("imp.*.tag", {"kind": "list", "max_items": 1}, ["p"]),
        ("imp[bid=2].tag", "category", ["q"]),
        ("params[key=a].value.s", "category", ["x"]),
        ("params[key=b.c/1].value.s", "list", ["y", "z"]),
        ("params[key=b.c/1].value.s[1]", "category", ["z"]),
        ("params[key=none].value.s", "category", []),
        ("text", {"kind": "list", "separator": "|"}, ["p", "q q"]),
        ("utm[source]", "category", ["literal"]),
        ("by_year.2024", "category", ["member"]),
    ],
)
def test_paths_into_arrays(name, rule, values):
    rows, parse_errors = hasher({name: rule}).hash(Blobs.of([as_bytes({"features": EVENT})]))
    expected = {key(name, value): 1 / math.sqrt(len(values)) for value in values}
    assert not parse_errors
    assert dict(zip(rows.keys.tolist(), rows.values, strict=True)) == pytest.approx(expected)


def test_an_array_that_paths_enter_is_valid_under_the_star_and_can_be_crossed():
    features = {
        "*": "category",
        "imp[1].bid": "number",
        "x": {"kind": "cross", "of": ["imp.0.tag", "a"]},
    }
    rows, parse_errors = hasher(features).hash(
        Blobs.of([as_bytes({"features": {"imp": EVENT["imp"], "a": 1}})])
    )
    assert not parse_errors
    assert rows.values.tolist() == [1] * 8  # five are the number's


@pytest.mark.parametrize("value", ["NaN", '"NaN"', "Infinity", "-Infinity"])
def test_a_number_that_is_none_is_absent_and_costs_no_record(value):
    text = f'{{"unread":NaN,"features":{{"n":{value},"a":1,"c":NaN}}}}'.encode()
    rows, _ = hasher({"n": "number", "*": "category"}).hash(Blobs.of([text, b"\0\0\0\0\7" + text]))
    assert rows.keys.tolist() == [key("a", 1)] * 2


def time_of(value, pattern=None):
    events = Decoder(ClickSettings(time_format=pattern)).decode(
        records(BASE | {"timestamp": value}), NOW
    )
    return ParseError(events.parse_errors[0]) or int(events.times[0])


@pytest.mark.parametrize(
    "text",
    [
        "2023-11-14 22:13:20 UTC",
        "2023-11-14 22:13:20.000 +0000",
        "2023-11-14T23:13:20+01:00[Europe/Paris]",
        "2023-11-14T23:13:20[Europe/Paris]",
        "2023-11-14 17:13:20 -05",
        "20231114T221320Z",
    ],
)
def test_the_times_of_warehouses_and_of_java(text):
    assert time_of(text) == MOMENT


@pytest.mark.parametrize(
    "value",
    [2026010103, "2026010103", 202601010359, "2023-02-29T00:00:00", "2023-01-01T00:00[No/Such]"],
)
def test_a_time_that_would_be_misread_is_refused(value):
    assert time_of(value) == ParseError.BAD_TIME


@pytest.mark.parametrize(
    "pattern", [None, "%Y%m%d%H", "%y%m%d%H%M", "%d/%m/%Y %H:%M:%S.%f%z", "%d %b %Y %I:%M %p"]
)
def test_compiled_times_are_pythons(pattern):
    rng = random.Random(0)
    for _ in range(500):
        zone = timezone(timedelta(minutes=rng.randrange(-720, 720)))
        moment = datetime.fromtimestamp(rng.randrange(10**11, 3 * 10**12) / 1000, zone)
        text = moment.strftime(pattern) if pattern else moment.isoformat()
        parsed = datetime.strptime(text, pattern) if pattern else moment
        expected = round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000)
        assert time_of(int(text) if pattern == "%Y%m%d%H" else text, pattern) == expected


@pytest.mark.parametrize(
    ("parse_error", "event", "detail"),
    [
        (ParseError.MISSING_FEATURES, {"features": "{}"}, "'features' is text of 2 characters"),
        (
            ParseError.BAD_FEATURE,
            {"features": {"a": 1, "imp": [{}]}},
            "'features.imp' is a list of objects",
        ),
        (
            ParseError.BAD_FEATURE,
            {"features": {"n": "many"}},
            "'features.n' is text of 4 characters, and its kind is number",
        ),
        (ParseError.BAD_ID, {"impression_id": {}}, "'impression_id' is an object"),
        (ParseError.MISSING_TIME, {}, "'timestamp' is absent"),
        (ParseError.NOT_JSON, [], "it is a JSON array"),
    ],
)
def test_a_message_names_the_field_and_what_was_found(parse_error, event, detail):
    settings = build_settings({"name": "m", "features": {"*": "category", "n": "number"}})
    assert detail in explain_parse_error(
        parse_error, as_bytes(event), FeatureSpec.of(settings), settings.impressions
    )
