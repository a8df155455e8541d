"""Time every command and public call on a small and a large simulated input: `make bench`.

A command runs once, as a whole process. A call runs in this process, with its kernels loaded.
"""

import argparse
import os
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.common import ROOT, Cost, kafka_at, print_header, print_row, warm_up
from benchmarks.interface.entries import ENTRIES, Entry
from benchmarks.interface.workload import Sizes, Workload

SMALL = Sizes(rows=2000, batch=200, candidates=10)


def duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:.2f} s"
    if seconds >= 0.001:
        return f"{1e3 * seconds:.1f} ms"
    return f"{1e6 * seconds:.1f} µs"


def chosen_entries(starts: list[str]) -> list[Entry]:
    """Return the entries whose names start with one of these, and their yardsticks, in order."""
    names = {name for name in ENTRIES if name.startswith(tuple(starts or [""]))}
    if "train" in names:
        names.add("join")  # which writes its input
    names |= {ENTRIES[name].beside for name in names}
    return [entry for name, entry in ENTRIES.items() if name in names]


def measured(entry: Entry, work: Workload) -> tuple[Cost, str]:
    """Return an entry's cost, and its time as text, which says if kernels were compiled."""
    started = time.time()
    cost = entry.measure(work)
    cached = Path(os.environ.get("NUMBA_CACHE_DIR", ROOT / "stream_ftrl")).rglob("*.kernel")
    compiled = any(file.stat().st_mtime > started for file in cached)
    return cost, duration(cost.seconds) + (", compiling" if compiled else "")


def print_entries(entries: list[Entry], small: Workload, large: Workload) -> None:
    print_header("command or call", "small", "large", "its CPU", "a row", "beside")
    costs: dict[str, Cost] = {}
    for entry in entries:
        _, on_small = measured(entry, small)
        if not entry.is_sized:
            print_row(entry.name, on_small, "", "", "", "")
            continue
        cost, on_large = measured(entry, large)
        costs[entry.name] = cost
        a_row = duration(cost.seconds / getattr(large.sizes, entry.per)) if entry.per else ""
        yardstick = costs.get(entry.beside)
        beside = f"{cost.seconds / yardstick.seconds:.1f} times {entry.beside}" if yardstick else ""
        print_row(entry.name, on_small, on_large, duration(cost.cpu_seconds), a_row, beside)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interface", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="how the entries' names start")
    parser.add_argument("--rows", type=int, default=300_000, help="of the large input")
    parser.add_argument("--broker", metavar="HOST:PORT", help="by default, one is started")
    arguments = parser.parse_args()
    entries = chosen_entries(arguments.names)
    if not entries:
        parser.error(f"the entries are: {'; '.join(ENTRIES)}")
    sizes = Sizes(arguments.rows, batch=arguments.rows // 10, candidates=1000)
    warm_up()
    for name, (rows, batch, candidates) in {"Small": SMALL, "Large": sizes}.items():
        print(f"{name}: {rows:,} rows, a batch of {batch:,} events, {candidates:,} candidates.\n")
    with ExitStack() as brokers:
        broker = cache(lambda: brokers.enter_context(kafka_at(arguments.broker)))
        with Workload(SMALL, broker) as small, Workload(sizes, broker) as large:
            print_entries(entries, small, large)


if __name__ == "__main__":
    main()
