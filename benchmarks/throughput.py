"""Speed and memory beside the peers and the targets, as whole processes: `make bench`.

The sides of a row take turns, and each figure is a median. Name parts to run only those.
"""

import argparse
import re
import statistics
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import logs
from benchmarks.common import (
    MINIMAL,
    ROOT,
    STREAM_FTRL,
    Command,
    Cost,
    cpu_seconds,
    delete_topics,
    deployed,
    kafka_at,
    median,
    print_header,
    print_row,
    race,
    run,
    run_for_peak,
    scratch,
    warm_up,
)
from benchmarks.formats import replay_formats
from stream_ftrl.config.loading import load_settings
from tests.harness import Deployment
from tests.traffic import Traffic

PEER = [sys.executable, "-m", "benchmarks.peers"]
BARE_LOOP = "a confluent-kafka loop that only reads"
RIVER_EVENTS = 2000
SLATES_TARGET = 600  # MiB
KEYED = [
    f"--set={side}.{setting}"
    for side in ("impressions", "clicks")
    for setting in ("id=$key", "time=$timestamp", "request_id=null")
]


# Rows of the table


def print_speed(work: str, ours: Cost, peer: str, theirs: Cost, target: float = 0) -> None:
    """Print a row whose target, if any, is the least speed beside the peer's."""
    ratio = theirs.seconds / ours.seconds
    verdict = (f"at least {target}", yes_or_no(ratio >= target)) if target else ("", "")
    print_row(work, ours, peer, theirs, f"{ratio:.2f} times its speed", *verdict)


def print_slowdown(work: str, ours: Cost, base: str, theirs: Cost, target: float = 0) -> None:
    """Print a row whose target, if any, is the longest time beside the base's."""
    ratio = ours.seconds / theirs.seconds
    verdict = (f"at most {target}", yes_or_no(ratio <= target)) if target else ("", "")
    print_row(work, ours, base, theirs, f"{ratio:.2f} times as long", *verdict)


def yes_or_no(met: bool) -> str:
    return "yes" if met else "**no**"


# Commands


def replay(files: tuple[Path, Path], *options: str, config: Path = MINIMAL) -> Command:
    inputs = ["--impressions", files[0], "--clicks", files[1]]
    return [*STREAM_FTRL, "replay", "-c", config, "--flush", *inputs, *options]


def check_digests(replays: Iterable[Cost]) -> None:
    """Exit unless all of these printed the same model digest."""
    digests = {re.search(r"digest\W+([0-9a-f]+)", cost.output)[1] for cost in replays}
    if len(digests) != 1:
        sys.exit(f"the same events gave different models: {sorted(digests)}")


@contextmanager
def loaded_topics(sizes: Namespace) -> Iterator[tuple[Deployment, Command]]:
    """Write a simulated log to Kafka. Yield its deployment, and the bare loop that reads it."""
    defaults = load_settings(MINIMAL)
    with kafka_at(sizes.broker) as broker, deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=6)
        deployment.clicks = deployment.clicks._replace(partitions=4)
        deployment.configure(
            sampling={"negative_rate": 0.1},
            checkpoints={"interval": f"{defaults.checkpoints.interval}ms"},
            weights={"interval": f"{defaults.weights.interval}ms"},
        )
        traffic = Traffic(click_rate=0.02, events_per_second=1000)
        records = sum(deployment.write(traffic.batches(sizes.events)))
        deployment.close_clicks(int(traffic.time_of(sizes.events)))
        topics = [deployment.impressions.name, deployment.clicks.name]
        bare_loop = [*PEER, "bare_loop", broker.address, records, *topics]
        try:
            run(bare_loop)  # warms the broker
            yield deployment, bare_loop
        finally:
            delete_topics(deployment)


def backfill(deployment: Deployment, events: int, *options: str) -> Cost:
    """Time `run` from its start until it has labelled the log and written its checkpoint."""
    name = f"{deployment.name}-{uuid.uuid4().hex[:8]}"
    started = time.perf_counter()
    trainer = deployment.start("run", f"--set=name={name}", *options)
    trainer.says("caught up with the log")
    cpu = cpu_seconds(trainer.child.pid)
    labelled = trainer.metric("impressions_total")
    trainer.stop()
    seconds = time.perf_counter() - started
    assert labelled == events, trainer.log
    return Cost(seconds, cpu, f"digest {deployment.newest(name)['model_digest']}")


