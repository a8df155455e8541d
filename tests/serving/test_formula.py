"""What a score may be, against Python's own arithmetic."""

import numpy as np
import pytest

from stream_ftrl import StreamFtrlError
from stream_ftrl.serving.formula import Formula, check_all_used

MODELS = ["click", "buy"]


def test_it_computes_as_python_does():
    click, buy, bid, floor = np.random.default_rng(0).uniform(0.1, 1, (4, 20))
    formula = Formula(" -click ** 2 + (bid - imp[0].floor) /\n buy * +1e3 - 2 ** -1", MODELS)
    assert formula.numbers == ["bid", "imp[0].floor"]
    scores = formula({"click": click, "buy": buy, "bid": bid, "imp[0].floor": floor})
    assert scores == pytest.approx(-(click**2) + (bid - floor) / buy * 1e3 - 0.5)


def test_a_lone_model_may_have_any_name():
    assert Formula(None, ["ads-ctr"])({"ads-ctr": np.ones(1)}) == [1]
    assert Formula(None, ["my weights (#2)"])({"my weights (#2)": np.ones(1)}) == [1]


@pytest.mark.parametrize(
    "name",
    ["ads-ctr", "ads.v2", "ads.2-b", "2nd", "2024", "1e3", "007", "ads-", "v.", "in", "None"],
)
def test_any_name_that_settings_allow_stands_in_a_score(name):
    formula = Formula(f"bid*{name} + model_0", [name])
    assert formula.numbers == ["bid", "model_0"]
    assert formula({name: 3.0, "bid": 5.0, "model_0": 1.0}) == 16


@pytest.mark.parametrize(
    ("text", "models", "value"),
    [
        ("a-b", ["a", "b"], 4),
        ("a-b", ["a"], 4),
        ("a-b", ["a-b"], 100),
        ("a-b * (a - b)", ["a", "b", "a-b"], 400),
        ("c-a-b", ["a-b"], -98),
        ("a-b-c", ["a-b"], 98),
        ("a-b-c + a-b", ["a-b", "a-b-c"], 1100),
        ("a-b - b-c", ["a-b", "b-c"], 90),
        ("a-b + x.a-b", ["a-b"], 117),
        ("3 * 1e-3 * 3.0", ["3"], 0.15),
    ],
)
def test_a_hyphen_subtracts_unless_it_is_within_a_models_name(text, models, value):
    columns = {"a": 7, "b": 3, "c": 2, "a-b": 100, "b-c": 10, "a-b-c": 1000, "x.a": 20, "3": 50}
    assert Formula(text, models)(columns) == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "models", "cause"),
    [
        ("a-b-c + b-c", ["a-b", "b-c"], "'a-b' and 'b-c' overlap"),
        ("2 ** 2", ["2"], "the model or a number"),
        ("bid * ads - ctr", ["ads-ctr"], "leaves out the model 'ads-ctr'"),
        ("bid * ads_ctr", ["ads-ctr"], "Did you mean 'ads-ctr'"),
    ],
)
def test_a_score_that_does_not_name_its_models_plainly_is_refused(text, models, cause):
    with pytest.raises(StreamFtrlError, match=cause):
        Formula(text, models)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "need a score"),
        ("bid * clik * buy", "Did you mean 'click'"),
        ("click * buy + Click", "Did you mean 'click'"),
        ("bid * click", "leaves out the model 'buy'"),
        ("bid", "leaves out the model 'click'"),
        ("", "not a formula"),
        ("click * buy *", "not a formula"),
        ("click * buy\0", "not a formula"),
        ("click * buy # * bid", "has a '#'"),
        ("click * buy * 1e999", "too large"),
        ("click * buy * " + "9" * 400, "too large"),
        ("click * abs(buy)", "may hold only"),
        ("click ^ buy", "may hold only"),
        ("click > buy", "may hold only"),
        ("click * buy * True", "may hold only"),
        ("click * buy * 'a'", "may hold only"),
        ("(click * buy).real", "may hold only"),
        ("click" + "*buy" * 60, "over 100"),
        ("-" * 900 + "click*buy", "over 100"),
        ("click * buy * " + "a" * 1000, "over 1000"),
    ],
)
def test_a_wrong_score_is_refused(text, cause):
    with pytest.raises(StreamFtrlError, match=cause):
        check_all_used(MODELS, [Formula(text, MODELS)])
