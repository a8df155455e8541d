"""Events a second beside the peers, as whole processes: `make bench`."""

import argparse
import compileall
import re
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import large_model, logs
from benchmarks.common import (
    MINIMAL,
    ROOT,
    STREAM_FTRL,
    Cost,
    cpu_seconds,
    deployed,
    kafka,
    median,
    race,
    run,
    scratch,
)
from benchmarks.formats import replay_formats
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.tools.warmup import compile_kernels
from tests.brokers.base import Broker
from tests.harness import Deployment
from tests.traffic import Traffic

PEER = [sys.executable, "-m", "benchmarks.peers"]
RIVER_SLICE = 2000
KEYED = [
    f"--set={side}.{setting}"
    for side in ("impressions", "clicks")
    for setting in ("id=$key", "time=$timestamp", "request_id=null")
]


def show(
    name: str, cost: Cost, events: int, beside: Cost | None = None, target: float | None = None
) -> None:
    times = f"{cost.seconds:5.1f} s wall {cost.cpu_seconds:5.1f} s CPU"
    ratio = f"  {beside.seconds / cost.seconds:.2f} times the speed" if beside else ""
    goal = f" (target {target})" if target else ""
    print(f"{name:<44}{times} {events / cost.seconds:>10,.0f} events/s{ratio}{goal}", flush=True)


def replay_command(impressions: Path, clicks: Path) -> list[object]:
    inputs = "--impressions", impressions, "--clicks", clicks
    return [*STREAM_FTRL, "replay", "-c", MINIMAL, "--flush", *inputs]


def plainly(command: list[object]) -> list[object]:
    return [*command[:-4], "--no-served", *command[-4:]]


def replay_of(directory: Path, name: str, traffic: Traffic, events: int) -> list[object]:
    impressions, clicks = directory / f"{name}.impressions", directory / f"{name}.clicks"
    write_lines(traffic.batches(events), impressions, clicks)
    return plainly(replay_command(impressions, clicks))


def with_iso_times(command: list[object]) -> list[object]:
    def as_text(found: re.Match[bytes]) -> bytes:
        moment = datetime.fromtimestamp(int(found[1]) / 1000, UTC)
        return b'"timestamp":"%s"' % moment.isoformat(timespec="milliseconds").encode()

    copies = {path: Path(f"{path}.iso") for path in (command[-3], command[-1])}
    for path, copy in copies.items():
        copy.write_bytes(re.sub(rb'"timestamp":(\d+)', as_text, Path(path).read_bytes()))
    return [copies.get(part, part) for part in command]


def cold_scorer(repeats: int) -> None:
    program = (
        "import sys, stream_ftrl; stream_ftrl.Scorer.load(sys.argv[1]).predict({'features': {}})"
    )
    weights = ROOT / "tests/golden/weights-1-float32.safetensors"
    with scratch() as caches:
        command = sys.executable, "-c", program, weights
        cost = median(
            [run(["env", f"NUMBA_CACHE_DIR={caches}/{n}", *command]) for n in range(repeats)]
        )
    print(
        f"A scorer's first prediction with a cold cache: {cost.seconds:.1f} s wall, "
        f"{cost.cpu_seconds:.1f} s CPU (target 6 s)"
    )


def files(events: int, repeats: int) -> None:
    name, rows = logs.labelled_rows()
    with scratch() as directory:
        served = replay_command(*logs.write_streams(rows, events, directory / "one"))
        mixed = replay_command(*logs.write_streams(rows, events, directory / "mixed", mixed=True))
        ours = plainly(served)
        theirs = [*PEER, "vowpal_wabbit", str(logs.write_joined(rows, events, directory / "rows"))]
        assert float(subprocess.check_output(theirs)) == events
        works = {"mixed": plainly(mixed), "served": served, "ISO": with_iso_times(ours)}
        costs = race({"theirs": theirs, "ours": ours, **works}, repeats)
        show("Vowpal Wabbit --ftrl, linear", costs["theirs"], events)
        show(f"replay of {name} rows, 8 factors", costs["ours"], events, costs["theirs"], 1.5)
        show("with optional members and three layouts", costs["mixed"], events, costs["ours"], 0.8)
        show("with the served loss", costs["served"], events, costs["ours"], 0.75)
        show("with ISO times", costs["ISO"], events, costs["ours"])
        river = [*PEER, "river", str(ours[-3]), str(ours[-1]), str(RIVER_SLICE)]
        slow = statistics.median(float(subprocess.check_output(river)) for _ in range(repeats))
        ratio = slow * events / costs["ours"].seconds
        print(f"River: {1 / slow:,.0f} events/s. The replay is {ratio:,.0f} times as fast.")

        start = race(
            {"help": [*STREAM_FTRL, "--help"], "tiny": replay_of(directory, "tiny", Traffic(), 10)},
            5,
        )
        print(f"--help: {start['help'].seconds:.2f} s. Ten events: {start['tiny'].seconds:.2f} s.")


