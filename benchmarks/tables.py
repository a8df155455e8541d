"""Time tables beside the same rows as events, and measure the memory of `fit`."""

import argparse
import copy
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import stream_ftrl
from benchmarks.common import (
    ROOT,
    STREAM_FTRL,
    Command,
    kafka,
    race,
    run,
    run_for_peak,
    scratch,
    warm_up,
)
from benchmarks.interface.entries import LABELS, once, warm
from benchmarks.interface.shop import START
from benchmarks.interface.workload import Sizes, Workload
from stream_ftrl.config.base import DAY, HOUR

DATA = ROOT.parent / "shared/data"
KUAIRAND = DATA / "kuairand/log.parquet"
AVAZU = DATA / "avazu/train.csv.gz"
AVAZU_HOUR = "%y%m%d%H"
SETTINGS = """name: tables
features: {"*": category, id: ignore}
sampling: {negative_rate: 1}
join: {outage_guard: false}
"""
REPEATS = 3
ROW_GROUP = 122_880


def shop(rows: int) -> Workload:
    """Return the simulated shop, which has text ids, small integers, floats, lists and gaps."""
    return Workload(Sizes(rows, batch=200, candidates=0), broker=kafka)


def print_beside_replay(log: str, commands: dict[str, Command], config: Path) -> None:
    """Run the commands in turns as whole processes, and print each beside the one named replay."""
    reports = {name: config.with_name(f"{name}.json") for name in commands}
    whole = {
        name: [*STREAM_FTRL, *words, "-c", config, "--report", reports[name]]
        for name, words in commands.items()
    }
    costs = race(whole, REPEATS)
    replay = costs["replay"]
    for name, cost in costs.items():
        report = json.loads(reports[name].read_text())
        print(
            f"{log}, {name}: {cost}; {cost.seconds / replay.seconds:.2f} times the replay, "
            f"{cost.cpu_seconds / replay.cpu_seconds:.2f} times its CPU; "
            f"log loss {report['log_loss']:.5f}, {report['model_digest'][:8]}",
            flush=True,
        )


def files(_config: Path, rows: int = 2_000_000) -> None:
    """`fit` of the shop's CSV and Parquet, with distinct times and by the hour, beside a replay."""
    with shop(rows) as work:
        table = work.shop.table
        hours = table["timestamp"].to_numpy() // HOUR * HOUR
        hourly = copy.copy(work.shop)
        hourly.table = table.drop_columns("timestamp").append_column("timestamp", [hours])
        tables = {
            "CSV": work.csv,
            "Parquet": work.parquet,
            "CSV by the hour": hourly.write_csv(work.directory / "hourly.csv"),
            "Parquet by the hour": hourly.write_parquet(work.directory / "hourly.parquet"),
        }
        shown, clicks = work.streams.values()
        commands = {"replay": ["replay", "--flush", "--impressions", shown, "--clicks", clicks]}
        commands |= {f"fit of {name}": ["fit", path, *LABELS] for name, path in tables.items()}
        print_beside_replay(f"{rows:,} simulated rows", commands, work.config)


def real(config: Path, _rows: int = 0) -> None:
    """`fit` of each real log, which is always whole, beside a replay."""
    with_times = config.with_name("avazu.parquet")  # `produce` knows no time_format
    log = pd.read_csv(AVAZU, dtype=str)
    log.assign(hour=pd.to_datetime(log["hour"], format=AVAZU_HOUR)).to_parquet(with_times)
    streams = "--impressions", config.with_name("shown"), "--clicks", config.with_name("clicks")
    for name, table, source, time, options in (
        ("KuaiRand", KUAIRAND, KUAIRAND, "time", []),
        ("Avazu", AVAZU, with_times, "hour", ["--set", f"impressions.time_format={AVAZU_HOUR}"]),
    ):
        run([*STREAM_FTRL, "produce", "-c", config, "--csv", source, "--time", time, *streams])
        commands = {
            "replay": ["replay", *streams, "--flush"],
            "fit": ["fit", table, "--label", "click", "--time", time, *options],
        }
        print_beside_replay(name, commands, config)


