"""What `only_if` costs in a replay of files: CPU for a beacon, and memory as the backlog grows."""

from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from benchmarks.common import MINIMAL, STREAM_FTRL, race, run_for_peak, scratch
from stream_ftrl.tools.simulate.messages import write_lines
from tests.traffic import Traffic

EVENTS = 1_000_000
REPLAY = [*STREAM_FTRL, "replay", "--flush", "--no-served"]
SMALL_MODEL = "--set=model.memory_budget=16MiB", "--set=sampling.negative_rate=0.1"


def written(directory: Path, events: int, fields: int) -> list[object]:
    """Every impression has a beacon within 5 seconds, so the same examples are learnt."""
    shown, clicks, seen = (directory / f"{name}-{events}" for name in ("shown", "clicks", "seen"))
    write_lines(Traffic(fields, events_per_second=1000).batches(events), shown, clicks)
    write_beacons(shown, seen)
    return ["-c", MINIMAL, "--impressions", shown, "--clicks", clicks, "--only-if", seen]


def write_beacons(shown: Path, seen: Path) -> None:
    heads = pa.schema({"impression_id": pa.large_string(), "timestamp": pa.int64()})
    options = pyarrow.json.ParseOptions(explicit_schema=heads, unexpected_field_behavior="ignore")
    impressions = pyarrow.json.read_json(shown, parse_options=options)
    delays = np.random.default_rng(0).integers(5000, size=len(impressions))
    beacons = impressions.set_column(1, "timestamp", [impressions["timestamp"].to_numpy() + delays])
    with seen.open("wb") as file:
        for batch in beacons.sort_by("timestamp").to_batches(2**16):
            file.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))


def cost(directory: Path) -> None:
    few, many = written(directory, 1000, 22), written(directory, 2 * EVENTS, 22)
    commands = {"start": [*REPLAY, *few], "two": [*REPLAY, *many[:-2]], "three": [*REPLAY, *many]}
    start, two, three = (each.cpu_seconds / 2 / EVENTS * 1e6 for each in race(commands, 3).values())
    print(f"µs of CPU: an impression {two - start:.2f}, a beacon {three - two:.2f}", flush=True)


def backlog(directory: Path) -> None:
    for events in (2 * EVENTS, 20 * EVENTS):
        inputs = written(directory, events, 2)
        _, peak = run_for_peak([*REPLAY, *inputs, *SMALL_MODEL])
        print(f"{events:,} impressions: {peak:,.0f} MiB", flush=True)


if __name__ == "__main__":
    for part in (cost, backlog):
        with scratch() as folder:
            part(folder)