# The parts that have targets


def files(sizes: Namespace) -> None:
    """Replay files beside Vowpal Wabbit, then with the served loss and the fresh layer."""
    origin, rows = logs.labelled_rows()
    with scratch() as directory:
        whole = logs.write_streams(rows, sizes.events, directory / "whole")
        whole_joined = logs.write_joined(rows, sizes.events, directory / "whole.vw")
        sides = {
            "linear": [*PEER, "vowpal_wabbit", whole_joined],
            "plain": replay(whole, "--no-served"),
            "served": replay(whole),
            "fresh": replay(whole, "--set=fresh.enabled=true"),
            "quadratic": [*PEER, "vowpal_wabbit", whole_joined, "-q", "::"],
        }
        costs = race(sides, sizes.repeats)
    assert float(costs["linear"].output) == sizes.events
    assert float(costs["quadratic"].output) == sizes.events
    plain = costs["plain"]
    check_digests([plain, costs["served"], costs["fresh"]])
    work = f"{sizes.events:,} {origin} rows from files, 8 factors, `--no-served`"
    print_speed(work, plain, "Vowpal Wabbit `--ftrl`, linear", costs["linear"], 1.25)
    print_speed("the same", plain, "Vowpal Wabbit `--ftrl -q ::`", costs["quadratic"], 6)
    print_slowdown("the same with the served loss", costs["served"], "without", plain, 1.15)
    print_slowdown("with the fresh layer too", costs["fresh"], "without either", plain, 1.7)


def kafka(sizes: Namespace) -> None:
    """Read Kafka with `replay` and with `run`, beside a loop that only reads."""
    with loaded_topics(sizes) as (deployment, bare_loop):
        sides = {
            "loop": bare_loop,
            "replay": [*STREAM_FTRL, "replay", "-c", deployment.config, "--flush"],
            "run": lambda: backfill(deployment, sizes.events),
        }
        costs = race(sides, sizes.repeats)
    check_digests([costs["replay"], costs["run"]])
    work = f"`replay` of {sizes.events:,} from Kafka, 2% clicked, r = 0.1"
    print_speed(work, costs["replay"], BARE_LOOP, costs["loop"], 0.8)
    print_speed("`run` on the same", costs["run"], BARE_LOOP, costs["loop"], 0.8)


def slates(sizes: Namespace) -> None:
    """Measure the peak resident memory of a replay of slates, with the default settings."""
    work = f"{sizes.slates:,} slates of {logs.SLATE_ITEMS} items, with 4 kB of context"
    with scratch() as directory:
        config = directory / "slates.yaml"
        config.write_text(logs.SLATE_SETTINGS)
        for fields, context in ((40, "40 fields and a long text"), (211, "211 short fields")):
            streams = logs.write_slates(sizes.slates, fields, directory / "slates")
            runs = [run_for_peak(replay(streams, config=config)) for _ in range(sizes.repeats)]
            cost = median([cost for cost, _ in runs])
            peak = statistics.median(peak for _, peak in runs)
            verdict = f"at most {SLATES_TARGET} MiB", yes_or_no(peak <= SLATES_TARGET)
            print_row(f"{work}: {context}", cost, "", "", f"{peak:,.0f} MiB", *verdict)