def frame(config: Path, rows: int = 300_000) -> None:
    """Five simulated integer columns, through the Python API, without start-up."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame({f"f{n}": rng.integers(0, 10 ** (n + 1), rows) for n in range(5)})
    bare = features.assign(click=rng.random(rows) < 0.02 * features["f0"])
    timed = bare.assign(impression_id=range(rows), timestamp=range(10**12, 10**12 + 5 * rows, 5))
    heads = timed[["impression_id", "timestamp"]]
    streams = {side: config.with_name(side) for side in ("impressions", "clicks")}
    events = heads.assign(features=features.to_dict("records"))
    events.to_json(streams["impressions"], orient="records", lines=True)
    heads[timed["click"]].to_json(streams["clicks"], orient="records", lines=True)
    passes = {
        "replay": partial(stream_ftrl.replay, config, **streams, flush=True, served=False),
        "fit": partial(stream_ftrl.fit, config, timed, label="click", served=False),
        "fit, no ids or times": partial(stream_ftrl.fit, config, bare, label="click", served=False),
    }
    digests = {name: learn().report["model_digest"][:8] for name, learn in passes.items()}
    costs = race({name: partial(once, learn) for name, learn in passes.items()}, REPEATS)
    for name, cost in costs.items():
        print(
            f"{name}: {digests[name]}, {1e6 * cost.seconds / rows:.2f} µs a row, "
            f"{1e6 * cost.cpu_seconds / rows:.2f} µs of CPU",
            flush=True,
        )


def scoring(_config: Path, rows: int = 20_000) -> None:
    """`predict_batch` of 200 of the shop's rows, as frames and as dicts, with and without lists."""
    with shop(rows) as work:
        shapes = {"lists": work.shop.table, "no lists": pyarrow.csv.read_csv(work.csv)}
        for shape, whole in shapes.items():
            table = whole.drop_columns(["click", "timestamp"]).slice(0, work.sizes.batch)
            forms = {
                "dicts": [{"features": row} for row in table.to_pylist()],
                "pandas": table.to_pandas(),
                "Polars": polars.from_arrow(table),
                "Arrow": table,
            }
            costs = {name: warm(work.scorer.predict_batch, form) for name, form in forms.items()}
            times = ", ".join(f"{name} {1e3 * cost.seconds:.2f} ms" for name, cost in costs.items())
            print(f"{len(table)} rows of {table.num_columns} columns, {shape}: {times}", flush=True)


def memory(config: Path, rows: int | None = None) -> None:
    """Copies of KuaiRand, so that the model does not grow. Newest first, they need a sort."""
    log = pyarrow.parquet.read_table(KUAIRAND).slice(0, rows)
    times = log["time"].cast(pa.timestamp("ms")).cast(pa.int64()).to_numpy()
    for copies, order in ((1, "in order"), (10, "in order"), (10, "newest first")):
        folder = config.with_name(f"{copies} {order}")
        folder.mkdir()
        for number in range(copies):
            days = 15 * (number if order == "in order" else -number)
            moved = log.drop_columns("time").append_column("time", [times + days * DAY])
            pyarrow.parquet.write_table(moved, folder / f"{number}.parquet", ROW_GROUP)
        print(f"{copies * len(log):,} rows, {order}: {peak_of_fit(config, folder)}", flush=True)


def wide(config: Path, rows: int = 1_000_000) -> None:
    """600 simulated columns of 50 values each, in no order of time, in row groups and in one."""
    rng = np.random.default_rng(0)
    # Each column is a view of the same draws, from another start.
    draws = rng.integers(50, size=rows + 600 * 9973, dtype=np.int32)
    features = {f"f{number}": draws[number * 9973 :][:rows] for number in range(600)}
    heads = {"time": START + rng.integers(DAY, size=rows), "click": rng.random(rows) < 0.1}
    path = config.with_name("wide.parquet")
    for group in sorted({min(ROW_GROUP, rows), rows}):
        pyarrow.parquet.write_table(pa.table(heads | features), path, group)
        shape = f"{rows:,} unsorted rows of 600 columns, in groups of {group:,}"
        print(f"{shape}: {peak_of_fit(config, path)}", flush=True)


def peak_of_fit(config: Path, table: Path) -> str:
    command = [*STREAM_FTRL, "fit", "-c", config, table, "--label", "click", "--time", "time"]
    cost, peak = run_for_peak(command)
    return f"peak {peak:,.0f} MiB, {cost}"


PARTS = {part.__name__: part for part in (files, real, frame, scoring, memory, wide)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, help="in place of each part's own number")
    arguments = parser.parse_args()
    if not PARTS.keys() >= set(arguments.parts):
        parser.error(f"the parts are: {', '.join(PARTS)}")
    warm_up()
    for name in arguments.parts or PARTS:
        if name in ("real", "memory") and not DATA.is_dir():
            print(f"{name}: skipped, since {DATA} does not hold the real logs")
            continue
        with scratch() as directory:
            config = directory / "config.yaml"
            config.write_text(SETTINGS)
            if arguments.rows:
                PARTS[name](config, arguments.rows)
            else:
                PARTS[name](config)


if __name__ == "__main__":
    main()
