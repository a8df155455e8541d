"""`fit` beside a replay of the same rows, and its memory at ten times the rows.
`python -m benchmarks.tables [real] [memory]`"""

import json
import os
import subprocess
import sys

import duckdb

from benchmarks.common import ROOT, STREAM_FTRL, race, run, scratch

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


def real(directory, config) -> None:
    files = "--impressions", directory / "impressions", "--clicks", directory / "clicks"
    for name, (table, time, options) in TABLES.items():
        log = table
        if options:  # `produce` knows no time_format
            log = directory / "log.parquet"
            duckdb.sql(
                f"COPY (SELECT * REPLACE (strptime(hour, '%y%m%d%H') AS hour) "
                f"FROM read_csv('{table}', all_varchar = true)) TO '{log}'"
            )
        run([*STREAM_FTRL, "produce", "-c", config, "--csv", log, "--time", time, *files])
        commands = {
            "fit": ["fit", table, "--label", "click", "--time", time, *options],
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
        command = [*STREAM_FTRL, "fit", "-c", config, table, "--label", "click", "--time", "time"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"failed: {command}")
        print(f"{copies}x, {order}: peak {usage.ru_maxrss / 1024:.0f} MiB", flush=True)


if __name__ == "__main__":
    with scratch() as directory:
        (config := directory / "config.yaml").write_text(SETTINGS)
        for part in sys.argv[1:] or ("real", "memory"):
            {"real": real, "memory": memory}[part](directory, config)
