"""Wide rows are sorted in bounded memory, and a signal leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.tables import labelled
from stream_ftrl.tables.labelled import Columns, LabelledTable
from stream_ftrl.tables.table import SqlTable


def items(blobs):
    return [blobs.item(row) for row in range(blobs.size)]


@pytest.mark.parametrize("size", [0, 1, 8192, 20_001])
def test_rows_come_back_by_rank_from_many_runs(size, monkeypatch):
    monkeypatch.setattr(labelled, "RUN_BYTES", 50_000)
    rng = np.random.default_rng(0)
    ranks, flags = rng.permutation(size), rng.random(size) < 0.5
    left, right = ([rng.bytes(n) for n in rng.integers(0, 9, size)] for _ in "12")
    parts = (slice(first, first + 700) for first in range(0, size, 700))
    batches = ([ranks[p], Blobs.of(left[p]), flags[p], Blobs.of(right[p])] for p in parts)
    found = [
        row
        for a, b, c in labelled.by_rank(batches, size)
        for row in zip(items(a), b, items(c), strict=True)
    ]
    assert found == [row[1:] for row in sorted(zip(ranks, left, flags, right, strict=True))]


def test_long_texts_are_sorted_without_duckdbs_memory():
    times = np.random.default_rng(0).permutation(40_000)
    with closing(SqlTable(pd.DataFrame({"t": 10**12 + times, "y": 0}))) as table:
        rows = LabelledTable(table, Columns("y", "t"), ImpressionSettings())
        table.rows("SET memory_limit = '64MB'; SET max_temp_directory_size = '1MB'")
        found = [
            int(texts.item(row)[-13:])
            for (texts,) in rows.batches("repeat('x', 2500) || time", "number % 7 > 0")
            for row in range(texts.size)
        ]
    assert found == sorted(10**12 + times[np.arange(len(times)) % 7 > 0])


# The first pass becomes a query that spills and does not end. A thread tells when it has spilt.
ENDLESS = """
import os, pathlib, threading, time
from stream_ftrl import cli
from stream_ftrl.tables.labelled import LabelledTable

def tell():
    while not any(pathlib.Path(os.environ["TMPDIR"]).glob("*/*")):
        time.sleep(0.01)
    print("spilt", flush=True)

def endless(self, table, *rest):
    threading.Thread(target=tell, daemon=True).start()
    table.rows('''SET memory_limit = '20MB'; CREATE TABLE big AS SELECT hash(range) AS n
        FROM range(4000000); SELECT sum(hash(range)) FROM range(1000000000000)''')

LabelledTable.__init__ = endless
cli.main()
"""


@pytest.mark.parametrize(
    ("command", "number"), [("fit", signal.SIGINT), ("compare", signal.SIGTERM)]
)
def test_a_signal_within_a_query_leaves_no_traceback_and_no_file(command, number, tmp_path):
    (spill := tmp_path / "spill").mkdir()
    (config := tmp_path / "c").write_text(json.dumps({"name": "t", "features": {"x": "category"}}))
    duckdb.sql(f"COPY (SELECT 1 AS x, 1 AS y) TO '{tmp_path}/t.parquet'")
    arguments = [command, "-c", config, tmp_path / "t.parquet", "--label", "y"]
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS, *arguments],
        env=os.environ | {"TMPDIR": str(spill)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline() == b"spilt\n"
            process.send_signal(number)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, errors, list(spill.iterdir())) == (128 + number, b"", [])
