"""`Chooser.evaluate`, on simulated decisions whose true value is known."""

import json
import math
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest

from stream_ftrl import Chooser, Scorer, StreamFtrlError, fit
from stream_ftrl.serving.offline.estimators import Items, Log, Requests, estimate
from stream_ftrl.snapshots.weights.file import Version
from tests.serving import decisions as market
from tests.serving.choosing import ads, model, scorer
from tests.serving.decisions import ATTENTION, CANDIDATES, REQUESTS, TRUE_RATES

OLD = TRUE_RATES * np.random.default_rng(1).lognormal(0, 0.35, TRUE_RATES.shape)
"""The predictions of the logged policy, by request and candidate."""
CONTEXT = {"features": {"site": "a"}}


def best(predictions, count):
    return np.argsort(-predictions, kind="stable")[:, :count]


class Logged:
    """Decisions as arrays. The policy shows the best by OLD, or else a random slate."""

    def __init__(self, size, count, seed, at_random=0.5, attention=ATTENTION):
        rng = np.random.default_rng(seed)
        self.numbers = rng.integers(REQUESTS, size=size)
        self.places = np.arange(count)
        greedy = best(OLD, count)
        usual = greedy[self.numbers]
        randomly = best(rng.random((size, CANDIDATES)), count)
        self.chosen = np.where(rng.random((size, 1)) < at_random, randomly, usual)
        self.at_place = (1 - at_random) * (self.chosen == usual) + at_random / CANDIDATES
        is_usual = (self.chosen[:, :, None] == usual[:, None]).any(axis=2)
        self.in_slate = (1 - at_random) * is_usual + at_random * count / CANDIDATES
        self._attention = attention[:count]
        rates = TRUE_RATES[self.numbers[:, None], self.chosen] * self._attention
        self.rewards = (rng.random(rates.shape) < rates).astype(float)
        of_random = TRUE_RATES.mean() * self._attention.sum()
        self.truth = (1 - at_random) * self.value_of(greedy) + at_random * of_random

    def value_of(self, slates):
        return (np.take_along_axis(TRUE_RATES, slates, axis=1) @ self._attention).mean()

    def decisions(self, by_place=True):
        """Return them as dicts. Their values are NumPy's, as in a notebook."""
        return [
            market.request(number)
            | {"chosen": self.chosen[row], "propensities": self.in_slate[row]}
            | ({"place_propensities": self.at_place[row]} if by_place else {})
            | {"rewards": self.rewards[row]}
            for row, number in enumerate(self.numbers.tolist())
        ]

    def against(self, predictions):
        """Return them beside a policy that shows the best by these predictions."""
        size, count = self.chosen.shape
        slates = best(predictions, count)[self.numbers]
        expected = predictions[self.numbers[:, None], slates].sum(axis=1, keepdims=True)
        counts = np.full(size, count)
        places = np.tile(self.places, size)
        items = Items(
            ids=places,
            weights=((slates == self.chosen) / self.at_place).ravel(),
            predicted=predictions[self.numbers[:, None], self.chosen].reshape(-1, 1),
            places=places,
            new_places=places,
            rewards=self.rewards.ravel(),
        )
        return Log(Requests(counts, counts, counts, expected), items)


@pytest.fixture(scope="module")
def challenger():
    return market.chooser(20_000, knows_sites=True)


@pytest.fixture(scope="module")
def predicted():
    return market.predictions(market.learnt(20_000, knows_sites=True))


@pytest.fixture(scope="module")
def few():
    return Logged(1500, 1, seed=0).decisions()


@pytest.mark.parametrize("count", [1, 3])
def test_the_estimates_are_the_textbook_ones(challenger, predicted, count):
    log = Logged(2000, count, seed=0)
    terms, weights, weighted = [], [], 0.0
    for row, number in enumerate(log.numbers):
        term = 0.0
        for place, wanted in enumerate(np.argsort(-predicted[number], kind="stable")[:count]):
            weight = (log.chosen[row, place] == wanted) / log.at_place[row, place]
            q = predicted[number, wanted]
            term += q + weight * (log.rewards[row, place] - q)
            weights.append(weight)
            weighted += weight * log.rewards[row, place]
        terms.append(term)
    result = challenger.evaluate(log.decisions())
    assert result.value == pytest.approx(np.mean(terms))
    assert result.self_normalised == pytest.approx(count * weighted / sum(weights))
    assert result.logged == pytest.approx(log.rewards.sum(axis=1).mean())
    kish = sum(weights) ** 2 / np.square(weights).sum()
    assert result.effective_sample_size == pytest.approx(kish / count)
    margin = 1.96 * np.std(terms) / math.sqrt(2000)
    assert margin < result.high - result.value < 1.15 * margin
    assert (result.decisions, result.malformed) == (2000, 0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("size", "bias"), [(1500, 1), (2000, 3)])
