"""A dot product must give what its value gives as a number, wherever events are read."""

import json
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import stream_ftrl
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.join.workers.trimming import Trimmer
from stream_ftrl.tables.layout import table_events
from tests.events.reference import hasher, records, spec_of

DOT = {"kind": "dot", "of": ["user.vector", "item.vector"]}
FEATURES = {"*": "category", "match": DOT}
RANDOM = np.random.default_rng(0)
PAIRS = [RANDOM.normal(0, 10.0 ** (n % 5 - 2), (2, 1 + n)).tolist() for n in range(40)]


def product(left, right):
    total = 0.0
    for ours, theirs in zip(left, right, strict=True):
        total += float(np.float32(ours)) * float(np.float32(theirs))
    return total


def event(left, right, **others):
    return {"features": {"user": {"vector": left}, "item": {"vector": right}, **others}}


def listed(hashed):
    features, parse_errors = hashed
    return [column.tolist() for column in (*features, parse_errors)]


def beforehand(pairs, features=None, **others):
    events = [{"features": {"match": product(*pair), **others}} for pair in pairs]
    return listed(hasher(features or {"match": "number"}).hash(records(*events).values))


@pytest.mark.parametrize(
    "options", [{}, {"transform": "none"}, {"transform": "log"}, {"buckets": [-1, 0, 1]}]
)
def test_it_is_read_as_a_number_and_its_arrays_are_no_categories(options):
    rest = {"*": "category", "pair": {"kind": "cross", "of": ["a", "b"]}}
    events = records(*(event(*pair, a=1, b=2) for pair in PAIRS)).values
    wanted = beforehand(PAIRS, rest | {"match": {"kind": "number"} | options}, a=1, b=2)
    stream = StreamHasher(spec_of(rest | {"match": DOT | options}))
    assert listed(stream.hash(events)) == wanted
    for _ in range(3):  # until it knows the layouts
        assert listed(stream.hash_batch(events)) == wanted


def test_a_field_with_the_dots_name_is_not_read():
    events = records(*(event(*pair, match=3) for pair in PAIRS)).values
    assert listed(hasher(FEATURES).hash(events)) == beforehand(PAIRS)


@pytest.mark.parametrize("vector", [None, [], [1, None], [math.nan, 1]])
def test_without_a_whole_vector_there_is_no_feature(vector):
    features, parse_errors = hasher(FEATURES).hash(records(event([1, 2], vector)).values)
    assert (len(features.keys), parse_errors[0]) == (0, ParseError.NONE)


@pytest.mark.parametrize(
    ("vector", "parse_error", "detail"),
    [
        (
            [1, 2, 3],
            ParseError.UNEQUAL_ARRAYS,
            "'match': 'features.user.vector' is a list of 2, and ",
        ),
        ([1, "x"], ParseError.BAD_FEATURE, "'features.item.vector' is a list of 2"),
        ([1, [2]], ParseError.BAD_FEATURE, "'match'"),
        ([1, True], ParseError.BAD_FEATURE, "'match'"),
        (7, ParseError.BAD_FEATURE, "'features.item.vector' is a number"),
        ({"a": 1}, ParseError.BAD_FEATURE, "'features.item.vector' is an object"),
        ([0, 1e300], ParseError.BAD_NUMBER, "'match'"),
        ([0, 9e14], ParseError.BAD_NUMBER, "'match'"),
    ],
)
def test_a_parse_error_names_the_field(vector, parse_error, detail):
    values = records(event([1, 2], vector)).values
    assert hasher(FEATURES).hash(values)[1][0] == parse_error
    assert detail in explain_parse_error(parse_error, values.item(0), spec_of(FEATURES))


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({"match": DOT | {"of": ["a"]}}, "two arrays"),
        ({"*": DOT}, "cannot be a dot"),
        ({"match": DOT, "user.vector": "list"}, "user.vector"),
        ({"match": DOT, "x": {"kind": "cross", "of": ["a", "user.vector"]}}, "user.vector"),
        ({"match": DOT | {"buckets": [0]}, "x": {"kind": "cross", "of": ["a", "match"]}}, "match"),
        ({"match": DOT | {"of": ["a", "items[*].x"]}}, "one array"),
    ],
)
def test_settings_that_cannot_work_are_refused(features, cause):
    with pytest.raises(SettingsError, match=cause):
        spec_of(features)


