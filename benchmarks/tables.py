"""`fit` beside a replay of the same rows, and its memory at ten times the rows.
`python -m benchmarks.tables [frame] [real] [memory] [wide]`"""

import json
import os
import subprocess
import sys
import time

import duckdb
import numpy as np
import pandas as pd

import stream_ftrl
from benchmarks.common import ROOT, STREAM_FTRL, Cost, median, race, run, scratch

DATA = ROOT.parent / "shared/data"
KUAIRAND = DATA / "kuairand/log.parquet"
SETTINGS = """name: tables
features: {"*": category, id: ignore}
sampling: {negative_rate: 1}
join: {outage_guard: false}
"""
TABLES = {
    "KuaiRand": (KUAIRAND, "time", []),
    "Avazu": (DATA / "avazu/train.csv.gz", "hour", ["--set", "impressions.time_format='%y%m%d%H'"]),
}


def frame(directory, config, rows: int = 300_000) -> None:
    """Five simulated integer columns, through the Python API, without start-up."""
    rng = np.random.default_rng(0)
    features = {f"f{n}": rng.integers(0, 10 ** (n + 1), rows) for n in range(5)}
    bare = pd.DataFrame(features | {"click": rng.random(rows) < 0.02 * features["f0"]})
    timed = bare.assign(impression_id=range(rows), timestamp=range(10**12, 10**12 + 5 * rows, 5))
    files = {side: directory / side for side in ("impressions", "clicks")}
    heads, members = "impression_id, timestamp", f"struct_pack({', '.join(features)}) AS features"
    for side, query in (
        ("impressions", f"SELECT {heads}, {members} FROM timed"),
        ("clicks", f"SELECT {heads} FROM timed WHERE click"),
    ):
        duckdb.sql(f"COPY ({query}) TO '{files[side]}' (FORMAT json)")
    passes = {
        "replay": lambda: stream_ftrl.replay(config, **files, flush=True, served=False),
        "fit": lambda: stream_ftrl.fit(config, timed, label="click", served=False),
        "fit, no ids or times": lambda: stream_ftrl.fit(config, bare, label="click", served=False),
    }
    costs, digests = {name: [] for name in passes}, {}
    for _ in range(4):
        for name, learn in passes.items():
            wall, cpu = time.perf_counter(), time.process_time()
            digests[name] = learn().report["model_digest"][:8]
            costs[name].append(Cost(time.perf_counter() - wall, time.process_time() - cpu))
    for name, (_, *warm) in costs.items():
        wall, cpu = (1e6 * seconds / rows for seconds in median(warm)[:2])
        print(f"{name}: {digests[name]}, {wall:.2f} µs a row, {cpu:.2f} µs of CPU", flush=True)


def real(directory, config) -> None:
    files = "--impressions", directory / "impressions", "--clicks", directory / "clicks"
    for name, (table, column, options) in TABLES.items():
        log = table
        if options:  # `produce` knows no time_format
            log = directory / "log.parquet"
            duckdb.sql(
                f"COPY (SELECT * REPLACE (strptime(hour, '%y%m%d%H') AS hour) "
                f"FROM read_csv('{table}', all_varchar = true)) TO '{log}'"
            )
        run([*STREAM_FTRL, "produce", "-c", config, "--csv", log, "--time", column, *files])
        commands = {
            "fit": ["fit", table, "--label", "click", "--time", column, *options],
            "replay": ["replay", *files, "--flush"],
        }
        whole = {
            key: [*STREAM_FTRL, *own, "-c", config, "--report", directory / key]
            for key, own in commands.items()
        }
        for key, cost in race(whole, 3).items():
            report = json.loads((directory / key).read_text())
            print(
                f"{name} {key}: log loss {report['log_loss']:.5f}, {report['model_digest'][:8]}, "
                f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU",
                flush=True,
            )


def memory(directory, config) -> None:
    """Copies of KuaiRand, so that the model does not grow. Newest first, they need a sort."""
    for copies, order in ((1, "in order"), (10, "in order"), (10, "newest first")):
        table = directory / f"{copies} {order}"
        table.mkdir()
        for copy in range(copies):
            days = 15 * (copy if order == "in order" else -copy)
            duckdb.sql(
                f"COPY (SELECT * REPLACE (epoch_ms(time) + {days}::BIGINT * 86400000 AS time) "
                f"FROM '{KUAIRAND}') TO '{table}/{copy}.parquet'"
            )
        print(f"{copies}x, {order}: {cost_of_fit(config, table)}", flush=True)


def wide(directory, config, rows: int = 1_000_000) -> None:
    """600 simulated columns of 50 values each, in no order of time."""
    table = directory / "wide.parquet"
    columns = ", ".join(f"(hash(hash(n) // {k + 1}) % 50)::INT AS f{k}" for k in range(600))
    query = f"""COPY (SELECT 1700000000000 + (hash(n) % 86400000)::BIGINT AS time,
        hash(-n) % 10 = 0 AS click, {columns} FROM range({rows}) AS numbers(n)) TO '{table}'"""
    # A child's peak starts at its parent's, so another process writes the table.
    run([sys.executable, "-c", "import duckdb, sys; duckdb.sql(sys.argv[1])", query])
    print(f"{rows:,} unsorted rows of 600 columns: {cost_of_fit(config, table)}", flush=True)


def cost_of_fit(config, table) -> str:
    command = [*STREAM_FTRL, "fit", "-c", config, table, "--label", "click", "--time", "time"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return f"peak {usage.ru_maxrss / 1024:.0f} MiB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"


if __name__ == "__main__":
    with scratch() as directory:
        (config := directory / "config.yaml").write_text(SETTINGS)
        parts = {"frame": frame, "real": real, "memory": memory, "wide": wide}
        for part in sys.argv[1:] or parts:
            parts[part](directory, config)