def test_the_intervals_cover_the_truth_even_if_the_model_is_far_off(predicted, count, size, bias):
    covered = np.zeros(2)
    for seed in range(400):
        log = Logged(size, count, seed)
        truth = log.value_of(best(predicted, count))
        result = estimate(log.against(bias * predicted))
        gain = truth - log.truth
        covered[0] += result.low <= truth <= result.high
        covered[1] += result.difference_low <= gain <= result.difference_high
    assert covered.min() / 400 > 0.925
    assert covered.max() / 400 < 0.985 or bias > 1  # a wrong model is believed less


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("gain", "verdict"), [(1.1, "better"), (0.9, "worse")])
def test_a_tenth_more_or_less_is_found(count, gain, verdict):
    logs = [Logged(150_000, count, seed) for seed in range(4)]
    noise = np.random.default_rng(2).normal(size=TRUE_RATES.shape)
    policies = [TRUE_RATES * np.exp(spread * noise) for spread in np.linspace(0, 3, 200)]
    gains = np.array([logs[0].value_of(best(each, count)) for each in policies]) / logs[0].truth
    assert abs(gains - gain).min() < 0.005
    # The order of a policy, with predictions that a model could have.
    policy = policies[abs(gains - gain).argmin()]
    policy = TRUE_RATES.mean() * (1 + 0.001 * policy.argsort().argsort())
    assert [estimate(log.against(policy)).verdict for log in logs] == [verdict] * 4


@pytest.mark.parametrize("count", [1, 3])
def test_a_chooser_that_explores_is_no_better_than_itself(count):
    policy = market.chooser(3000, uniform=0.1)
    result = policy.evaluate(market.closed_loop(policy, 2000, count, seed=0), explore=True)
    assert result.verdict == "cannot tell"
    assert result.coverage == pytest.approx(1, abs=0.01)
    assert result.effective_sample_size > 1850


@pytest.mark.parametrize("attention", [ATTENTION, np.ones(3)], ids=["places matter", "they do not"])
def test_slates_without_the_propensities_of_places_are_judged_too(challenger, predicted, attention):
    log = Logged(12_000, 3, seed=0, attention=attention)
    truth = log.value_of(best(predicted, 3))
    result = challenger.evaluate(log.decisions(by_place=False))
    assert result.low < truth < result.high
    assert result.value == pytest.approx(truth, rel=0.06)
    assert result.verdict == "better"


def test_a_log_without_exploration_shows_nothing_of_another_policy(challenger):
    result = challenger.evaluate(Logged(2000, 1, seed=0, at_random=0).decisions())
    assert result.verdict == "cannot tell"
    assert result.reason.startswith("the log hardly holds the new policy's choices")


@pytest.mark.parametrize("share", [0.002, 0.01, 0.05, 0.15])
def test_a_models_hope_for_choices_that_were_never_made_is_no_evidence(share):
    for seed in range(20):
        log = Logged(5000, 1, seed, at_random=0)
        hopeful = OLD.copy()
        changed = np.arange(round(share * REQUESTS))
        hopeful[changed, TRUE_RATES[changed].argmin(axis=1)] = 1
        result = estimate(log.against(hopeful))
        assert result.verdict == "cannot tell"
        assert result.difference_low <= log.value_of(best(hopeful, 1)) - log.truth


@pytest.mark.parametrize("share", [0.004, 0.01, 0.04])
def test_nor_is_it_among_many_choices_that_were_made_at_random(share):
    hopeful = OLD.copy()
    hopeful[: round(share * REQUESTS), 0] = 1
    missed = 0
    for seed in range(40):
        log = Logged(20_000, 1, seed, at_random=1, attention=np.array([0.1]))
        weighed = log.against(np.where(hopeful == 1, 1, hopeful / 10))
        weighed.items.weights[hopeful[log.numbers, 0] == 1] = 0  # it never showed that ad
        missed += estimate(weighed).low > log.value_of(best(hopeful, 1))
    assert missed <= 3


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_chooser_that_does_not_explore_is_no_better_than_itself(challenger, predicted, count):
    rng = np.random.default_rng(0)
    answers = [{"chosen": each, "propensities": [1] * count} for each in best(predicted, count)]
    for _ in range(3):
        result = challenger.evaluate(
            market.request(number) | answer | {"rewards": rng.random(count) < 0.1}
            for number, answer in enumerate(answers)
        )
        assert (result.verdict, result.value) == ("cannot tell", pytest.approx(result.logged))