def test_trimming_keeps_the_arrays():
    events = records(*(event(*pair, other="x" * 99) for pair in PAIRS)).values
    trimmed = Trimmer(build_settings({"name": "t", "features": {"match": DOT}})).trim(events)
    assert listed(hasher({"match": DOT}).hash(trimmed)) == beforehand(PAIRS)
    assert b"other" not in trimmed.item(0)


def hashed_table(table):
    return listed(hasher(FEATURES).hash(table_events(table, spec_of(FEATURES))))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_list_columns(make):
    columns = dict(zip(DOT["of"], map(list, zip(*PAIRS, strict=True)), strict=True))
    assert hashed_table(make(columns)) == beforehand(PAIRS)


@pytest.mark.parametrize("text", ["[0.5, -2.0]", "[ 5.e-01\n -2. ]", "{.5,-2}"])
def test_a_list_as_text_in_csv(text, tmp_path):
    (path := tmp_path / "t.csv").write_text(f'user.vector,item.vector\n"{text}","[3,1]"\n')
    assert hashed_table(path) == beforehand([([0.5, -2], [3, 1])])


@pytest.fixture(scope="module")
def fitted():
    """On simulated embeddings: from the arrays, from their product, and from neither."""
    random = np.random.default_rng(1)
    users, items = random.normal(0, 0.6, (2, 8000, 16))
    match = (users * items).sum(axis=1)
    clicks = random.random(len(match)) < 1 / (1 + np.exp(1.5 - match))
    shared = {"click": clicks, "site": random.integers(0, 5, len(match))}
    arrays = {"user.vector": users.tolist(), "item.vector": items.tolist()}
    cases = [(FEATURES, arrays), ({"*": "category", "match": "number"}, {"match": match})]
    return [
        stream_ftrl.fit({"name": "t", "features": fields}, pa.table(shared | own), label="click")
        for fields, own in [*cases, ({"*": "category"}, {})]
    ]


def test_planted_embeddings_are_learnt_as_well_as_their_product(fitted):
    dot, computed, neither = (result.report["log_loss"] for result in fitted)
    assert dot == pytest.approx(computed, rel=0.01)
    assert dot < 0.9 * neither


def test_rank_needs_no_merging_and_is_predict(fitted):
    scorer, (user, *items) = fitted[0].scorer, RANDOM.normal(0, 0.6, (6, 16)).tolist()
    context = {"features": {"site": 1, "user": {"vector": user}}}
    candidates = [{"features": {"item": {"vector": item}}} for item in items]
    values, no_slate = records(context, *candidates).values, np.frombuffer(b"", np.uint8)
    assert not hasher(FEATURES).hash_apart(Scanned.of(values), no_slate)[1].any()
    bad = [{"features": {"item": {"vector": [1]}}}, {"features": {"item": {"vectr": user}}}]
    ranking = scorer.rank(context, [event(items[0], items[1]), *bad, *candidates])
    pairs = [(items[0], items[1]), *((user, item) for item in items)]
    wanted = [scorer.predict(event(*pair, site=1)) for pair in pairs]
    assert np.delete(ranking, [1, 2]).tolist() == pytest.approx(wanted)
    assert "differ in length ('match'" in ranking.errors[1]
    assert "item.vectr" in ranking.errors[2]


def test_explain_shows_one_field(fitted):
    assert set(fitted[0].scorer.explain(event(*PAIRS[15], site=1))["fields"]) == {"match", "site"}


def test_each_item_of_a_slate_has_its_own_product():
    shape = {"each": "item", "features": "$", "id": ["impression_id", "item.$position"]}
    settings = {"name": "t", "features": {"match": DOT}, "impressions": shape}
    settings["clicks"] = {"id": ["impression_id", "place"]}
    rows = {"user.vector": [[1, 0]] * 200, "item.vector": [[n % 2, 1] for n in range(200)]}
    table = pa.table(rows | {"click": [n % 4 == 1 or n % 10 == 0 for n in range(200)]})
    scorer = stream_ftrl.fit(settings, table, label="click").scorer
    slate = {"user": {"vector": [1, 0]}, "item": [{"vector": [1, 1]}, {"vector": [0, 1]}]}
    ranking = scorer.rank(json.dumps(slate))
    assert ranking.tolist() == pytest.approx(scorer.predict_batch(table.take([1, 0])).tolist())
    assert ranking[0] > ranking[1]
