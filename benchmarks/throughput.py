"""Events a second beside the peers, as whole processes on simulated traffic: `make bench`."""

import argparse
import compileall
import json
import re
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import large_model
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
from stream_ftrl.simulate.messages import write_lines
from stream_ftrl.simulate.traffic import Traffic
from stream_ftrl.simulate.warmup import compile_kernels
from tests.brokers.base import Broker
from tests.harness import Deployment

PEER = [sys.executable, "-m", "benchmarks.peers"]
RIVER_SLICE = 2000
KEYED = [
    f"--set={side}.{setting}"
    for side in ("impressions", "clicks")
    for setting in ("id=$key", "time=$timestamp", "request_id=null")
]


def show(name: str, cost: Cost, events: int, remark: str = "") -> None:
    speed, cpu = events / cost.seconds, 1e6 * cost.cpu_seconds / events
    print(
        f"{name:<46}{cost.seconds:6.1f} s {speed:>10,.0f} events/s {cpu:5.2f} µs CPU  {remark}",
        flush=True,
    )


def replay_of(directory: Path, name: str, traffic: Traffic, events: int) -> list[object]:
    impressions, clicks = directory / f"{name}.impressions", directory / f"{name}.clicks"
    write_lines(traffic.batches(events), impressions, clicks)
    return [
        *STREAM_FTRL,
        "replay",
        "-c",
        MINIMAL,
        "--flush",
        "--impressions",
        impressions,
        "--clicks",
        clicks,
    ]


def write_joined_rows(path: Path, events: int) -> None:
    """The same rows for Vowpal Wabbit, in the short form that it parses fastest."""
    with path.open("w") as file:
        for batch in Traffic().batches(events, drain=False):
            for value, label in zip(batch.impressions.values, batch.labels.tolist(), strict=True):
                words = [
                    f"{name[-2:]}={text}" for name, text in json.loads(value)["features"].items()
                ]
                file.write(f"{1 if label else -1} | {' '.join(words)}\n")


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
    print(f"A scorer's first prediction with a cold cache: {cost.seconds:.1f} s")


def files(events: int, repeats: int) -> None:
    with scratch() as directory:
        ours = replay_of(directory, "base", Traffic(), events)
        write_joined_rows(directory / "rows", events)
        theirs = [*PEER, "vowpal_wabbit", str(directory / "rows")]
        assert float(subprocess.check_output(theirs)) == events
        costs = race({"ours": ours, "theirs": theirs, "ISO": with_iso_times(ours)}, repeats)
        show("Vowpal Wabbit --ftrl, linear", costs["theirs"], events)
        ratio = costs["theirs"].seconds / costs["ours"].seconds
        show("file replay, 8 factors", costs["ours"], events, f"{ratio:.2f} times its speed")
        ratio = costs["ISO"].seconds / costs["ours"].seconds
        show("the same with ISO times", costs["ISO"], events, f"{ratio:.2f} times as long")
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
        for name, cost in (
            ("run, r = 0.1", plain),
            ("run, id from the key, time from the record", keyed),
        ):
            show(name, cost, events, f"{loop.seconds / cost.seconds:.0%} of its speed")
        for topic in (deployment.impressions.name, deployment.clicks.name):
            deployment.cluster.client.delete_topics([topic])[topic].result()
        return plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["files", "kafka", "checkpoint", "cold"])
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--kafka-events", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "stream_ftrl", quiet=1)  # as installing it does
    compile_kernels()
    if "files" in arguments.parts:
        files(arguments.events, arguments.repeats)
    if "kafka" in arguments.parts:
        with kafka() as broker:
            few = through_kafka(broker, arguments.kafka_events, arguments.repeats, 1)
            costs = replay_formats(broker, arguments.events // 4, arguments.repeats)
            for name, cost in costs.items():
                share = f"{costs['json'].seconds / cost.seconds:.0%} of the speed with JSON"
                show(f"replay from Kafka, {name}", cost, arguments.events // 4, share)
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
