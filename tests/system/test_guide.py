"""The commands of docs/guide.md, taken from the page. Only the topics and ports are the test's."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.harness import Process, cli
from tests.pages import commands_of
from tests.serving.server import serving

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guide.md").read_text()


def test_the_guide_ends_with_a_choice(deployment, program, tmp_path, monkeypatch):
    program("curl")
    monkeypatch.chdir(tmp_path)
    own = yaml.safe_load((ROOT / "config/minimal.yaml").read_text()) | {
        "name": deployment.name,
        "kafka": deployment.settings.kafka,
        "impressions": {"topic": deployment.impressions.name},
        "clicks": {"topic": deployment.clicks.name},
    }
    Path("config").mkdir()
    Path("config/minimal.yaml").write_text(yaml.safe_dump(own))

    *first, (_, *run), (_, _, *serve), rank, choose = commands_of(PAGE)
    for _, *words in first:
        if ">" in words:
            Path(words[-1]).write_text(cli(*words[:-2]).stdout)
        else:
            cli(*words)
    trainer = Process([*run, "--set", "metrics.port=0"], tmp_path / "trainer.log")
    deployment.processes.append(trainer)
    trainer.says("published version 1")
    with serving(tmp_path, *serve) as server:
        ranked, choices = server.curl(rank), [server.curl(choose) for _ in range(60)]

    shown_rank, shown_choice = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))
    assert ranked["predictions"] == pytest.approx(shown_rank["predictions"], rel=0.3)
    answer = choices[0]
    assert answer.keys() == shown_choice.keys() and not answer["errors"]
    assert answer["scores"] == pytest.approx(shown_choice["scores"], rel=0.3)
    bids = [each["bid"] for each in json.loads(choose[-1])["candidates"]]
    chances = answer["predictions"]["clicks"]
    assert answer["scores"] == pytest.approx([b * p for b, p in zip(bids, chances, strict=True)])
    assert {0, 2} <= {each["chosen"][0] for each in choices}
