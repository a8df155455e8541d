"""Wide rows are sorted in bounded memory, and a signal leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.tables import sorting

ORDERS = {
    "shuffled": lambda rng, size: rng.permutation(size),
    "reversed": lambda rng, size: np.arange(size)[::-1],
    "jittered": lambda rng, size: (np.arange(size) + rng.normal(0, 50, size)).argsort(),
    "long ties": lambda rng, size: (np.arange(size) // 9000 + rng.random(size)).argsort(),
}


def sort(order, size):
    rng = np.random.default_rng(0)
    ranks = ORDERS[order](rng, size)
    texts = pa.array([f"{rank}é" * rng.integers(4) for rank in ranks], pa.large_string())
    batches = (texts[first : first + 700] for first in range(0, size, 700))
    found = [text for batch in sorting.by_rank(batches, ranks) for text in batch.to_pylist()]
    assert found == [text for _, text in sorted(zip(ranks, texts.to_pylist(), strict=True))]


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", 50_000)
    monkeypatch.setattr(sorting, "_BATCH_BYTES", 9000)
    monkeypatch.setattr(sorting, "_READ_BYTES", 100)


@pytest.mark.parametrize("size", [0, 1, 20_001])
@pytest.mark.parametrize("order", ORDERS)
def test_rows_come_back_by_rank_from_many_runs(order, size, little_memory):
    sort(order, size)


def test_only_rows_that_are_far_out_of_order_need_the_disk(little_memory, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    sort("jittered", 20_001)
    with pytest.raises(StreamFtrlError, match=r"no room to sort the table in .*absent.*TMPDIR"):
        sort("shuffled", 20_001)


# Every row goes to the disk, and the sort does not end. It tells when it has begun.
ENDLESS = """
import time
from stream_ftrl import cli
from stream_ftrl.tables import sorting

def endless(self, rows):
    print("spilt", flush=True)
    time.sleep(60)

sorting.RUN_BYTES, sorting._Stored.__getitem__ = 0, endless
cli.main()
"""


@pytest.mark.parametrize(
    ("command", "number"), [("fit", signal.SIGINT), ("compare", signal.SIGTERM)]
)
def test_a_signal_within_a_sort_leaves_no_traceback_and_no_file(command, number, tmp_path):
    (spill := tmp_path / "spill").mkdir()
    (config := tmp_path / "c").write_text(json.dumps({"name": "t", "features": {"x": "category"}}))
    for label in (0, 1):  # a title has the file copied, and the second file comes first in time
        (tmp_path / f"{label}.csv").write_text(f"Title\n\nx,y,t\n1,{label},{10**12 - label}\n")
    arguments = [command, "-c", config, tmp_path / "*.csv", "--label", "y", "--time", "t"]
    arguments += ["--no-served"]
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
