"""Long logs as files, for stream-ftrl and for Vowpal Wabbit."""

import csv
import gzip
import json
import random
import re
from datetime import UTC, datetime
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


def wide_rows(names: int, fields: int, count: int = 1000) -> Rows:
    """Return simulated rows that each have `fields` of so many `names`, with 50 values each."""
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        present = sorted(rng.sample(range(names), fields))
        features = {f"f{number:04}": f"v{rng.randrange(50)}" for number in present}
        rows.append((rng.random() < 0.1, features))
    return rows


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


def with_iso_times(path: Path) -> Path:
    """Write a copy of a stream whose times are ISO 8601 text, and return its path."""

    def as_text(found: re.Match[bytes]) -> bytes:
        moment = datetime.fromtimestamp(int(found[1]) / 1000, UTC)
        return b'"timestamp":"%s"' % moment.isoformat(timespec="milliseconds").encode()

    copy = Path(f"{path}.iso")
    copy.write_bytes(re.sub(rb'"timestamp":(\d+)', as_text, path.read_bytes()))
    return copy


SLATE_ITEMS = 80
SLATE_CONTEXT_BYTES = 4000
SLATE_SETTINGS = """
name: slates
impressions: {each: items, id: [request_id, items.sku], features: $}
clicks: {id: [request_id, sku]}
features: {"*": category}
"""


def write_slates(slates: int, fields: int, path: Path) -> tuple[Path, Path]:
    """Write simulated slates, one a second, and their clicks.

    The context has so many short fields, and a text that fills it up to `SLATE_CONTEXT_BYTES`.
    """
    rng = random.Random(0)
    impressions = path.with_suffix(".impressions")
    clicks = []
    with impressions.open("w") as file:
        for number in range(slates):
            own = {"request_id": f"r{number:08}", "timestamp": START + 1000 * number}
            context = {f"field_{at:03}": f"v{rng.randrange(100):03}" for at in range(fields)}
            missing = SLATE_CONTEXT_BYTES - len(_compact(context))
            if missing > 0:
                context["text"] = rng.randbytes(missing // 2).hex()
            skus = [f"s{sku:05}" for sku in rng.sample(range(20_000), SLATE_ITEMS)]
            items = [{"sku": sku, "shop": rng.randrange(10)} for sku in skus]
            file.write(_compact(own | {"context": context, "items": items}) + "\n")
            for sku in skus:
                if rng.random() < 0.02:
                    clicked_at = own["timestamp"] + rng.randrange(1, 60_000)
                    clicks.append(own | {"timestamp": clicked_at, "sku": sku})
    clicks.sort(key=lambda click: click["timestamp"])
    path.with_suffix(".clicks").write_text("".join(_compact(click) + "\n" for click in clicks))
    return impressions, path.with_suffix(".clicks")


def _compact(event: dict) -> str:
    return json.dumps(event, separators=(",", ":"))
