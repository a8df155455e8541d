"""Names and values that the locale cannot encode."""

import json

import pytest
import yaml

from tests.golden import GOLDEN
from tests.harness import cli

pytestmark = pytest.mark.new_interpreter

FIT = "fit", "-c", GOLDEN / "config.yaml"


@pytest.fixture(autouse=True)
def ascii_locale(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)


def test_check_prints_every_name_and_its_draft_is_utf_8(tmp_path):
    clicks = [{"impression_id": f"i{n}", "timestamp": 1_700_000_000 + n} for n in range(200)]
    shown = [click | {"features": {"größe": f"ü{n % 3}"}} for n, click in enumerate(clicks)]
    files = []
    for side, events in (("impressions", shown), ("clicks", clicks[::5])):
        (tmp_path / side).write_text("\n".join(map(json.dumps, events)))
        files += [f"--{side}", tmp_path / side]
    assert r"features.gr\xf6\xdfe" in cli("check", *files).stdout
    assert list(yaml.safe_load(cli("check", "--draft", *files).stdout)["features"]) == ["größe"]


@pytest.mark.parametrize(
    "arguments", [("--label", "größe"), ("--label", "y", "--set", "features.größe=number")]
)
def test_an_option_that_cannot_be_read_is_refused(arguments):
    refusal = cli(*FIT, "t.csv", *arguments, code=2).stderr
    assert f"{arguments[-2]} is not ascii" in refusal
    assert "PYTHONUTF8=1" in refusal


def test_a_table_whose_path_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "größe.csv").write_text("y,ad\n1,a\n")
    assert "PYTHONUTF8=1" in cli(*FIT, tmp_path, "--label", "y", code=2).stderr
