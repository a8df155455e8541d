"""A backlog waits in the log, not in memory."""

from contextlib import closing

from stream_ftrl.join.feed import Bounds
from stream_ftrl.tools.inputs import bounded_feed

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
