"""The settings, replays and code of docs/funnel.md, taken from the page, learn the true rates."""

import json
import re
from pathlib import Path

import pytest
import yaml

import stream_ftrl
from tests.cli import funnel
from tests.harness import cli
from tests.pages import commands_of
from tests.serving.server import serving

DOCS = Path(__file__).parents[2] / "docs"
PAGE, CHOOSING = ((DOCS / name).read_text() for name in ("funnel.md", "choosing.md"))


def rates(scorer):
    def mean(ad):
        events = [{"features": {"ad": ad, "device": device}} for device in funnel.CLICKED]
        return float(scorer.predict_batch(events).mean())

    return {ad: mean(ad) for ad in funnel.SEEN}


def test_the_page_leads_to_a_click_model_and_a_purchase_model(tmp_path, monkeypatch, program):
    program("curl")
    monkeypatch.chdir(tmp_path)
    reached = funnel.write(tmp_path)
    for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
    commands = re.findall(r"^stream-ftrl (replay .*)", PAGE, re.MULTILINE)
    steps = ("seen", "clicks"), ("clicks", "purchases")
    for command, (counted, positive) in zip(commands, steps, strict=True):
        cli(*command.split(), "--report", "report.json")
        counts = json.loads(Path("report.json").read_text())["impressions"]
        assert {outcome: count for outcome, count in counts.items() if count} == {
            "positive": reached[positive],
            "negative": reached[counted] - reached[positive],
            "unconfirmed": funnel.REQUESTS - reached[counted],
        }

    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    two_way = yaml.safe_load(Path("click.yaml").read_text()) | {"only_if": None}
    naive = stream_ftrl.replay(
        two_way, impressions="requests.jsonl", clicks="clicks.jsonl", flush=True, served=False
    )
    without, click, purchase = map(rates, (naive.scorer, names["click"], names["purchase"]))
    assert click == pytest.approx(dict.fromkeys(funnel.SEEN, 0.1), abs=0.007)
    assert purchase == pytest.approx(funnel.BOUGHT, rel=0.15)  # of a few hundred purchases
    assert without == pytest.approx({"top": 0.077, "footer": 0.03}, abs=0.007)
    worth = pytest.approx([50 * 0.13 * 0.05, 30 * 0.13 * 0.2], rel=0.25)
    assert (names["choice"].chosen, names["choice"].scores.tolist()) == ([1, 0], worth)
    *_, (_, _, *flags), curl = commands_of(PAGE)
    with serving(tmp_path, *flags) as server:
        answer = server.curl(curl)
    assert (answer["chosen"], answer["scores"]) == ([1, 0], worth)
    exec(re.search(r"```python\n(.*?)```", CHOOSING, re.DOTALL)[1], names := {})
    assert (names["choice"].chosen, names["choice"].scores.tolist()) == ([1], worth)
    for ad in funnel.SEEN:
        row = re.search(rf"^\| `{ad}` .*", PAGE, re.MULTILINE)[0]
        stated = [float(figure) / 100 for figure in re.findall(r"(\d+\.\d)%", row)]
        assert stated == pytest.approx([without[ad], click[ad], purchase[ad]], abs=0.002)
