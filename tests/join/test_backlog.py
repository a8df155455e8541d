"""A backlog waits in the log, not in memory."""

import json
from contextlib import closing

import pytest

from stream_ftrl.config.base import MINUTE
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.partitions import MOST_RUN_BYTES
from stream_ftrl.tools.inputs import bounded_feed
from tests.sources.schemas.registry import running_registry
from tests.sources.schemas.test_kernels import FRAME, varint

EACH = 300_000
SHARE, READ = 2**26 // 3, 16_384 * 160


def test_a_partition_that_is_ahead_queues_at_most_its_share_and_a_few_reads(deployment):
    start = deployment.load(10).time_of(10)
    deployment.send(
        deployment.impressions.name,
        [
            ({"impression_id": f"late-{n}", "timestamp": int(start) + n}, n // EACH)
            for n in range(2 * EACH)
        ],
    )
    with closing(bounded_feed(deployment.settings, Bounds(flush=True))) as feed:
        queues = [feed.inputs[0].queue.table["bytes"].max() for _ in iter(feed.next, None)]
        impressions = feed.stats().impressions
    assert max(queues) <= SHARE + 4 * READ
    assert sum(impressions.values()) == 2 * EACH + 10
    assert impressions["held"] == 0


@pytest.mark.parametrize("flush", [True, False])
def test_records_that_grow_much_wait_undecoded_while_their_partition_is_ahead(deployment, flush):
    """Each has 30 bytes of Avro, and 250 kB of JSON."""
    fields = [
        {"name": "impression_id", "type": "long"},
        {"name": "timestamp", "type": "long"},
        {"name": "nulls", "type": {"type": "array", "items": "null"}},
    ]
    count = 2400
    start = 1_767_225_600_000
    deployment.write([])
    deployment.close_clicks(start, length=25 * MINUTE)
    records = [
        (FRAME + varint(2 * n) + varint(2 * (start + 1000 * n)) + varint(100_000) + b"\0", n % 3)
        for n in range(count)
    ]
    deployment.send(deployment.impressions.name, records)
    with running_registry() as registry:
        schema = {"type": "record", "name": "Shown", "fields": fields}
        registry.schemas.append({"schema": json.dumps(schema)})
        deployment.configure(
            impressions={"format": "avro", "features": "$"},
            schema_registry=registry.properties,
        )
        watermarks = []
        with closing(bounded_feed(deployment.settings, Bounds(flush=flush))) as feed:
            for examples in iter(feed.next, None):
                assert feed.inputs[0].queue.table["bytes"].max() < MOST_RUN_BYTES // 3 + 2**25
                watermarks += examples.watermarks.tolist()
            impressions = feed.stats().impressions
    assert watermarks == [start + 1000 * n for n in range(impressions["negative"])]
    assert sum(impressions.values()) == count
    assert impressions["negative"] >= 500
    assert (impressions["held"] == 0) == flush


def test_a_replay_counts_large_held_records_of_many_partitions_and_ends(deployment):
    deployment.impressions = deployment.impressions._replace(partitions=64)
    start = int(deployment.load(10).time_of(10))
    shown = {"timestamp": start, "text": "x" * 100_000}
    late = [(shown | {"impression_id": f"late-{n}"}, 0) for n in range(600)]
    deployment.send(deployment.impressions.name, late)
    with closing(bounded_feed(deployment.settings, Bounds())) as feed:
        list(iter(feed.next, None))
        assert sum(feed.stats().impressions.values()) == 610
