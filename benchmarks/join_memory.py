"""Peak memory of a replay: a backlog on 200 partitions, ten times that, and one timestamp."""

import subprocess
import sys

from benchmarks.common import MINIMAL, ROOT, deployed, kafka, scratch
from stream_ftrl.tools.simulate.messages import write_lines
from tests.traffic import Traffic

EVENTS, PARTITIONS, AT_ONCE = 1_000_000, 200, 10_000_000
MEASURED = """
from benchmarks.common import memory
from stream_ftrl.cli import main
try:
    main()
finally:
    print(memory("VmHWM") >> 20)
"""
SMALL_MODEL = "--set=model.memory_budget=16MiB", "--set=sampling.negative_rate=0.1"


def peak(*arguments: object) -> str:
    command = [sys.executable, "-c", MEASURED, "replay", "--flush", *map(str, arguments)]
    return f"{subprocess.check_output(command, text=True, cwd=ROOT).split()[-1]} MiB"


def backlog() -> None:
    with kafka() as broker, deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=PARTITIONS)
        deployment.clicks = deployment.clicks._replace(partitions=PARTITIONS)
        traffic = Traffic(events_per_second=1000, click_rate=0.02)
        for events in (EVENTS, 9 * EVENTS):
            deployment.write(traffic.batches(events, drain=False))
            print(f"{traffic.position:,} impressions:", peak("-c", deployment.config, *SMALL_MODEL))


def one_timestamp() -> None:
    with scratch() as directory:
        files = directory / "impressions", directory / "clicks"
        write_lines(Traffic(2, events_per_second=1e12).batches(AT_ONCE), *files)
        inputs = "--impressions", files[0], "--clicks", files[1]
        print(f"{AT_ONCE:,} at one time:", peak("-c", MINIMAL, *inputs, SMALL_MODEL[0]))


if __name__ == "__main__":
    backlog()
    one_timestamp()
