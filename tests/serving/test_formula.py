"""What a score may be, against Python's own arithmetic."""

import numpy as np
import pytest

from stream_ftrl import StreamFtrlError
from stream_ftrl.serving.formula import Formula

MODELS = ["click", "buy"]


def test_it_computes_as_python_does():
    click, buy, bid, floor = np.random.default_rng(0).uniform(0.1, 1, (4, 20))
    formula = Formula(" -click ** 2 + (bid - imp[0].floor) /\n buy * +1e3 - 2 ** -1", MODELS)
    assert formula.numbers == ["bid", "imp[0].floor"]
    scores = formula({"click": click, "buy": buy, "bid": bid, "imp[0].floor": floor})
    assert scores == pytest.approx(-(click**2) + (bid - floor) / buy * 1e3 - 0.5)


def test_a_lone_model_may_have_any_name():
    assert Formula(None, ["ads-ctr"])({"ads-ctr": np.ones(1)}) == [1]
    with pytest.raises(StreamFtrlError, match="letters, digits and underscores"):
        Formula("bid * ads-ctr", ["ads-ctr"])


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
        Formula(text, MODELS)
