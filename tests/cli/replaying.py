"""Runs `replay` on files."""

import json

from tests.golden import GOLDEN
from tests.harness import cli


def replay(directory, impressions, clicks, *arguments, config=GOLDEN / "config.yaml"):
    report = directory / "report.json"
    cli(
        "replay",
        "-c",
        config,
        "--impressions",
        impressions,
        "--clicks",
        clicks,
        "--report",
        report,
        *arguments,
    )
    return json.loads(report.read_text())


def nonzero(counts):
    return {name: count for name, count in counts.items() if count}
