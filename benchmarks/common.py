"""Runs whole processes and measures them."""

import os
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.brokers.apache import ApacheKafka, apache_kafka
from tests.brokers.base import Broker
from tests.harness import Deployment

ROOT = Path(__file__).parents[1]
STREAM_FTRL = [sys.executable, "-m", "stream_ftrl"]
MINIMAL = ROOT / "config/minimal.yaml"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def run(command: Sequence[object]) -> Cost:
    started = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=ROOT)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime)


def race(commands: Mapping[str, Sequence[object]], repeats: int) -> dict[str, Cost]:
    """The median cost of each command. They take turns, so a slow spell hits all alike."""
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(repeats)]
    return {name: median([each[name] for each in rounds]) for name in commands}


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def memory(field: str, pid: int | str = "self") -> int:
    """Bytes of `VmRSS`, or of its peak, `VmHWM`. Linux only."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="stream-ftrl-") as directory:
        yield Path(directory)


@contextmanager
def kafka() -> Iterator[ApacheKafka]:
    """A broker with Java's optimising compiler, which the tests' broker does without."""
    with apache_kafka(
        java=["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    ) as broker:
        yield broker


@contextmanager
def deployed(broker: Broker) -> Iterator[Deployment]:
    with (
        scratch() as directory,
        closing(Deployment(broker, f"bench-{uuid.uuid4().hex[:8]}", directory)) as made,
    ):
        yield made
