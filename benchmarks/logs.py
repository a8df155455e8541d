"""Long logs as files, for stream-ftrl and for Vowpal Wabbit."""

import csv
import gzip
import json
import random
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT
from tests.traffic import Traffic

AVAZU = ROOT.parent / "shared/data/avazu/train.csv.gz"
START, STEP = 1_700_000_000_000, 10  # milliseconds
Rows = list[tuple[bool, dict[str, str]]]


def labelled_rows() -> tuple[str, Rows]:
    """Avazu's sample if it is there. A long log goes through the rows again and again."""
    if not AVAZU.exists():
        batch = Traffic().next(100_000)
        features = (json.loads(value)["features"] for value in batch.impressions.values)
        return "simulated", list(zip(batch.labels.tolist(), features, strict=True))
    with gzip.open(AVAZU, "rt") as file:
        rows = [row | {"hour": row["hour"][-2:]} for row in csv.DictReader(file)]
    return "Avazu", [(row.pop("click") == "1", row) for row in rows if row.pop("id")]


def write_streams(rows: Rows, events: int, path: Path, mixed: bool = False) -> tuple[Path, Path]:
    """If `mixed`, three producers each have a layout, and every fourth field is optional."""
    rng = random.Random(0)
    lines = [_layout(features, rng if mixed else None) for _, features in rows]
    shown, clicked = path.with_suffix(".impressions"), path.with_suffix(".clicks")
    with shown.open("w") as file:
        numbered = enumerate(islice(cycle(lines), events))
        file.writelines(f"{a}{n:016x}{b}{START + STEP * n}{c}" for n, (a, b, c) in numbered)
    numbers = np.flatnonzero(np.resize([label for label, _ in rows], events))
    delays = np.random.default_rng(0).exponential(30_000, len(numbers)).astype(int)
    clicks = sorted(zip((START + STEP * numbers + delays).tolist(), numbers.tolist(), strict=True))
    with clicked.open("w") as file:
        file.writelines(f'{{"impression_id":"{n:016x}","timestamp":{at}}}\n' for at, n in clicks)
    return shown, clicked


def _layout(features: dict[str, str], rng: random.Random | None) -> list[str]:
    """The text around an event's id and its time."""
    producer, items = rng.randrange(3) if rng else 0, list(features.items())
    if rng:
        items = [item for at, item in enumerate(items) if at % 4 or rng.random() < 0.7]
    own = {"impression_id": "@", "timestamp": "#"}
    body = {"features": dict(sorted(items) if producer == 1 else items)}
    event, gaps = (body | own, (", ", ": ")) if producer == 2 else (own | body, (",", ":"))
    return f"{json.dumps(event, separators=gaps)}\n".replace('"#"', "@").split("@")


def write_joined(rows: Rows, events: int, path: Path) -> Path:
    """For Vowpal Wabbit, in the short form that it parses fastest."""
    lines = [
        f"{1 if label else -1} | {' '.join(words)}\n"
        for label, row in rows
        for words in [(f"{number:02}={text}" for number, text in enumerate(row.values()))]
    ]
    with path.open("w") as file:
        file.writelines(islice(cycle(lines), events))
    return path