def test_a_few_clicks_give_no_verdict(predicted):
    log = Logged(10_000, 1, seed=0)
    log.rewards[:] = 0
    log.rewards[np.flatnonzero(log.against(predicted).items.weights == 0)[:40]] = 1
    result = estimate(log.against(predicted / 100))
    assert (result.verdict, result.reason[:7]) == ("cannot tell", "too few")
    assert result.high > 0.002


def test_propensities_that_are_too_low_give_no_verdict(challenger, few):
    halved = [each | {"place_propensities": each["propensities"] / 2} for each in few]
    assert challenger.evaluate(halved).reason.startswith("the propensities are too low")


def test_the_open_bandit_sample_cannot_tell(shared_data):
    rows = pd.read_csv(shared_data / "open-bandit" / "all.csv.gz")
    users = [f"user_feature_{number}" for number in range(4)]
    features = dict.fromkeys([*users, "item_id"], "category")
    settings = {"name": "obd", "features": features}
    candidates = [{"item_id": item} for item in range(80)]
    decisions = [
        {"context": {name: row[name] for name in users}, "candidates": candidates}
        | {"chosen": [row["item_id"]], "propensities": [row["propensity_score"]]}
        | {"rewards": [row["click"]]}
        for row in rows.to_dict("records")
    ]
    learnt = fit(settings, rows, label="click", served=False).scorer  # it even knows the clicks
    result = Chooser({"click": learnt}).evaluate(decisions)
    assert (result.verdict, result.decisions, result.logged) == ("cannot tell", 10_000, 0.0042)


def test_revenue_in_any_unit_gives_one_result():
    rng = np.random.default_rng(0)
    policy = Chooser({"click": scorer([0, 0.3, 0.6])}, "bid * click")
    bids = rng.uniform(1, 9, (3000, 3))
    chosen = rng.integers(3, size=3000)
    rates = 1 / (1 + np.exp(2 - np.array([0, 0.3, 0.6])))
    revenue = bids[np.arange(3000), chosen] * (rng.random(3000) < rates[chosen])

    def result(unit):
        return policy.evaluate(
            {"context": CONTEXT, "candidates": ads(*bids[row]), "chosen": [chosen[row]]}
            | {"propensities": [1 / 3], "rewards": [unit * revenue[row]]}
            for row in range(3000)
        )

    dollars, millions = result(1), result(1e-6)
    assert dollars.low < (bids * rates).max(axis=1).mean() < dollars.high
    assert dollars.verdict == millions.verdict == "better"
    assert (millions.low, millions.high) == pytest.approx((dollars.low / 1e6, dollars.high / 1e6))


def test_json_lines_give_the_result_of_dicts(challenger, few):
    lines = [json.dumps(each, default=np.ndarray.tolist) + "\r\n" for each in few]
    assert challenger.evaluate(["\ufeff" + lines[0], "\n", *lines[1:]]) == challenger.evaluate(few)


def test_a_slate_as_it_is_logged_gives_the_result_of_candidates():
    policy = Chooser({"click": scorer([0, 0.5, 1], field="i.ad", each="features.i")})
    items = [{"ad": ad} for ad in range(3)]
    answers = [
        {"chosen": [at % 3], "propensities": [1 / 3], "rewards": [at % 7 == 0]} for at in range(90)
    ]
    apart = policy.evaluate({"context": CONTEXT, "candidates": items} | each for each in answers)
    slate = {"features": {"site": "a", "i": items}}
    assert policy.evaluate({"context": slate} | each for each in answers) == apart
    assert apart.decisions == 90


def test_each_request_of_a_batch_has_its_own_numbers():
    policy = Chooser({"click": scorer([0, 1])}, "sign * click")
    answer = {"candidates": ads(1, 1), "chosen": [1], "propensities": [1], "rewards": [0]}
    contexts = [CONTEXT | {"sign": 1}, CONTEXT | {"sign": -1}, CONTEXT, CONTEXT | {"sign": 1}]
    result = policy.evaluate(answer | {"context": each} for each in contexts)
    assert result.coverage == pytest.approx(2 / 3)
    assert "it has no 'sign'" in result.errors[0] and "decision 2" in result.errors[0]