def fields(sizes: Namespace) -> None:
    """Replay the same number of features under "*", from 2,000 fields and from 200."""
    features = 4 * sizes.events
    shapes = {"narrow": (200, 200), "wide": (2000, 2000), "sparse": (2000, 200)}
    with scratch() as directory:
        sides = {}
        for shape, (names, present) in shapes.items():
            rows = logs.wide_rows(names, present)
            sides[shape] = replay(logs.write_streams(rows, features // present, directory / shape))
        costs = race(sides, sizes.repeats)
    work = f'{features:,} features under `"*"`, in events of 2,000 fields'
    print_slowdown(work, costs["wide"], "of 200 fields", costs["narrow"])
    work = "the same, in events that each have 200 of the 2,000"
    print_slowdown(work, costs["sparse"], "of 200 fields", costs["narrow"])


# Further parts


def layouts(sizes: Namespace) -> None:
    """Replay the same rows as other producers would write them."""
    _, rows = logs.labelled_rows()
    with scratch() as directory:
        plain = logs.write_streams(rows, sizes.events, directory / "plain")
        mixed = logs.write_streams(rows, sizes.events, directory / "mixed", mixed=True)
        iso = logs.with_iso_times(plain[0]), logs.with_iso_times(plain[1])
        streams = {"plain": plain, "mixed": mixed, "iso": iso}
        sides = {name: replay(each, "--no-served") for name, each in streams.items()}
        costs = race(sides, sizes.repeats)
    check_digests([costs["plain"], costs["iso"]])
    work = f"{sizes.events:,} rows from files, with optional members and three layouts"
    print_slowdown(work, costs["mixed"], "one layout", costs["plain"])
    print_slowdown("with ISO 8601 times", costs["iso"], "epoch times", costs["plain"])


def river(sizes: Namespace) -> None:
    """Replay files beside River's factorization machine, whose time is scaled up from a part."""
    _, rows = logs.labelled_rows()
    with scratch() as directory:
        streams = logs.write_streams(rows, sizes.events, directory / "rows")
        sides = {
            "ours": replay(streams, "--no-served"),
            "river": [*PEER, "river", *streams, RIVER_EVENTS],
        }
        costs = race(sides, sizes.repeats)
    seconds = float(costs["river"].output) * sizes.events
    peer = f"River's `FMClassifier`, scaled up from {RIVER_EVENTS:,}"
    print_speed(f"{sizes.events:,} rows from files", costs["ours"], peer, Cost(seconds, seconds))


def keyed(sizes: Namespace) -> None:
    """Read Kafka with `run`, which takes the id from the key and the time from the record."""
    with loaded_topics(sizes) as (deployment, bare_loop):
        sides = {"loop": bare_loop, "run": lambda: backfill(deployment, sizes.events, *KEYED)}
        costs = race(sides, sizes.repeats)
    work = f"`run` on {sizes.events:,}, with the id from the key and the time from the record"
    print_speed(work, costs["run"], BARE_LOOP, costs["loop"])


def formats(sizes: Namespace) -> None:
    """Replay the same events from Kafka as JSON, Avro and Protobuf."""
    with kafka_at(sizes.broker) as broker:
        costs = replay_formats(broker, sizes.events, sizes.repeats)
    work = f"`replay` of {sizes.events:,} from Kafka, as Avro"
    print_slowdown(work, costs["avro"], "as JSON", costs["json"])
    print_slowdown("the same as Protobuf", costs["protobuf"], "as JSON", costs["json"])


def cold(sizes: Namespace) -> None:
    """Time a scorer's first prediction, with an empty kernel cache and with a full one."""
    program = (
        "import sys, stream_ftrl; stream_ftrl.Scorer.load(sys.argv[1]).predict({'features': {}})"
    )
    command = [sys.executable, "-c", program, ROOT / "tests/golden/weights-1-float32.safetensors"]

    def with_empty_cache() -> Cost:
        with scratch() as cache:
            return run(["env", f"NUMBA_CACHE_DIR={cache}", *command])

    costs = race({"cold": with_empty_cache, "warm": command}, sizes.repeats)
    work = "a scorer's first prediction, with a cold kernel cache"
    print_slowdown(work, costs["cold"], "a warm one", costs["warm"])


DEFAULT_PARTS = (files, kafka, slates, fields)
PARTS = {part.__name__: part for part in (*DEFAULT_PARTS, layouts, river, keyed, formats, cold)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:<9}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, the first four")
    parser.add_argument("--events", type=int, default=8_000_000)
    parser.add_argument("--slates", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--broker", metavar="HOST:PORT", help="by default, one is started")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    warm_up()
    print_header("work", "time", "beside", "its time", "measured", "target", "met")
    for part in [PARTS[name] for name in arguments.parts] or DEFAULT_PARTS:
        part(arguments)


if __name__ == "__main__":
    main()
