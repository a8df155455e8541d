"""Frames and Python's values give the keys of live JSON events. The data is simulated."""

import json
import subprocess
import sys
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_ftrl import Chooser, StreamFtrlError, fit
from stream_ftrl.serving.reading.requests import without_nan
from stream_ftrl.sources.objects import to_blobs, to_json

SIZE = 60
CLICKS = (np.random.default_rng(0).random(SIZE) < np.tile([0.8, 0.2, 0.5], SIZE // 3)).tolist()
ID = UUID(int=2**100 + 7)
PLAIN = {"site": "category", "ad": "category"}
CONTEXT = {"features": {"site": "news"}}


def settings(features, /, **impressions):
    model = {"memory_budget": "64MiB"}
    return {"name": "m", "features": features, "model": model, "impressions": impressions}


def digest(table, features=None):
    result = fit(settings(features or {"x": "category"}), table, label="click")
    return result.report["model_digest"]


def repeated(values):
    return list(values) * (SIZE // 3)


@pytest.fixture
def live(tmp_path):
    """The digest of the same rows as JSON Lines."""

    def of(values, name="x", features=None):
        rows = zip(repeated(values), CLICKS, strict=True)
        lines = (json.dumps({name: value, "click": click}) + "\n" for value, click in rows)
        (tmp_path / "same.jsonl").write_text("".join(lines))
        return digest(tmp_path / "same.jsonl", features)

    return of


def column(values, dtype=object, name="x"):
    frame = pd.DataFrame({name: pd.Series(repeated(values), dtype=dtype), "click": CLICKS})
    return frame.set_axis(pd.Index(repeated("abc"), name="row"))


def ads():
    ad, site = repeated("xyz"), ["news", "shop"] * (SIZE // 2)
    return pd.DataFrame({"site": site, "ad": ad, "click": CLICKS})


@pytest.fixture(scope="module")
def scorer():
    return fit(settings(PLAIN), ads(), label="click").scorer


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([np.float32(4.3), np.float16(4.3), np.float64(4.3), np.int8(4)], "[4.3,4.3,4.3,4]"),
        ([np.array([4.3, 0, np.nan], t)[::2] for t in ("f2", "f4")], "[[4.3,null],[4.3,null]]"),
        (
            [pd.NA, pd.NaT, np.nan, np.datetime64("NaT", "ns"), Decimal("NaN")],
            f"[{'null,' * 4}null]",
        ),
        ([b"Lyon", np.bytes_(b"a"), Decimal("1.50"), ID], f'["Lyon","a",1.50,"{ID}"]'),
        ([{"b", "a"}, (1, True), np.array(["a"])], '[["a","b"],[1,true],["a"]]'),
        ([date(2026, 3, 1), np.datetime64("2026-03-01")], '["2026-03-01","2026-03-01"]'),
        (
            [pd.Timestamp("2026-03-01 08:00"), np.datetime64("2026-03-01T08", "ns")],
            '["2026-03-01T08:00:00","2026-03-01T08:00:00"]',
        ),
        ({np.int64(7): 2**70, True: 1, b"a": 2}, f'{{"7":{2**70},"true":1,"a":2}}'),
    ],
)
def test_values_as_json(value, text):
    assert to_json(value).decode() == text


@pytest.mark.parametrize(
    ("value", "same"),
    [
        (b"Lyon", "Lyon"),
        (Decimal("1.50"), 1.5),
        (set("dcba"), list("abcd")),
        (np.array([b"Lyon"]), ["Lyon"]),
        (np.array([b"Lyon", None]), ["Lyon", None]),
        ({b"Lyon": 1}, {"Lyon": 1}),
        (make_dataclass("Place", ["town", "_cache"])(b"Lyon", 1), {"town": "Lyon"}),
        (Enum("Town", {"LYON": b"Lyon"}).LYON, "Lyon"),
    ],
)
def test_a_value_is_read_alike_among_plain_ones(value, same):
    event, expected = ({"ad": 1, "features": {"x": [each]}} for each in (value, same))
    assert json.loads(to_json(event)) == json.loads(to_blobs([{}, event]).item(1)) == expected


def test_a_vector_of_float32_gains_no_digits():
    vector = np.random.default_rng(0).integers(2**32, size=5000, dtype="u4").view("f4")
    shortest = [float(str(each)) if np.isfinite(each) else None for each in vector]
    assert json.loads(to_json(vector)) == shortest
    assert json.loads(to_json(vector.reshape(2, -1))) == [shortest[:2500], shortest[2500:]]
    assert to_json(vector[:0]) == b"[]"


def test_events_written_in_one_call_are_told_apart():
    events = [{"a": "x\n,"}, {}, {"b": [b"\n"]}]
    blobs = to_blobs(events)
    assert [json.loads(blobs.item(n)) for n in range(3)] == [*events[:2], {"b": ["\n"]}]


@pytest.mark.parametrize(
    ("values", "dtype", "same"),
    [
        ([True, False, "unknown"], object, [True, False, "unknown"]),
        ([b"a", Decimal("1.50"), pd.NA], object, ["a", 1.5, None]),
        ([{"b", "a"}, ("c",), np.array([4.3], "f4")], object, [["a", "b"], ["c"], [4.3]]),
        ([2**70, 2**70 + 1, np.nan], object, [2**70, 2**70 + 1, None]),
        (["a", pd.NaT, np.nan], object, ["a", None, None]),
        ([4.3, 0.1, None], "float16", [4.3, 0.1, None]),
        ([4.3, 0.1, None], "Float32", [4.3, 0.1, None]),
        ([2**60, 2**60 + 1, None], "Int64", [2**60, 2**60 + 1, None]),
        ([True, False, None], "category", [True, False, None]),
        (["a", "b", None], "category", ["a", "b", None]),
        ([1, 0, 2], "Sparse[int]", [1, 0, 2]),
        ([4.3, 0.1, None], "Sparse[float32]", [4.3, 0.1, None]),
        ([1_500_000_000, 2_000_000_000, None], "timedelta64[ns]", ["PT1.5S", "PT2S", None]),
        ([["a", "b"], np.array(["c"], object), None], object, [["a", "b"], ["c"], None]),
        ([["a"], [1.5, 2], np.array([3])], object, [["a"], [1.5, 2], [3]]),
        ([4.3, 0.1, None], "float32[pyarrow]", [4.3, 0.1, None]),
    ],
)
def test_a_column_of_pandas(live, values, dtype, same):
    assert digest(column(values, dtype)) == live(same)


def test_narrow_and_wide_numbers(live, tmp_path):
    halves, expected = np.array(repeated([4.3, 0.1, 2]), "f2"), live([4.3, 0.1, 2])
    assert digest(pa.table({"x": halves, "click": CLICKS})) == expected
    assert digest(pl.DataFrame({"x": halves, "click": CLICKS, "none": None})) == expected
    pd.DataFrame({"x": halves, "click": CLICKS}).to_parquet(tmp_path / "t.parquet")
    assert digest(tmp_path / "t.parquet") == expected
    wide = pl.Series(repeated([2**70, 2**70 + 1, None]), dtype=pl.Int128)
    assert digest(pl.DataFrame({"x": wide, "click": CLICKS})) == live([2**70, 2**70 + 1, None])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (datetime(2026, 1, 2, 3, 4, 5, 500000), "2026-01-02T03:04:05.500000"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        (timedelta(1), "P1D"),
        (b"\xff", "/w=="),
    ],
)
def test_a_typed_column_and_a_dict_agree(live, value, text):
    assert json.loads(to_json(value)) == text
    columns = {"x": repeated([value, None, None]), "click": CLICKS}
    digests = {digest(make(columns)) for make in (pd.DataFrame, pl.DataFrame, pa.table)}
    assert digests == {live([text, None, None])}


def test_ragged_dicts_are_read_whole(live):
    values, every = [{"a": "x"}, {"a": 7, "b": True}, {"c": ["p", "q"]}], {"*": "category"}
    assert digest(column(values, name="features"), every) == live(values, "features", every)


@pytest.mark.parametrize(
    "odd",
    [
        pd.cut(range(SIZE), 3),
        pd.period_range("2026-03-01", periods=SIZE),
        np.arange(SIZE) * 1j,
        [object()] * SIZE,
    ],
)
def test_an_odd_column_fails_only_if_it_is_used(odd):
    frame = ads().assign(note=odd)
    assert digest(frame, PLAIN) == digest(ads(), PLAIN)
    with pytest.raises(StreamFtrlError, match=r"column 'note', the \w+ has no form in JSON"):
        digest(frame, {"note": "category"})


def test_names_of_columns(live):
    assert digest(column("abc", name=7), {"7": "category"}) == live("abc", "7", {"7": "category"})
    assert digest(ads().assign(Ad="other"), PLAIN) == digest(ads(), PLAIN)
    twice = pd.concat([ads(), ads().site], axis=1)
    assert digest(twice, {"ad": "category"}) == digest(ads(), {"ad": "category"})
    with pytest.raises(StreamFtrlError, match="'site', two columns have that name"):
        digest(twice, PLAIN)


@pytest.mark.parametrize("name", [None, "row"])
def test_an_index_is_no_feature(name, tmp_path):
    frame = ads().set_axis(pd.Index([f"r{n}" for n in range(SIZE)], name=name))
    frame.to_parquet(tmp_path / "t.parquet")
    tables = frame, pa.table(frame), tmp_path / "t.parquet", ads()
    assert len({digest(table, {"*": "category"}) for table in tables}) == 1


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_times_of_every_unit(unit, zone):
    seconds = 1_770_000_000 + np.random.default_rng(1).permutation(SIZE)
    times = pd.Series(pd.to_datetime(seconds, unit="s", utc=True)).dt.tz_convert(zone)
    frame = ads().assign(timestamp=times.dt.as_unit(unit))
    for table in frame, pl.from_pandas(frame), pa.table(frame):
        result = fit(settings(PLAIN), table, label="click")
        assert list(result.predictions["time"].astype(int)) == list(seconds * 1000)


def test_scoring_dicts_does_not_import_pyarrow(scorer, tmp_path):
    scorer.save(tmp_path / "weights")
    program = f"""
import sys, stream_ftrl, stream_ftrl.serving.http.launch
scorer, event = stream_ftrl.Scorer.load(sys.argv[1]), {CONTEXT}
scorer.predict(event), scorer.predict_batch([event]), scorer.rank(event, [event])
stream_ftrl.Chooser({{"p": scorer}}).choose(event, [event])
print("pyarrow" in sys.modules)"""
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path / "weights"]) == b"False\n"
    )


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_every_call_takes_a_frame(scorer, make):
    events = [{"features": {"site": "news", "ad": ad}} for ad in "xy"]
    expected = pytest.approx(list(scorer.predict_batch(events)))
    row, candidates = make({"site": ["news"], "ad": ["x"]}), make({"ad": ["x", "y"], "bid": [1, 9]})
    assert scorer.predict(row) == scorer.predict(events[0]) != scorer.predict(events[1])
    assert scorer.explain(row) == scorer.explain(events[0])
    assert list(scorer.rank(make({"site": ["news"] * 2, "ad": ["x", "y"]}))) == expected
    for context in CONTEXT, make({"site": ["news"]}):
        assert list(scorer.rank(context, candidates)) == expected
        choice = Chooser({"p": scorer}, "p * bid").choose(context, candidates, explore=False)
        assert list(choice.scores / [1, 9]) == expected
    with pytest.raises(StreamFtrlError, match="2 rows, where one"):
        scorer.rank(candidates, candidates)