def test_candidates_that_the_chooser_cannot_score_are_never_its_choice():
    policy = Chooser({"click": scorer([2, 0, 1])}, "bid * click")
    request = {"context": CONTEXT, "candidates": ads(None, 1, None)}
    slates = [[0, 1], [1, 2], [2, 0]] * 10
    answer = {"propensities": [2 / 3] * 2, "place_propensities": [1 / 3] * 2, "rewards": [1, 1]}
    decisions = [request | answer | {"chosen": each} for each in slates]
    empty = request | {"chosen": [], "propensities": [], "rewards": []}
    result = policy.evaluate(decisions + 30 * [empty])
    assert (result.value, result.logged, result.coverage) == pytest.approx((0.5, 1, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("bids", "chosen"), [((0, 0), [1]), ((1, 0), [1]), ((1,), []), ((), [])])
def test_a_log_that_has_no_choice_of_the_chooser_gives_no_verdict(bids, chosen):
    policy = Chooser({"click": scorer([0, 0], [1, 1])}, "click / bid")
    decision = {"context": CONTEXT, "candidates": ads(*bids), "chosen": chosen}
    decision |= {"propensities": [0.5] * len(chosen), "rewards": [1] * len(chosen)}
    for explore in (False, True):
        result = policy.evaluate([decision] * 5, explore)
        assert (result.verdict, result.malformed) == ("cannot tell", 0)
        assert not (result.decisions and math.isnan(result.value))


MALFORMED = [
    *(({"propensities": [each]}, "a propensity is outside (0, 1]") for each in (0, -0.1, 1.01)),
    ({"place_propensities": [2]}, "a propensity is outside (0, 1]"),
    ({"propensities": [1e-300]}, "a propensity is too small"),
    ({"propensities": [math.nan]}, "got `null` - at `propensities`"),
    ({"propensities": 0.5}, "expected `array`, got `float` - at `propensities`"),
    ({"propensities": [0.5, 0.5]}, "its `propensities` are not one for each of `chosen`"),
    ({"rewards": None}, "it has no `rewards`"),
    ({"rewards": []}, "its `rewards` are not one for each of `chosen`"),
    ({"rewards": ["1"]}, "got `str` - at `rewards`"),
    ({"rewards": [1e300]}, "a reward is too large"),
    *(({"chosen": [each]}, "an index that no candidate has") for each in (-1, 10, 10**30)),
    (
        {"chosen": [1, 1], "propensities": [1, 1], "place_propensities": None, "rewards": [0, 0]},
        "`chosen` has a candidate twice",
    ),
    ({"timestamp": "01/04/2020 10:00"}, "it has no `timestamp` in epoch time or ISO 8601"),
    ({"candidates": np.array(1)}, "candidates"),
    ({"context": [1]}, "the context is not a JSON object"),
    ({"candidates": 7}, "candidates"),
    ({"candidates": [{"features": {"colour": 1}}] * 10}, "no candidate can be scored"),
]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("change", "cause"), MALFORMED)
def test_a_malformed_decision_is_counted_and_named(challenger, few, change, cause, as_json, caplog):
    bad = json.dumps(few[0] | change, default=np.ndarray.tolist) if as_json else few[0] | change
    result = challenger.evaluate([*few[:5], bad, *few[5:50], bad])
    [error] = result.errors
    assert cause in error and error.endswith("(2 like this, first decision 5)")
    assert error in caplog.text
    assert result == replace(challenger.evaluate(few[:50]), malformed=2, errors=(error,))


def test_mostly_malformed_decisions_give_no_verdict(challenger, few):
    for valid in [], few:
        result = challenger.evaluate([*valid, *["{", None, {"chosen": []}] * 600])
        assert (result.verdict, result.malformed, len(result.errors)) == ("cannot tell", 1800, 3)
        assert result.reason.startswith("most decisions are malformed: it is not valid JSON")
    assert challenger.evaluate([]).reason == "there is no decision"
    for wrong in "decisions.jsonl", few[0], None:
        with pytest.raises(StreamFtrlError, match="a list of decisions or an open file"):
            challenger.evaluate(wrong)


def test_decisions_that_a_model_has_learnt_are_left_out():
    header, weights = model([0, 1])
    header = msgspec.structs.replace(header, clock=1_767_225_600_000)  # 2026-01-01
    policy = Chooser({"click": Scorer(Version.of(header, weights))})
    decision = {"context": CONTEXT, "candidates": ads(1, 1)}
    decision |= {"chosen": [1], "propensities": [0.5], "rewards": [1]}
    before = [decision | {"timestamp": each} for each in ("2025-12-31T23:59:00Z", 1_767_225_600)]
    after = [decision | {"timestamp": 1_767_225_600_001}, decision]
    result = policy.evaluate(before + after)
    assert (result.decisions, result.already_learnt) == (2, 2)
    assert "a model has learnt up to 2026-01-01" in policy.evaluate(before).reason
