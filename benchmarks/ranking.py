"""200 candidates of 8 fields with a context of 14: in process, and through HTTP with `wrk`.

The server has one core and a million weights, first still and then with a new version each second.
Then it chooses by two such models and a bid, with exploration in both.
"""

import json
import os
import re
import subprocess
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import deployed, kafka, memory
from stream_ftrl import Chooser, Scorer
from stream_ftrl.batches import Weights
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.snapshots.weights.file import Header, Version, write_weights
from stream_ftrl.snapshots.weights.log import TrafficProfile
from stream_ftrl.snapshots.weights.rows import Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from stream_ftrl.sources.kafka.writer import Writer
from tests.serving.server import serving
from tests.traffic import Traffic

SECONDS, CONNECTIONS, FEATURES = 10, 4, 111_112  # of 9 weights each
SCRIPT = """wrk.method, wrk.body = "POST", [[%s]]
function delay() return math.random(0, %d) end
function response(status, headers, body) assert(status == 200 and not body:find("null")) end
"""


def wrk(server, directory, request: str, pause: float, route="rank") -> tuple[float, str]:
    """Each connection waits `pause` ms, on average, between its requests."""
    (directory / "request.lua").write_text(SCRIPT % (request, round(2 * pause)))
    options = f"-t1 -c{CONNECTIONS} -d{SECONDS}s --latency -s {directory}/request.lua"
    printed = subprocess.check_output(
        ["wrk", *options.split(), f"http://{server.address}/v1/{route}"], text=True
    )
    assert "errors" not in printed and "Non-2xx" not in printed, printed
    return float(re.search(r"Requests/sec:\s+(\S+)", printed)[1]), re.search(
        r"99%\s+(\S+)", printed
    )[1]


def cpu_seconds(server) -> float:
    ticks = Path(f"/proc/{server.child.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def load(server, directory, request: str, route: str) -> float:
    """Prints the greatest rate, and p99 at about half of it. Returns the pause that gives half."""
    before = cpu_seconds(server)
    greatest, _ = wrk(server, directory, request, 0, route)
    cpu = 1e6 * (cpu_seconds(server) - before) / (greatest * SECONDS)
    print(f"/v1/{route}: at most {greatest:,.0f} requests a second, with {cpu:.0f} µs of CPU each")
    pause = 1000 * (2 * CONNECTIONS - 1.5) / greatest
    print("at {:,.0f}: p99 {}".format(*wrk(server, directory, request, pause, route)))
    return pause


def choosing(deployment, weights: Weights, context, candidates, cores) -> None:
    rng, directory, score = np.random.default_rng(1), deployment.directory, "bid * click * buy"
    candidates = [each | {"bid": round(rng.uniform(0.5, 2), 2)} for each in candidates]
    fields = candidates[0]["features"]
    explored = max(fields, key=lambda name: len({str(c["features"][name]) for c in candidates}))
    header, files = Header.of(deployment.settings, 1, None, 0, wall_time()), {}
    for name in ("click", "buy"):
        own = weights._replace(
            linear=rng.permutation(weights.linear),
            evidence_keys=weights.linear_keys,
            evidence=rng.exponential(10, len(weights.linear)).astype(np.float32),
            spreads=((explored, 0.5),),
        )
        write_weights(files.setdefault(name, directory / name), header, own)
    chooser = Chooser({name: Scorer.load(file) for name, file in files.items()}, score)
    assert chooser.choose(context, candidates, seed=0).propensities[0] < 1
    for explore in (False, True):
        call = partial(chooser.choose, context, candidates, explore=explore)
        took = min(timeit.repeat(call, timer=time.process_time, number=200, repeat=7)) / 200
        print(f"choose takes {1e6 * took:.0f} µs of CPU with {explore=}")
    os.sched_setaffinity(0, cores[:1])
    models = [f"--model={name}={file}" for name, file in files.items()]
    with serving(directory, *models, "--score", score) as server:
        os.sched_setaffinity(0, cores[1:])
        server.get("/readyz")
        load(
            server, directory, json.dumps({"context": context, "candidates": candidates}), "choose"
        )


def main() -> None:
    batch, rng = Traffic().next(200), np.random.default_rng(0)
    rows = [list(json.loads(value)["features"].items()) for value in batch.impressions.values]
    context, candidates = (
        {"features": dict(rows[0][:14])},
        [{"features": dict(row[14:])} for row in rows],
    )
    merged = [{"features": context["features"] | each["features"]} for each in candidates]
    request = json.dumps({"context": context, "candidates": candidates})
    with kafka() as broker, deployed(broker) as deployment, ThreadPoolExecutor() as threads:
        settings, stop = deployment.settings, threading.Event()
        used = Hasher(FeatureSpec.of(settings)).hash(batch.impressions.records().values)[0].keys
        keys = np.union1d(used, rng.integers(2**64, size=FEATURES, dtype=np.uint64))
        values = rng.normal(0, 0.1, (len(keys), 8)).astype(np.float32)
        plain = Weights(-2.0, keys, values[:, 0].copy(), keys, values)
        weights = SortedWeights.of(plain)
        with Writer(settings.client, settings.name) as kafka_writer:
            writer = WeightsWriter(kafka_writer.log(settings.topic("weights")), 0, settings.name)

            def publish(weights: SortedWeights, delta: SortedWeights | None = None) -> None:
                header = Header.of(settings, writer.next_version, None, 0, wall_time())
                writer.write(Version(header, weights), TrafficProfile(), delta)

            def keep_publishing() -> None:
                while not stop.wait(1):
                    changed = (
                        Rows(each.keys[::30].copy(), each.values[::30] * rng.uniform(0.9, 1.1))
                        for each in weights[1:]
                    )
                    delta = SortedWeights(weights.bias, *changed)
                    publish(weights.updated([delta]), delta)

            publish(weights)
            with Scorer.follow(settings.topic("weights"), settings.client) as scorer:
                calls = (
                    lambda: scorer.rank(context, candidates),
                    lambda: scorer.predict_batch(merged),
                )
                rank, whole = (
                    min(timeit.repeat(call, timer=time.process_time, number=200, repeat=7)) / 200
                    for call in calls
                )
            print(f"rank takes {1e6 * rank:.0f} µs: {whole / rank:.1f} times predict_batch's speed")

            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[:1])
            with serving(deployment.directory, "-c", deployment.config) as server:
                os.sched_setaffinity(0, cores[1:])
                server.get("/readyz")
                pause = load(server, deployment.directory, request, "rank")
                publishing = threads.submit(keep_publishing)
                try:
                    for _ in range(3):
                        rate, p99 = wrk(server, deployment.directory, request, pause)
                        version, size = (
                            server.metric("serve_version"),
                            memory("VmRSS", server.child.pid) >> 20,
                        )
                        print(f"up to version {version:.0f}, at {rate:,.0f}: p99 {p99}, {size} MiB")
                finally:
                    stop.set()
                publishing.result()
                assert version > 1, "the server followed no delta"
        choosing(deployment, plain, context, candidates, cores)


if __name__ == "__main__":
    main()
