import json
import math
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_ftrl.batches import Blobs
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES, ParseError
from tests.events.reference import as_bytes, categories, cross, hasher, key

RAW = {"kind": "number", "transform": "none"}
ALL = {"*": "category"}


def row(features, event, /, **impressions):
    """{key: value} of one event, or its parse error."""
    rows, [parse_error] = hasher(features, **impressions).hash(Blobs.of([as_bytes(event)]))
    assert len(set(rows.keys)) == len(rows.keys)
    return ParseError(parse_error) or dict(
        zip(rows.keys.tolist(), rows.values.tolist(), strict=True)
    )


numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
scalars = st.none() | st.booleans() | numbers | st.text(max_size=80)
names = st.text(st.characters(codec="utf-8", exclude_characters="."), max_size=40)
members = st.dictionaries(
    names,
    st.recursive(scalars | st.lists(scalars, max_size=5), lambda v: st.dictionaries(names, v)),
)


@settings(max_examples=60)
@given(members, st.booleans(), st.sampled_from([None, 0, 2]))
def test_keys_equal_those_from_pythons_parser_and_xxhash(features, escape, indent):
    text = json.dumps({"a": [{}], "features": features}, ensure_ascii=escape, indent=indent)
    assert row(ALL, text.encode()) == pytest.approx(categories(text))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": "), (" ,", " :")])
def test_plain_members_of_any_length_are_read_whole(separators):
    for length in range(40):
        features = {"n" * size: "v" * length for size in range(40)}
        text = json.dumps({"features": features}, separators=separators)
        assert row(ALL, text.encode()) == categories(text)


@given(
    st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,25})?([eE][-+]?[0-9]{1,2})?", fullmatch=True)
)
def test_any_form_of_a_number_gives_its_key_and_its_value(number):
    text = f'{{"features":{{"x":{number}}}}}'
    assert row(ALL, text.encode()) == categories(text)
    if 1e-30 < abs(float(number)) < 1e14:
        assert row({"x": RAW}, text.encode()) == {key("x"): pytest.approx(float(number))}


@pytest.mark.parametrize("value", ["7", "7.0", '"7"', "70e-1", '"\\u0037"', "[7]"])
def test_seven_is_seven(value):
    assert row(ALL, f'{{"features":{{"x":{value}}}}}'.encode()) == {key("x", "7"): 1}


def test_half_a_surrogate_pair_is_the_replacement_character():
    assert row(ALL, rb'{"features":{"x":"a\ud83d"}}') == {key("x", "a\ufffd"): 1}


def test_each_kind():
    features = {
        "site": "category",
        "user.city": "category",
        "price": RAW,
        "views": {"kind": "number", "transform": "log"},
        "age": {"kind": "number", "buckets": [0.3, 18, 65]},
        "tags": {"kind": "list", "max_items": 2},
        "pair": {"kind": "cross", "of": ["age", "unlisted"]},
        "half": {"kind": "cross", "of": ["site", "absent"]},
    }
    fields = {"site": "a", "user": {"city": "Köln", "mail": "x"}, "price": "-2.5", "views": 9}
    fields |= {"age": 18, "tags": ["p", "p", None, "q", "r"], "unlisted": "u", "clicked": True}
    assert row(features, {"features": fields}) == pytest.approx(
        {
            key("site", "a"): 1,
            key("user.city", "Köln"): 1,
            key("price"): -2.5,
            key("views"): math.log(10),
            key("age", "2"): 1,
            key("tags", "p"): 0.5**0.5,
            key("tags", "q"): 0.5**0.5,
            cross("pair", key("age", "2"), key("unlisted", "u")): 1,
        }
    )


def test_a_cross_takes_nothing_from_the_record_before():
    events = [{"features": {"a": 1, "b": 2}}, {"features": {"a": 1}}]
    rows, _ = hasher({"ab": {"kind": "cross", "of": ["a", "b"]}}).hash(
        Blobs.of([*map(as_bytes, events)])
    )
    assert rows.starts.tolist() == [0, 1, 1]


def test_a_linear_only_field_does_not_interact():
    event = as_bytes({"features": {"position": 1, "ad": 2}})
    rows, _ = hasher({"position": {"linear_only": True}, **ALL}).hash(Blobs.of([event]))
    found = dict(zip(rows.keys.tolist(), rows.interacts.tolist(), strict=True))
    assert found == {key("position", "1"): False, key("ad", "2"): True}


