"""Options that are given more than once."""

import pytest

from tests.golden import GOLDEN
from tests.harness import cli

CONFIG = GOLDEN / "config.yaml"


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (("replay", "-c", CONFIG, "--config", CONFIG), "--config"),
        (("produce", "-c", CONFIG, "--seed=1", "--seed", "x"), "--seed"),
        (("snapshots", "export", "f", "--generation=1", "--generation=1"), "--generation"),
    ],
)
def test_an_option_that_takes_one_value_is_refused_twice(arguments, option):
    assert f"{option} is given twice" in cli(*arguments, code=2).stderr


def test_flags_and_lists_may_repeat():
    repeated = "--explain", "--explain", "--set", "name=a", "--set", "name=b"
    assert "give either --weights" in cli("score", *repeated, code=2).stderr
