"""What stream-ftrl is timed beside, each as a process: `python -m benchmarks.peers NAME ARGS`."""

import json
import sys
import time
from itertools import islice
from pathlib import Path


def vowpal_wabbit(rows: str, *more_options: str) -> None:
    """Its C++ driver reads and learns the file, with no Python in the loop."""
    from vowpalwabbit import Workspace

    options = "--ftrl --loss_function logistic -b 24 --quiet --holdout_off"
    workspace = Workspace(" ".join([options, *more_options, "-d", rows]))
    learnt = workspace.get_weighted_examples()
    workspace.finish()
    print(learnt)


def river(impressions: str, clicks: str, count: str) -> None:
    """Prints seconds an event of the loop alone: on a slice, start-up would count against it."""
    from river import facto

    with Path(clicks).open() as clicked_lines, Path(impressions).open() as lines:
        clicked = {json.loads(line)["impression_id"] for line in clicked_lines}
        events = [json.loads(line) for line in islice(lines, int(count))]
    model, started = facto.FMClassifier(n_factors=8, seed=0), time.perf_counter()
    for event in events:
        model.learn_one(event["features"], event["impression_id"] in clicked)
    print((time.perf_counter() - started) / len(events))


def bare_loop(servers: str, count: str, *topics: str) -> None:
    """Reads every value and does nothing with it, with the fetch settings that stream-ftrl uses."""
    from confluent_kafka import Consumer, TopicPartition

    tuned = {
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 50,
        "max.partition.fetch.bytes": 2**20,
    }
    consumer = Consumer(
        {"bootstrap.servers": servers, "group.id": "bare", "enable.auto.commit": False, **tuned}
    )
    known = consumer.list_topics(timeout=30).topics
    consumer.assign([TopicPartition(name, n, 0) for name in topics for n in known[name].partitions])
    left = int(count)
    while left > 0:
        for message in consumer.consume(min(left, 8192), 0.05):
            message.value()
            left -= 1
    consumer.close()


if __name__ == "__main__":
    {"vowpal_wabbit": vowpal_wabbit, "river": river, "bare_loop": bare_loop}[sys.argv[1]](
        *sys.argv[2:]
    )
