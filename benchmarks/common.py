"""Runs whole processes and measures them."""

import compileall
import os
import shlex
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from tests.brokers.apache import ApacheKafka, apache_kafka
from tests.brokers.base import Broker
from tests.harness import Deployment

ROOT = Path(__file__).parents[1]
STREAM_FTRL = [sys.executable, "-m", "stream_ftrl"]
MINIMAL = ROOT / "config/minimal.yaml"
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
_PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

Command = Sequence[object]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    output: str = ""
    """What the process printed."""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU"


def warm_up() -> None:
    """Compile the modules, as installing them does, and the kernels."""
    compileall.compile_dir(ROOT / "stream_ftrl", quiet=1)
    run([sys.executable, "-m", "stream_ftrl.tools.warmup"])


def run(command: Command, stdin: Path | None = None) -> Cost:
    """Run a command to its end. Its errors are shown only if it fails."""
    words = list(map(str, command))
    for path in command:
        if isinstance(path, Path) and path.is_file():
            _bring_into_memory(path)
    with (
        Path(stdin or os.devnull).open("rb") as source,
        TemporaryFile("w+") as output,
        TemporaryFile("w+") as errors,
    ):
        started = time.perf_counter()
        child = subprocess.Popen(words, stdin=source, stdout=output, stderr=errors, cwd=ROOT)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{errors.read()}failed: {shlex.join(words)}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, output.read())


def _bring_into_memory(path: Path) -> None:
    """Read a file, which the system may have dropped from its cache while the other side ran."""
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(2**20)
        while file.readinto(buffer):
            pass


def race(sides: Mapping[str, Command | Callable[[], Cost]], repeats: int) -> dict[str, Cost]:
    """Return the median cost of each side. They take turns, so a slow spell hits all alike."""
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            costs[name].append(side() if callable(side) else run(side))
    return {name: median(each) for name, each in costs.items()}


def median(costs: Sequence[Cost]) -> Cost:
    """Return the median of each time, with the last output."""
    wall = statistics.median(cost.seconds for cost in costs)
    cpu = statistics.median(cost.cpu_seconds for cost in costs)
    return Cost(wall, cpu, costs[-1].output)


def run_for_peak(command: Command) -> tuple[Cost, float]:
    """Run a command. Return its cost, and its peak resident memory in MiB."""
    cost = run([sys.executable, "-c", _PRINT_PEAK, *command])
    return cost, int(cost.output) / 1024


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|", flush=True)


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


def kafka_at(address: str | None) -> AbstractContextManager[Broker]:
    """Return the broker at an address, or else a new one."""
    return nullcontext(Broker(address)) if address else kafka()


def delete_topics(deployment: Deployment) -> None:
    """Delete every topic whose name starts with the deployment's."""
    client = deployment.cluster.client
    known = client.list_topics(timeout=30).topics
    topics = [topic for topic in known if topic.startswith(deployment.name)]
    if topics:
        for deletion in client.delete_topics(topics).values():
            deletion.result()


@contextmanager
def deployed(broker: Broker) -> Iterator[Deployment]:
    with (
        scratch() as directory,
        closing(Deployment(broker, f"bench-{uuid.uuid4().hex[:8]}", directory)) as made,
    ):
        yield made
