"""Peak memory of whole processes on simulated inputs at the limits, beside the sizing rule.

The cap is a watchdog, which kills a process whose resident memory passes the rule. Linux only.
"""

import argparse
import gzip
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import deployed, memory, warm_up
from stream_ftrl.config.base import DAY, HOUR, MINUTE
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_ITEMS, MAX_RECORD_BYTES
from stream_ftrl.sources.kafka.fetching import zstd
from stream_ftrl.tools.simulate.messages import Messages
from tests.brokers import any_broker
from tests.harness import Deployment, Process
from tests.sources.schemas.registry import running_registry

BUDGET = 16 * 2**20  # so small that the model hides nothing
RECORDS_A_PARTITION = 8  # that the rule allows for
KEPT_IMPRESSION_BYTES = 100
CLICKED_ONE_IN = 10
TIMEOUT_SECONDS = 180
LINGER_SECONDS = 5  # after a live process has caught up, so that its fresh layer reads too
FROM_FILES = ("file", "gz", "zst", "fit")
FROM_KAFKA = ("kafka", "run", "workers")
OPENERS = {"gz": partial(gzip.open, compresslevel=1), "zst": zstd.open}
SETTINGS = {
    "model": {"memory_budget": f"{BUDGET}B"},
    "fresh": {"enabled": True},
    "checkpoints": {"interval": "10s"},
}
AVRO_SCHEMA = {
    "type": "record",
    "name": "Impression",
    "fields": [
        {"name": "impression_id", "type": "string"},
        {"name": "timestamp", "type": "long"},
        {"name": "features", "type": {"type": "map", "values": "long"}},
        {"name": "nulls", "type": {"type": "array", "items": "null"}},
    ],
}


def event(members: bytes) -> Callable[[int, int], bytes]:
    """Return a maker of impressions that have an ad, and these members among their features."""
    template = b'{"impression_id":"%d","timestamp":%d,"features":{"ad":%d%b}}'
    return lambda number, at: template % (number, at, number % 97, members)


def padded(size: int) -> Callable[[int, int], bytes]:
    return event(b',"text":"%b"' % (b"x" * (size - 100)))


def members(count: int) -> bytes:
    return b"".join(b',"f%x":%d' % (field, field % 9 + 1) for field in range(count))


def slate(context_bytes: int) -> Callable[[int, int], bytes]:
    items = b",".join(b'{"ad":%d}' % item for item in range(MAX_ITEMS))
    return event(b',"text":"%b","items":[%b]' % (b"x" * context_bytes, items))


