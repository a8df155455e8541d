import json

import pytest
import yaml

from stream_ftrl.cli.passes import check


@pytest.fixture
def run(tmp_path, capsys):
    def run(shown, clicked, *overrides, draft=False, text=False):
        """With no `clicked`, one file is on both sides."""
        paths = [
            tmp_path / "shown.jsonl",
            tmp_path / ("clicked.jsonl" if clicked else "shown.jsonl"),
        ]
        for path, events in zip(paths, (shown, clicked or shown), strict=True):
            path.write_text("".join(json.dumps(event) + "\n" for event in events))
        capsys.readouterr()  # what a failed run has printed
        check(None, list(overrides), paths[:1], paths[1:], draft)
        printed = capsys.readouterr().out
        return yaml.safe_load(printed) if draft and not text else printed

    return run