def test_a_series_is_a_row_a_column_or_events(scorer):
    frame = ads()[:3].assign(site="news")
    expected, dicts = list(scorer.predict_batch(frame)), [{"ad": ad} for ad in "xyz"]
    assert scorer.predict(frame.iloc[1]) == scorer.predict({"features": frame.iloc[1]})
    assert list(scorer.predict_batch(row for _, row in frame.iterrows())) == expected
    events = pd.Series([{"features": each} for each in dicts])
    for given in frame.ad, pl.Series("ad", list("xyz")), pd.Series(dicts, name="features"), events:
        assert list(scorer.rank(pd.Series({"site": "news"}), given)) == pytest.approx(expected)


def test_rows_as_the_items_of_a_slate():
    frame = ads().rename(columns={"ad": "items.ad"})
    features = {"site": "category", "items.ad": "category"}
    scorer = fit(settings(features, each="items", features="$"), frame, label="click").scorer
    expected = scorer.rank({"site": "news", "items": [{"ad": "x"}, {"ad": "y"}]})
    ranking = scorer.rank({"site": "news"}, frame[["items.ad"]][:2])
    assert list(ranking) == pytest.approx(list(expected))
    assert scorer.predict(frame.iloc[0]) == pytest.approx(expected[0])


def test_a_candidate_with_no_form_in_json_gets_its_cause(scorer):
    candidates = [{"features": {"ad": ad}} for ad in (b"x", "x", pd.NA, None, 1j)]
    ranking, choice = (
        scorer.rank(CONTEXT, candidates),
        Chooser({"p": scorer}).choose({}, candidates),
    )
    assert ranking[0] == ranking[1] != ranking[2] == ranking[3]
    cause = "the complex in 'features.ad' has no form in JSON"
    assert ranking.errors == choice.errors == {4: cause}


def test_nan_in_json_text_is_absent(scorer):
    assert without_nan(rb'[NaN,-Infinity,"\"NaN\\",Infinity]') == rb'[null,null,"\"NaN\\",null]'
    ranking = scorer.rank(
        '{"features": {"site": "news", "ad": NaN}}', ['{"features": {"ad": NaN}}']
    )
    assert ranking[0] == scorer.predict(CONTEXT)