def growth(events: int, repeats: int) -> None:
    """Start-up is taken off, since it would flatter the longer run."""
    with scratch() as directory:
        dense = replay_of(
            directory, "dense", Traffic(events_per_second=200, click_rate=0.3), events
        )
        commands = {
            "start": replay_of(directory, "tiny", Traffic(), 10),
            "base": replay_of(directory, "base", Traffic(), events),
            "long": replay_of(directory, "long", Traffic(), 10 * events),
            "few clicks": dense,
            "many clicks": [*dense, "--set=join.window=100m", "--set=join.grace=50m"],
        }
        costs = race(commands, repeats)
    net = {name: cost.seconds - costs["start"].seconds for name, cost in costs.items()}
    print(f"10 times the events: cost an event {net['long'] / 10 / net['base'] - 1:+.0%}")
    print(
        f"10 times the clicks held: cost an event {net['many clicks'] / net['few clicks'] - 1:+.0%}"
    )


def backfill(deployment: Deployment, events: int, options: list[str]) -> Cost:
    """From the start of `run` until it has labelled all and written its last checkpoint."""
    name, started = f"{deployment.name}-{len(deployment.processes)}", time.perf_counter()
    trainer = deployment.start("run", f"--set=name={name}", *options)
    trainer.says("caught up with the log")
    cpu = cpu_seconds(trainer.child.pid)
    labelled = trainer.metric("impressions_total")
    trainer.stop()
    assert labelled > 0.99 * events and "wrote checkpoint" in trainer.log
    return Cost(time.perf_counter() - started, cpu)


def through_kafka(broker: Broker, events: int, repeats: int, partitions: int) -> Cost:
    with deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=6 * partitions)
        deployment.clicks = deployment.clicks._replace(partitions=4 * partitions)
        deployment.configure(
            sampling={"negative_rate": 0.1},
            checkpoints={"interval": "2s"},
        )
        total = sum(
            deployment.write(Traffic(click_rate=0.02, events_per_second=1000).batches(events))
        )
        deployment.close_clicks(int(Traffic(events_per_second=1000).time_of(events)))
        bare = [
            *PEER,
            "bare_loop",
            broker.address,
            total,
            deployment.impressions.name,
            deployment.clicks.name,
        ]
        run(bare)  # warms the broker
        rounds = [
            (run(bare), backfill(deployment, events, []), backfill(deployment, events, KEYED))
            for _ in range(repeats)
        ]
        loop, plain, keyed = map(median, zip(*rounds, strict=True))
        show(
            f"bare confluent-kafka loop, {6 * partitions} + {4 * partitions} partitions",
            loop,
            events,
        )
        show("run, r = 0.1", plain, events, loop, 0.7)
        show("run, id from the key, time from the record", keyed, events, loop)
        for topic in (deployment.impressions.name, deployment.clicks.name):
            deployment.cluster.client.delete_topics([topic])[topic].result()
        return plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["files", "kafka", "checkpoint", "cold"])
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--kafka-events", type=int, default=3_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "stream_ftrl", quiet=1)  # as installing it does
    compile_kernels()
    if "files" in arguments.parts:
        files(arguments.events, arguments.repeats)
    if "kafka" in arguments.parts:
        with kafka() as broker:
            few = through_kafka(broker, arguments.kafka_events, arguments.repeats, 1)
            costs = replay_formats(broker, arguments.kafka_events, arguments.repeats)
            for name, cost in costs.items():
                beside = () if name == "json" else (costs["json"], 0.8)
                show(f"replay from Kafka, {name}", cost, arguments.kafka_events, *beside)
            if "growth" in arguments.parts:
                many = through_kafka(broker, arguments.kafka_events, arguments.repeats, 10)
                print(
                    f"10 times the partitions: cost an event {many.seconds / few.seconds - 1:+.0%}"
                )
    if "checkpoint" in arguments.parts:
        large_model.main()
    if "cold" in arguments.parts:
        cold_scorer(arguments.repeats)
    if "growth" in arguments.parts:
        growth(arguments.events, arguments.repeats)


if __name__ == "__main__":
    main()