def test_flat_events_leave_out_their_id_their_time_and_what_is_ignored():
    event = {"meta": {"id": 5}, "timestamp": 1, "request_id": 2, "debug": {"a": [{}]}, "ad": 3}
    found = row({"debug": "ignore", **ALL}, event, features="$", id="meta.id")
    assert found == {key("ad", "3"): 1}


def test_a_repeated_member_is_one_feature():
    assert row(ALL, b'{"features":{"a.b":1,"a":{"b":1},"a.b":1}}') == {key("a.b", "1"): 1}


@pytest.mark.parametrize(
    ("text", "parse_error"),
    [
        (b"", ParseError.EMPTY),
        (b"[]", ParseError.NOT_JSON),
        (b'{"features":{"a":1,}}', ParseError.NOT_JSON),
        (b'{"features":{}} x', ParseError.NOT_JSON),
        (b'{"features":{"a":"caf\xe9"}}', ParseError.NOT_UTF8),
        (b'{"features":null}', ParseError.MISSING_FEATURES),
        (b'{"features":{"n":Nan}}', ParseError.NOT_JSON),
        (b'{"features":{"n":-Infinit}}', ParseError.NOT_JSON),
        (b'{"features":{"n":1e30}}', ParseError.BAD_NUMBER),
        (b'{"features":{"n":1e99999999999999999999}}', ParseError.BAD_NUMBER),
        (b'{"features":{"n":"many"}}', ParseError.BAD_FEATURE),
        (b'{"features":{"n":[1]}}', ParseError.BAD_FEATURE),
        (b'{"features":{"a":[[1]]}}', ParseError.BAD_FEATURE),
        (b'{"a":' * (MAX_DEPTH + 1), ParseError.TOO_DEEP),
        (b'{"features":{"a":"%s"}}' % (b"x" * MAX_RECORD_BYTES), ParseError.TOO_LARGE),
        (b'{"features":{"%s":1}}' % (b"x" * 2000), ParseError.TOO_LARGE),
        (
            as_bytes({"features": dict.fromkeys(range(MAX_FEATURES + 1), 1)}),
            ParseError.TOO_MANY_FEATURES,
        ),
    ],
    ids=lambda value: value.name if isinstance(value, ParseError) else "",
)
def test_a_bad_record_gets_its_reason_and_does_not_harm_the_next(text, parse_error):
    rows, parse_errors = hasher({"n": "number", **ALL}).hash(
        Blobs.of([text, b'{"features":{"a":1}}'])
    )
    assert parse_errors.tolist() == [parse_error, ParseError.NONE]
    assert (rows.starts.tolist(), rows.keys.tolist()) == ([0, 1], [key("a", "1")])


def test_the_limit_itself_is_allowed():
    assert len(row(ALL, {"features": dict.fromkeys(range(MAX_FEATURES), 1)})) == MAX_FEATURES


def test_fuzzed_records_stay_in_bounds_and_are_judged_as_pythons_parser_does(tmp_path):
    checked = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    checked["NUMBA_OPT"] = "0"  # compiling takes far longer than the run
    fuzz = [sys.executable, "-m", "tests.events.fuzz", "15000"]
    result = subprocess.run(fuzz, env=checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 1000, "valid, broken and walked records"


def test_wide_events_fit_and_do_not_inflate_the_batches_after_them():
    hashing, narrow = hasher({"*": "category"}), [b'{"features":{"a":1}}'] * 10_000
    wide = json.dumps({"features": {f"f{n}": n for n in range(4000)}}).encode()
    features, _ = hashing.hash(Blobs.of([wide] * 3))
    assert features.starts.tolist() == [0, 4000, 8000, 12_000]
    assert len(set(features.keys.tolist())) == 4000
    assert len(hashing.hash(Blobs.of(narrow))[0].keys.base) < 20 * len(narrow)


def test_a_batch_holds_little_more_memory_than_it_uses():
    hashing = hasher({"*": "category"})
    events = Blobs.of([json.dumps({"features": dict.fromkeys(range(20), "x")}).encode()] * 4000)
    hashing.hash(events)
    keys = hashing.hash(events)[0].keys
    assert len(keys.base) < 1.4 * len(keys)
