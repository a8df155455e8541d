"""Fills and empties a deployment's topics."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from confluent_kafka import TopicPartition

from stream_ftrl.config.base import SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.tools.simulate.traffic import paced
from tests.traffic import Traffic

FRESH = {"enabled": True, "window": "500ms", "grace": "500ms"}
# An idempotent producer would keep a core busy for as long as the broker is frozen.
IN_ORDER = {"enable.idempotence": False, "max.in.flight": 1}


@contextmanager
def live_traffic(deployment, idle_timeout="1s", **shape):
    """On leaving, the log is complete."""
    deployment.configure(join={"window": "2s", "grace": "2s", "idle_timeout": idle_timeout})
    deployment.write([])
    traffic = Traffic(6, events_per_second=1000, start=wall_time(), window=2 * SECOND, **shape)
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(deployment.write, paced(traffic, stop=stop), IN_ORDER)
        try:
            yield traffic
        finally:
            stop.set()
        writing.result()
    deployment.close_clicks(int(traffic.time_of(traffic.position)), 8 * SECOND, step=50)


def delete_records(deployment, topic):
    ends = deployment.cluster.extent(topic).ends.tolist()
    to_delete = [TopicPartition(topic, number, end) for number, end in enumerate(ends)]
    for answer in deployment.cluster.client.delete_records(to_delete).values():
        answer.result()