def avro_long(number: int) -> bytes:
    groups = [2 * number >> shift & 127 for shift in range(0, number.bit_length() + 1, 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def avro_nulls(number: int, at: int) -> bytes:
    name = b"%d" % number
    features = b"\2\4ad" + avro_long(number % 97) + b"\0"
    nulls = avro_long(100_000) + b"\0"
    return b"\0\0\0\0\1" + avro_long(len(name)) + name + avro_long(at) + features + nulls


def evenly(count: int) -> np.ndarray:
    return np.linspace(-2 * HOUR, 0, count)


def with_a_jump(count: int) -> np.ndarray:
    return evenly(count) - DAY * (np.arange(count) < count // 10)


class Case(NamedTuple):
    """An input, and the commands that read it."""

    impression: Callable[[int, int], bytes]
    """Takes its number and its time."""
    count: int
    commands: tuple[str, ...]
    settings: Mapping[str, Any] = {}
    compression: str = "none"
    partitions: int = 4
    times: Callable[[int], np.ndarray] = evenly
    """Before the end of the log."""

    @property
    def rule(self) -> int:
        """The bytes that the sizing rule allows."""
        record = len(self.impression(0, 0))
        partitions = RECORDS_A_PARTITION * self.partitions * record
        # With one timestamp, all are of one grace, in the join and in the fresh layer's.
        joins = 2 * KEPT_IMPRESSION_BYTES * self.count if self.times is np.zeros else 0
        return 3 * BUDGET + 2**30 + partitions + joins


WHOLE_EXAMPLES = {"examples": {"fields": "all"}}
SLATES = {
    "impressions": {"each": "features.items", "id": ["impression_id", "features.items.ad"]},
    "clicks": {"id": ["impression_id", "ad"]},
}
ONE_OF_EACH = ("file", "kafka", "run")
CASES = {
    "20kB": Case(padded(20_000), 75_000, FROM_FILES + FROM_KAFKA, WHOLE_EXAMPLES),
    "512KiB": Case(padded(MAX_RECORD_BYTES), 3000, FROM_FILES + FROM_KAFKA, WHOLE_EXAMPLES, "lz4"),
    "categories": Case(event(members(MAX_FEATURES - 1)), 15_000, ("file", "fit", "run"), {}, "lz4"),
    "numbers": Case(
        event(members(MAX_FEATURES // 5 - 1)),
        20_000,
        ("file", "fit", "run"),
        {"features": {"*": "number"}},
        "lz4",
    ),
    "slates": Case(slate(15_000), 1000, (*ONE_OF_EACH, "workers"), SLATES),
    "tiny": Case(event(b""), 5_000_000, FROM_FILES + FROM_KAFKA, {}, "zstd"),
    "avro-nulls": Case(avro_nulls, 4000, FROM_KAFKA, {"impressions": {"format": "avro"}}),
    "zstd": Case(padded(20_000), 150_000, FROM_KAFKA, WHOLE_EXAMPLES, "zstd"),
    "gzip": Case(padded(20_000), 75_000, ("kafka",), {}, "gzip"),
    "200-partitions": Case(padded(400), 3_000_000, FROM_KAFKA, partitions=200),
    "200-partitions-20kB": Case(padded(20_000), 75_000, FROM_KAFKA, {}, "zstd", 200),
    "200-partitions-512KiB": Case(padded(MAX_RECORD_BYTES), 3000, FROM_KAFKA, {}, "zstd", 200),
    "jump": Case(padded(20_000), 75_000, ONE_OF_EACH, {}, "lz4", times=with_a_jump),
    "one-time": Case(padded(400), 3_000_000, ONE_OF_EACH, {}, "lz4", times=np.zeros),
}


class Batch(NamedTuple):
    impressions: Messages
    clicks: Messages


def batches(case: Case, end: int) -> Iterator[Batch]:
    """Yield the case's log, whose last impression is at `end`."""
    size = max(2**22 // len(case.impression(0, end)), 1)
    rows = enumerate((end + case.times(case.count)).astype(np.int64).tolist())
    while shown := list(islice(rows, size)):
        clicked = [(number, at + 1000) for number, at in shown if number % CLICKED_ONE_IN == 0]
        yield Batch(messages(shown, case.impression), messages(clicked, click))


def click(number: int, at: int) -> bytes:
    return b'{"impression_id":"%d","timestamp":%d,"ad":0}' % (number, at)


def closing_clicks(end: int, partitions: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield clicks of no impression on each partition, so that the last windows close."""
    for at in range(end + 1000, end + 20 * MINUTE, 10_000):
        for partition in range(partitions):
            yield {"impression_id": "none", "timestamp": at, "ad": 0}, partition


def messages(rows: list[tuple[int, int]], make: Callable[[int, int], bytes]) -> Messages:
    keys = [b"%d" % number for number, _ in rows]
    values = [make(number, at) for number, at in rows]
    return Messages(keys, values, np.array([at for _, at in rows], np.int64))


def as_row(impression: bytes, number: int) -> bytes:
    """Return an impression as a table's row: flat, and with its label."""
    flat = impression.replace(b'"features":{', b"", 1)[:-2]
    return b'%b,"click":%d}' % (flat, number % CLICKED_ONE_IN == 0)


def write_files(case: Case, end: int, command: str, directory: Path) -> list[object]:
    """Write what one of the commands `FROM_FILES` reads, and return its arguments."""
    shown = directory / f"impressions.jsonl{f'.{command}' if command in ('gz', 'zst') else ''}"
    clicks = directory / "clicks.jsonl"
    opener = OPENERS.get(command, open)
    with opener(shown, "wb") as impression_lines, clicks.open("wb") as click_lines:
        for batch in batches(case, end):
            lines = batch.impressions.values
            if command == "fit":
                lines = list(map(as_row, lines, map(int, batch.impressions.keys)))
            impression_lines.write(b"\n".join([*lines, b""]))
            click_lines.write(b"\n".join([*batch.clicks.values, b""]))
    if command == "fit":
        return ["fit", shown, "--label", "click"]
    return ["replay", "--flush", "--impressions", shown, "--clicks", clicks]


class FailedError(Exception):
    """A process failed, or took too long. The text is its last line."""


def peak_of(process: Process, rule: int) -> int:
    """Return the peak memory of a process, to its end. A live one is stopped once it has caught up.

    It is killed if it passes the rule.
    """
    peak = 0
    deadline = time.monotonic() + TIMEOUT_SECONDS
    stop_at = None
    while process.child.poll() is None:
        now = time.monotonic()
        with suppress(OSError, StopIteration):  # it has just ended
            peak = memory("VmHWM", process.child.pid)
        if peak > rule or now > deadline:
            process.kill()
        elif stop_at is None and "caught up with the log" in process.log:
            stop_at = now + LINGER_SECONDS
        elif stop_at and now > stop_at:
            process.child.terminate()
            stop_at = math.inf
        time.sleep(0.02)
    if process.child.returncode and peak <= rule:
        raise FailedError(process.log.strip().rpartition("\n")[2])
    return peak


def measure(deployment: Deployment, rule: int, *arguments: object) -> tuple[int, str]:
    """Run a command over the whole log. Return its peak, and what became of the impressions."""
    if arguments[0] in ("run", "join", "train"):
        process = deployment.start(*arguments)
        peak = peak_of(process, rule)
        learnt = max(process.checkpointed_examples(), default=None)
        return peak, "" if learnt is None else f"{learnt:,} examples"
    report = deployment.directory / "report.json"
    peak = peak_of(deployment.start(*arguments, "--report", report), rule)
    outcomes = json.loads(report.read_text())["impressions"] if peak <= rule else {}
    return peak, ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)


def try_case(name: str, case: Case, commands: list[str], deployment: Deployment) -> bool:
    """Print the peak of each command, and return whether all kept to the rule."""
    rule = case.rule
    peaks: list[float] = []

    def show(label: str, *arguments: object) -> None:
        started = time.monotonic()
        try:
            peak, outcomes = measure(deployment, rule, *arguments)
        except FailedError as error:
            peaks.append(math.inf)
            print(f"{name:<22}{label:<6} FAILED: {error}")
            return
        peaks.append(peak)
        figures = f"{peak >> 20:>6,} of {rule >> 20:,} MiB {time.monotonic() - started:4.0f} s"
        print(f"{name:<22}{label:<6}{figures}  {'KILLED' if peak > rule else outcomes}")

    end = wall_time() - 20 * MINUTE  # so recent that the fresh layer of a live run reads it
    for command in (command for command in commands if command in FROM_FILES):
        show(command, *write_files(case, end, command, deployment.directory))
        for path in deployment.directory.glob("*.jsonl*"):
            path.unlink()
    if set(commands) & set(FROM_KAFKA):
        deployment.impressions = deployment.impressions._replace(partitions=case.partitions)
        deployment.clicks = deployment.clicks._replace(partitions=case.partitions)
        producer = {"compression.type": case.compression, "linger.ms": 500}
        deployment.write(batches(case, end), producer)
        deployment.send(deployment.clicks.name, closing_clicks(end, case.partitions))
    if "kafka" in commands:
        show("kafka", "replay", "--flush")
    if "run" in commands:
        show("run", "run", f"--set=name={deployment.name}.alone")
    if "workers" in commands:
        show("join", "join")
        if peaks[-1] <= rule:
            deployment.start("join")  # `train` has caught up only once a live worker has
            show("train", "train")
    return max(peaks, default=0) <= rule


def delete_topics(deployment: Deployment) -> None:
    deployment.close()
    client = deployment.cluster.client
    if own := [name for name in client.list_topics().topics if name.startswith(deployment.name)]:
        for deleted in client.delete_topics(own).values():
            deleted.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--commands", nargs="+", choices=FROM_FILES + FROM_KAFKA)
    arguments = parser.parse_args()
    warm_up()  # compiling takes memory too, but only once
    kept = []
    with any_broker() as broker, running_registry() as registry:
        registry.schemas.append({"schema": json.dumps(AVRO_SCHEMA)})
        for name in arguments.cases:
            case = CASES[name]
            commands = [each for each in case.commands if each in (arguments.commands or [each])]
            with ExitStack() as stack:
                deployment = stack.enter_context(deployed(broker))
                stack.callback(delete_topics, deployment)
                deployment.configure(**SETTINGS, schema_registry=registry.properties)
                deployment.configure(**case.settings)
                kept.append(try_case(name, case, commands, deployment))
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
