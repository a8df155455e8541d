"""The bounds of `where`, against Python's decimals."""

import json
import operator
import random
import re
from decimal import Decimal

import pandas as pd
import pytest

import stream_ftrl
from stream_ftrl.batches import FILTERED
from stream_ftrl.config.events import ClickSettings, ImpressionSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from tests.events.reference import records
from tests.events.times import NOW

MOMENT = 1_700_000_000_000
PLAIN = {"name": "m", "features": {"site": "category"}}
COMPARISONS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "at_most": operator.le,
    "below": operator.lt,
}
MAGNITUDES = [
    *("0", "0.0", "1e-7", "0.05", "0.3", "0.30000000000000004", "1", "9.99", "10", "1E+1", "10.01"),
    *("99", "100", "9007199254740992", "9007199254740993", "1e300"),
]
NUMBERS = [sign + magnitude for magnitude in MAGNITUDES for sign in ("", "-")]
OTHERS = ["null", "NaN", "true", '""', '"x"', '"10 s"', '"-"', '{"b":10}', "[]", "[[10]]"]
VALUES = [*NUMBERS, *(f'"{number}"' for number in NUMBERS), *OTHERS, "[0,100]", '["x","10"]']


def meets(text, bounds):
    value = json.loads(text, parse_int=str, parse_float=str)
    return any(
        all(COMPARISONS[name](Decimal(item), Decimal(bound)) for name, bound in bounds.items())
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, str) and re.fullmatch(r"-?\d[\d.eE+-]*", item)
    )


def passing(where, values):
    events = [f'{{"impression_id":1,"timestamp":{MOMENT},"a":{text}}}'.encode() for text in values]
    errors = Decoder(ClickSettings(where=where)).decode(records(*events), NOW).parse_errors
    assert set(errors.tolist()) <= {0, FILTERED}
    return [text for text, error in zip(values, errors, strict=True) if not error]


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_bound_is_exact(name):
    for number in NUMBERS:
        bounds = {name: number}
        assert passing({"a": bounds}, VALUES) == [text for text in VALUES if meets(text, bounds)]


def test_bounds_make_a_range_beside_other_conditions():
    rng = random.Random(0)
    for _ in range(100):
        low, high = sorted(rng.sample(sorted(set(map(Decimal, NUMBERS))), 2))
        bounds = {rng.choice(["above", "at_least"]): low, rng.choice(["below", "at_most"]): high}
        where = {"impression_id": 1, "timestamp": {"above": 0}, "a": bounds, "b": {"not": 1}}
        assert passing(where, VALUES) == [text for text in VALUES if meets(text, bounds)]


def test_not_leaves_values_out_of_a_range():
    values = ["1", "2", '"x"', "[1,2]", "[1,3]"]
    assert passing({"a": {"above": 0, "not": 2}}, values) == ["1", "[1,3]"]


def test_an_absent_field_meets_no_bound_and_a_slate_is_tested_by_item():
    settings = ImpressionSettings(each="items", where={"items.rank": {"below": 2}})
    slate = {"impression_id": 1, "timestamp": MOMENT, "items": [{"rank": 1}, {"rank": 2}, {}]}
    errors = Decoder(settings).decode(records(slate, b""), NOW).parse_errors
    assert errors.tolist() == [0, FILTERED, FILTERED, FILTERED]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("{over: 1}", "'over' is none of the operators not, above"),
        ("{above: 10s}", "`above` needs a number"),
        ("{above: [1, 2]}", "`above` needs a number"),
        ("{below: null}", "`below` needs a number"),
        ("{below: nan}", "`below` needs a number"),
        ("{below: 1e999}", "`below` needs a number"),
        ("{not: {above: 1}}", "`not` takes a value"),
        ("{above: 5, below: 1}", "no number meets both"),
        ("{at_least: 5, below: 5}", "no number meets both"),
    ],
)
def test_a_wrong_condition_gets_one_line(condition, message):
    with pytest.raises(SettingsError, match=rf"settings:\n  clicks\.where\.a: {message}.*$"):
        build_settings(PLAIN, [f"clicks.where.a={condition}"])


def test_a_bound_is_stored_alike_however_it_is_written():
    tree = PLAIN | {"clicks": {"where": {"a.b": {"AT_LEAST": 1e4}, "c": {"not": [1.0]}}}}
    stored = build_settings(tree, ["clicks.where.a.b.at_most=1_0000"]).without_secrets()
    assert stored["clicks"]["where"] == {
        "a.b": {"at_least": "10000", "at_most": "10000"},
        "c": {"not": ["1.0"]},
    }
    assert build_settings(stored).without_secrets() == stored


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_fit_learns_the_rows_within_the_bounds(form, tmp_path):
    rng = random.Random(0)
    rows = [
        (n, MOMENT + n, rng.choice("abc"), rng.choice([None, 0, 0.3, 0.31, 5, 12]), n % 7 == 0)
        for n in range(300)
    ]
    frame = pd.DataFrame(rows, columns=["impression_id", "timestamp", "site", "seen", "click"])

    def fit(table, *where):
        if form == "csv":
            table.to_csv(tmp_path / "log.csv", index=False)
            table = tmp_path / "log.csv"
        settings = PLAIN | {"impressions": {"where": dict(where)}}
        return stream_ftrl.fit(settings, table, label="click", served=False).report["model_digest"]

    condition = "seen", {"above": 0.3, "at_most": 5}
    assert fit(frame, condition) == fit(frame[(frame.seen > 0.3) & (frame.seen <= 5)])
    with pytest.raises(SettingsError, match="leaves rows out by 'seen'"):
        fit(frame.drop(columns="seen"), condition)
