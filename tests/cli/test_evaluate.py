"""`stream-ftrl evaluate`, with rewards in the decisions, and with clicks through the join."""

import gzip
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from stream_ftrl import Chooser, Scorer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.times import wall_time
from stream_ftrl.snapshots.weights.file import write_weights
from tests.harness import cli
from tests.serving.choosing import ads, model

START = wall_time() - 180 * MINUTE
SIZE = 3000
WEIGHTS = "--weights", "click.weights"
FILES = "--impressions", "impressions.jsonl", "--clicks", "clicks.jsonl"


def write(name, records):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))


def result_of(*arguments):
    result = json.loads(cli("evaluate", *arguments, "--json").stdout)
    return result | {"errors": "\n".join(result["errors"])}


def in_python(decisions):
    result = Chooser({"click": Scorer.load("click.weights")}).evaluate(decisions)
    return pytest.approx(asdict(result) | {"errors": ""})


class Simulated:
    """An hour of random slates of two. Some items are never shown, and some clicks are late."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.with_rewards, self.with_ids, self.impressions, self.clicks = [], [], [], []
        for number in range(SIZE):
            time = START + 1200 * number
            chosen = rng.permutation(4)[:2].tolist()
            ids = [f"{number}-{place}" for place in range(2)]
            prices = rng.uniform(1, 2, 2).tolist()
            rewards = [0.0, 0.0]
            for place, ad in enumerate(chosen):
                if 0 < number < SIZE - 1 and rng.random() < 0.1:
                    continue
                shown = {
                    "impression_id": ids[place],
                    "timestamp": time + 50,
                    "features": {"ad": ad},
                }
                self.impressions.append(shown)
                if rng.random() < 0.1 + 0.1 * ad:
                    delay = int(rng.exponential(3 * MINUTE))
                    self.clicks.append(
                        {"impression_id": ids[place], "timestamp": time + 50 + delay}
                    )
                    rewards[place] = prices[place] * (delay <= 10 * MINUTE)
            decision = {"context": {"features": {"site": "a"}}, "candidates": ads(1, 1, 1, 1)}
            decision |= {"chosen": chosen, "propensities": [0.5] * 2, "timestamp": time}
            decision |= {"place_propensities": [0.25] * 2}
            self.with_rewards.append(decision | {"rewards": rewards})
            self.with_ids.append(decision | {"impression_ids": ids, "click_values": prices})
        self.clicks.sort(key=lambda click: click["timestamp"])


LOG = Simulated()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_weights(Path("click.weights"), *model([0, 0.5, 1, 1.5]))
    write("decisions.jsonl", LOG.with_ids)
    write("impressions.jsonl", LOG.impressions)
    write("clicks.jsonl", LOG.clicks)
    Path("join.yaml").write_text(
        "name: m\nfeatures: {ad: category}\nsampling: {negative_rate: 0.1}"
    )


def test_a_bad_line_is_named_and_the_others_are_judged():
    lines = [json.dumps(each) for each in LOG.with_rewards]
    lines[1:1] = ["", lines[0][:50], json.dumps(LOG.with_rewards[0] | {"propensities": [0, 1]})]
    Path("log.jsonl.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    printed = cli("evaluate", "log.jsonl.gz", *WEIGHTS)
    assert "it is not valid JSON (1 like this, first log.jsonl.gz, line 3)" in printed.stderr
    assert "outside (0, 1] (1 like this, first log.jsonl.gz, line 4)" in printed.stderr
    figures = {line[:17].strip(): line[17:] for line in printed.stdout.splitlines()}
    assert (figures["verdict"], figures["left out"]) == ("better", "2 malformed")
    assert float(figures["logged"]) == pytest.approx(
        np.mean([sum(each["rewards"]) for each in LOG.with_rewards]), rel=1e-3
    )


def test_the_join_gives_the_rewards_that_were_earned():
    joined = result_of("decisions.jsonl", *WEIGHTS, "-c", "join.yaml", *FILES, "--flush")
    assert joined["not_shown"] == 2 * SIZE - len(LOG.impressions)
    assert joined | {"not_shown": 0} == in_python(LOG.with_rewards)


def test_a_log_of_which_little_was_shown_gets_a_warning():
    unknown = [each | {"impression_ids": [at, -at]} for at, each in enumerate(LOG.with_ids)]
    write("decisions.jsonl", LOG.with_ids[:300] + unknown[300:])
    printed = cli("evaluate", "decisions.jsonl", *WEIGHTS, "-c", "join.yaml", *FILES, "--flush")
    assert "most chosen items have no impression" in printed.stderr
    assert "not shown        5,4" in printed.stdout


def test_decisions_whose_clicks_may_still_come_are_left_out():
    joined = result_of("decisions.jsonl", *WEIGHTS, "-c", "join.yaml", *FILES)
    assert 100 < joined["unlabelled"] == SIZE - joined["decisions"] < 1000
    assert joined | {"unlabelled": 0, "not_shown": 0} == in_python(
        LOG.with_rewards[: joined["decisions"]]
    )


def test_the_items_of_a_logged_slate_are_named_by_the_parts_of_their_id():
    def parts(text):
        request, place = map(int, text.split("-"))
        return {"request": request, "place": place}

    times = [{"timestamp": each["timestamp"] + 50} for each in LOG.with_ids]
    slates = [time | {"request": at, "features": {"ad": [0, 1]}} for at, time in enumerate(times)]
    write("impressions.jsonl", slates)
    write("clicks.jsonl", [each | parts(each["impression_id"]) for each in LOG.clicks])
    decisions = [
        each | {"impression_ids": [[at, 0], [str(at), 1]]} for at, each in enumerate(LOG.with_ids)
    ]
    wrong = [decisions[0], decisions[0] | {"impression_ids": [1, 2]}]
    wrong += [decisions[0] | {"impression_ids": [[0, 2], [0, 3]], "timestamp": "today"}]
    write("decisions.jsonl", decisions + wrong)
    ids = "impressions.id=[request,features.ad.$position]", "clicks.id=[request,place]"
    overrides = [f"--set={each}" for each in ("impressions.each=features.ad", *ids)]
    joined = result_of(
        "decisions.jsonl", *WEIGHTS, "-c", "join.yaml", *FILES, "--flush", *overrides
    )
    assert joined | {"malformed": 0, "errors": ""} == in_python(LOG.with_rewards)
    for cause in "the same `impression_ids`", "does not fit impressions.id", "no `timestamp`":
        assert joined["errors"].count(cause) == 1


def test_clicks_come_from_the_topics(deployment):
    deployment.write([])
    deployment.send(deployment.impressions.name, [(each, 0) for each in LOG.impressions])
    deployment.send(deployment.clicks.name, [(each, 0) for each in LOG.clicks])
    joined = result_of("decisions.jsonl", *WEIGHTS, "-c", deployment.config, "--flush")
    assert joined | {"not_shown": 0} == in_python(LOG.with_rewards)


@pytest.mark.parametrize(
    ("file", "records", "cause"),
    [
        (
            "decisions.jsonl",
            LOG.with_rewards,
            "most decisions are malformed: it has no `impression_",
        ),
        (
            "decisions.jsonl",
            [each | {"impression_ids": [at, -at]} for at, each in enumerate(LOG.with_ids)],
            "none of the decisions' `impression_ids` is that of a labelled impression",
        ),
        (
            "clicks.jsonl",
            [each | {"impression_id": f"x{each['impression_id']}"} for each in LOG.clicks],
            "Unmatched clicks have ids such as",
        ),
    ],
    ids=["no ids", "other ids", "broken clicks"],
)
def test_a_join_that_finds_nothing_is_no_estimate(file, records, cause):
    write(file, records)
    arguments = "evaluate", "decisions.jsonl", *WEIGHTS, "-c", "join.yaml", *FILES, "--flush"
    assert cause in cli(*arguments, code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give either --weights FILE, or else --model"),
        ([*WEIGHTS, *FILES], "give -c FILE too"),
        ([*WEIGHTS, "--uniform=0.1"], "give --explore too"),
        ([*WEIGHTS, "--score=bid * clik"], "Did you mean 'click'"),
    ],
)
def test_wrong_flags_are_refused(arguments, cause):
    assert cause in cli("evaluate", "decisions.jsonl", *arguments, code=2).stderr
