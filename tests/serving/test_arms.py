"""How a server splits its requests between the arms of an experiment."""

import json
from collections import Counter

import numpy as np
import pytest
import xxhash
import yaml

from stream_ftrl import Chooser, Scorer, StreamFtrlError
from stream_ftrl.config.experiment import ExperimentSettings
from stream_ftrl.config.loading import load_experiment
from stream_ftrl.serving.arms import Arms
from stream_ftrl.snapshots.weights.file import write_weights
from tests.serving.choosing import ads, model
from tests.serving.server import serving

USERS = [json.dumps({"user": {"id": f"u{number}"}}).encode() for number in range(10_000)]


def arms_of(*shares, name=""):
    arms = {f"arm{number}": {"share": share} for number, share in enumerate(shares)}
    return Arms(ExperimentSettings(name=name, unit="user.id", arms=arms), None, ["click"])


def split(*shares, name=""):
    arms = arms_of(*shares, name=name)
    return np.array([int(arms.of(user).name[3:]) for user in USERS])


@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.33,) * 3, (0.1, 0.6, 0, 0.3), (0.125,) * 8])
def test_each_arm_gets_its_share(shares):
    sizes = np.bincount(split(*shares), minlength=len(shares)) / len(USERS)
    assert sizes == pytest.approx(shares, abs=0.02)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((0.99, 0.01), (0.5, 0.5)),
        ((0.5, 0.25, 0.25), (0.05, 0.7, 0.25)),
        ((0.5, 0.25, 0.25), (0.05, 0.25, 0.7)),
        ((0.5, 0.5), (0.2, 0.5, 0.1, 0.2)),
        ((0.6, 0.1, 0.1, 0.1, 0.1), (0.2, 0.25, 0.1, 0.25, 0.2)),
    ],
)
def test_an_arm_that_grows_or_is_added_takes_users_only_from_the_control(before, after):
    old, new = split(*before), split(*after)
    assert set(old[old != new]) == {0}
    assert np.mean(old != new) == pytest.approx(before[0] - after[0], abs=0.02)


def test_the_hash_stays_as_it_is_and_a_new_name_splits_anew():
    seed = xxhash.xxh64_intdigest(b"first")
    steps = np.array([xxhash.xxh64_intdigest(b"u%d" % n, seed) % 10_000 for n in range(len(USERS))])
    assert (split(0.7, 0.3, name="first") == (steps < 3000)).all()
    both = split(0.5, 0.5, name="first") & split(0.5, 0.5, name="second")
    assert both.mean() == pytest.approx(0.25, abs=0.02)


def test_an_id_has_one_arm_however_it_is_written(caplog):
    arms = arms_of(0.5, 0.5)

    def arm(text):
        return arms.of(b'{"user": {"id": %b}}' % text.encode()).name

    for number in range(1, 40):
        assert arm(f"{number}") == arm(f'"{number}"') == arm(f"{number}.0") is not None
        uuid = f'"{number:08x}-abcd-4000-8000-00000000abcd"'
        assert arm(uuid) == arm(uuid.upper())
    assert [arm(text) for text in ("null", '""', "[1]", "{}", "true")] == [None] * 5
    assert caplog.text.count("a context has no id at 'user.id'") == 1


@pytest.mark.parametrize(
    ("experiment", "cause"),
    [
        ({}, "has no experiment.arms"),
        ({"arms": {"a": {"share": 1, "score": "click * buy"}}}, "experiment.unit must give"),
        ({"unit": "u", "arms": {"a": {"share": 0.5}, "b": {"share": 0.4}}}, "add up to 1"),
        ({"unit": "u", "arms": {"a": {"share": 90}}}, "less than or equal to 1"),
        ({"unit": "u", "arms": {"a": {"share": 1, "scores": "click"}}}, "did you mean score"),
        ({"unit": "u", "arms": {"a": {"share": 1}}}, "need a score"),
        (
            {"unit": "u", "arms": {"a": {"share": 1, "score": "click"}}},
            "leaves out the model 'buy'",
        ),
    ],
)
def test_a_wrong_experiment_is_refused(experiment, cause, tmp_path):
    (tmp_path / "split.yaml").write_text(yaml.safe_dump({"experiment": experiment}))
    with pytest.raises(StreamFtrlError, match=cause):
        Arms(load_experiment(tmp_path / "split.yaml"), None, ["click", "buy"])


@pytest.mark.new_interpreter
def test_each_arm_answers_by_its_own_formula_in_every_worker(tmp_path):
    write_weights(tmp_path / "a", *model([0.2, 0.1, 0], [5, 5, 5], version=3))
    write_weights(tmp_path / "b", *model([0, 0.1, 0.2], version=4))
    choosers = {
        "arm0": Chooser({"click": Scorer.load(tmp_path / "a")}, "bid * click", uniform=0.3),
        "arm1": Chooser({"shadow": Scorer.load(tmp_path / "b")}, uniform=0.3),
    }
    choosers[None] = choosers["arm0"]
    arms = {"arm0": {"share": 0.9}, "arm1": {"share": 0.1, "score": "shadow"}}
    (tmp_path / "split.yaml").write_text(
        json.dumps({"experiment": {"unit": "user.id", "arms": arms}})
    )
    flags = [f"--model=click={tmp_path / 'a'}", f"--model=shadow={tmp_path / 'b'}"]
    flags += ["--score=bid * click", "--uniform=0.3", f"--experiment={tmp_path / 'split.yaml'}"]
    flags += [f"--set=experiment.arms.{name}.share=0.5" for name in arms]
    users = [*USERS[:30], b"{}"]
    expected = [*(f"arm{each}" for each in split(0.5, 0.5)[:30]), None]
    with serving(tmp_path, *flags, "--workers=2") as server:
        for seed, (user, arm) in enumerate(zip(users, expected, strict=True)):
            context = json.loads(user) | {"features": {"site": "a"}}
            request = {"context": context, "candidates": ads(1, 1, 1), "count": 2, "seed": seed}
            _, answer = server.post("/v1/choose", request)
            choice = choosers[arm].choose(**request)
            assert answer["arm"] == arm
            for name in ("chosen", "propensities", "place_propensities", "versions"):
                assert answer[name] == getattr(choice, name)
        for arm, requests in Counter(expected).items():
            assert server.metric("serve_arm_requests_total", arm=arm or "") == requests
