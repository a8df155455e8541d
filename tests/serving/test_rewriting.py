"""The rules by which a request is rewritten for a schema, each with its right JSON."""

import json

import pytest
from msgspec import structs

from stream_ftrl import Chooser, Scorer, StreamFtrlError
from stream_ftrl.batches import Blobs
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.schema import SAME_RECORD, Type, default_at
from stream_ftrl.serving.reading.forms import Forms
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.serving.choosing import model

SCHEMA = {
    "": Type(
        "record",
        {"tier": "-", "ad_slots": "[Ad]", "user": "User", "ad_unit": "-", "site": "-"},
        aliases={
            "adSlots": "ad_slots",
            "[rtb.ad_unit]": "ad_unit",
            "ext": SAME_RECORD,
            "ext.ad_unit": "ad_unit",
        },
        defaults={"tier": 0},
    ),
    "[Ad]": Type("array", items="Ad"),
    "Ad": Type("record", {"kind": "Kind", "name": "-"}, defaults={"kind": "TEXT"}),
    "Kind": Type("enum", {"0": "TEXT", "1": "VIDEO"}),
    "User": Type("record", {"is_new": "bool", "age": "-"}, defaults={"is_new": False, "age": 0}),
    "bool": Type("boolean"),
}


def version(schema, field="*", **changes):
    header, weights = model([0.0, 1.0], field=field, path="$", each="ad_slots")
    return Version(structs.replace(header, schema=schema, **changes), SortedWeights.of(weights))


def rewritten(schema, *events, **options):
    given = Scanned.of(Blobs.of([json.dumps(event).encode() for event in events]))
    forms = Forms(version(schema, **options).header)
    texts = forms.rewritten(given, has_candidates=len(events) > 1).events
    return [json.loads(texts.item(row)) for row in range(texts.size)]


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        (Type("null"), [{"@type": "a/b"}], [None]),
        (Type("boolean"), [0, 1.0, 2, "1", -1], [False, True, 2, "1", -1]),
        (Type("enum", {"4": "PHONE"}), [4, "4", 5, "PC"], ["PHONE", "PHONE", 5, "PC"]),
        (Type("float"), [0.10000000149011612, "NaN", 1e39, "x"], [0.1, None, None, "x"]),
        (Type("double"), [0.10000000149011612, "-Infinity"], [0.10000000149011612, None]),
        (Type("base64"), ["YWI=", "w6k=", "/w==", "ab", ""], ["ab", "é", "/w==", "ab", ""]),
        (Type("latin1"), ["ab", "Ã©", "ÿ", "€"], ["ab", "é", "/w==", "€"]),
        (Type("decimal", scale=2), ["\0\x96", "ÿ", "1.50", "5", 3], [1.5, -0.01, 1.5, 0.53, 3]),
        (Type("uuid", scale=16), ["ÿ" * 16], ["ffffffff-ffff-ffff-ffff-ffffffffffff"]),
        (Type("uuid"), ["F" * 32, "ÿ" * 16], ["ffffffff-ffff-ffff-ffff-ffffffffffff", "ÿ" * 16]),
        (Type("duration"), ["\1\0\0\0\2\0\0\0\0\0\0\0", "P1DT123.456S"], ["P32D", "P1DT123.456S"]),
        (Type("date"), [-1, "2024-01-01", 1.5], ["1969-12-31", "2024-01-01", 1.5]),
        (Type("time", scale=3), [1500, 10**19], ["00:00:01.500000", 10**19]),
        (Type("timestamp", scale=6), [10**6], ["1970-01-01T00:00:01Z"]),
        (Type("local-timestamp", scale=3), [1000], ["1970-01-01T00:00:01"]),
        (Type("union", {"int": "-"}), [{"int": 1}, 1, {"a": 1}, None], [1, 1, {"a": 1}, None]),
    ],
)
def test_values(own, given, expected):
    schema = {"": Type("record", {"x": "[x]"}), "[x]": Type("array", items="x"), "x": own}
    assert rewritten(schema, {"x": given}) == [{"x": expected}]


def test_a_whole_event_gets_names_and_defaults_but_no_message_that_it_lacks():
    (event,) = rewritten(SCHEMA, {"adSlots": [{}, {"kind": 1}], "tier": None, "other": 1})
    assert event == {"ad_slots": [{"kind": "TEXT"}, {"kind": "VIDEO"}], "tier": 0, "other": 1}


