"""The golden files, as tests read them. See README.md."""

import base64
import json
import zlib
from pathlib import Path

import pytest

from stream_ftrl.batches import LogEntry
from stream_ftrl.config.loading import load_settings
from tests.snapshots.memory_log import MemoryLog

GOLDEN = Path(__file__).parent


def json_lines(name):
    return [json.loads(line) for line in (GOLDEN / name).read_bytes().splitlines()]


# With the changelog's step that keeps a number's weights.
SETTINGS = load_settings(GOLDEN / "config.yaml", ["features.score={kind: number, transform: none}"])
VECTORS = json_lines("vectors.jsonl")
EVENTS = [vector["event"] for vector in VECTORS]


def expected(encoding="float32"):
    return pytest.approx([vector["prediction"][encoding] for vector in VECTORS], abs=1e-6)


def golden_log(name):
    rows = json_lines(name)
    return MemoryLog(
        [
            LogEntry(at, key.encode(), zlib.decompress(base64.b64decode(text)))
            for at, key, text in rows
        ]
    )