def test_the_null_of_a_float_is_nan_and_gets_no_default():
    schema = {
        "": Type("record", {"x": "x", "y": "x"}, defaults={"x": 0, "y": 0}),
        "x": Type("float"),
    }
    assert rewritten(schema, {"x": None}) == [{"x": None, "y": 0}]


def test_ext_holds_extensions_and_no_fields():
    (event,) = rewritten(SCHEMA, {"site": "a", "ext": {"site": "b", "ad_unit": "top"}, "tier": 2})
    assert event == {"site": "a", "ad_unit": "top", "tier": 2}


def test_a_default_is_for_what_both_the_context_and_the_candidate_lack():
    candidates = {"adSlots": {}}, {"tier": 3, "user": {"is_new": 1}}, {"user": {"age": None}}
    assert rewritten(SCHEMA, {"user": {"age": 30}}, *candidates) == [
        {"user": {"age": 30}},
        {"ad_slots": {"kind": "TEXT"}, "tier": 0, "user": {"is_new": False}},
        {"tier": 3, "user": {"is_new": True}},
        {"tier": 0, "user": {"age": 0, "is_new": False}},
    ]


def test_a_position_that_is_filled_in_has_no_default():
    assert default_at(SCHEMA, "ad_slots[0].kind") == "TEXT"
    events = rewritten(SCHEMA, {"ad_slots": [{}]}, first_places={"ad_slots.kind": 1})
    assert events == [{"ad_slots": [{}], "tier": 0}]


def test_defaults_do_not_hide_a_candidate_of_another_kind():
    scorer = Scorer(version(SCHEMA, field="tier"))
    ranking = scorer.rank({"site": "a"}, [{"Tier": 1}, {"name": "x"}, {"tier": 1}])
    assert list(ranking.errors) == [0]
    assert ranking[1:].tolist() == pytest.approx([0.1192, 0.2689], abs=1e-4)


def test_what_has_only_defaults_may_be_empty():
    ad = Type("record", {"kind": "-"}, defaults={"kind": 1})
    scorer = Scorer(version(SCHEMA | {"Ad": ad}, field="ad_slots.kind"))
    choice = Chooser({"m": scorer}, "bid * m").choose({}, [{"bid": 9}, {"bid": 1, "kind": 0}])
    assert choice.scores.tolist() == pytest.approx([9 * 0.2689, 0.1192], abs=1e-3)
    assert scorer.rank({"site": "a"}, [{}, {"kind": 0}]).tolist() == pytest.approx(
        [0.2689, 0.1192], abs=1e-4
    )


def test_a_flat_context_may_hold_only_a_message_of_defaults():
    schema = SCHEMA | {"": Type("record", {"features": "all"}), "all": SCHEMA[""]}
    header, weights = model([1.0], field="user.age")
    scorer = Scorer(Version(structs.replace(header, schema=schema), SortedWeights.of(weights)))
    assert scorer.rank({"user": {}}, [{"site": "a"}])[0] == pytest.approx(0.2689, abs=1e-4)


def test_a_formula_has_the_names_of_the_schema():
    ad = Type("record", {"kind": "-", "bid_price": "-"}, aliases={"bidPrice": "bid_price"})
    scorer = Scorer(version(SCHEMA | {"Ad": ad}, field="ad_slots.kind"))
    chooser = Chooser({"click": scorer}, "ad_slots.bid_price * click")
    ads = [{"kind": 1, "bidPrice": 1}, {"kind": 0, "bidPrice": 9}, {"kind": 0}]
    for choice in (chooser.choose({"site": "a"}, ads), chooser.choose({"adSlots": ads})):
        assert choice.scores[:2].tolist() == pytest.approx([0.2689, 9 * 0.1192], abs=1e-3)
        assert list(choice.errors) == [2]


def test_defaults_cannot_grow_a_request_without_bound():
    wide = {f"field_{n}": 0 for n in range(1000)}
    scorer = Scorer(
        version(SCHEMA | {"Ad": Type("record", dict.fromkeys(wide, "-"), defaults=wide)})
    )
    with pytest.raises(StreamFtrlError, match="bytes"):
        scorer.predict({"user": {}, "ad_slots": [{}] * 900})
    with pytest.raises(StreamFtrlError, match="candidates are too large"):
        scorer.rank({}, [{"ad_slots": [{}] * 20}] * 2000)
