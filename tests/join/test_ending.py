"""Where a replay ends depends on the log, and not on how it was read."""

import json
from contextlib import closing

import numpy as np
import pytest

from stream_ftrl.config.base import HOUR
from stream_ftrl.config.loading import build_settings
from stream_ftrl.join.feed import Bounds
from stream_ftrl.sources.files import LineSource
from stream_ftrl.tools.inputs import bounded_feed

SETTINGS = build_settings({"name": "sparse", "features": {"*": "category"}})


def sparse_partitions(folder, side, rng, count):
    paths = [folder / f"{side}-{number}" for number in range(count)]
    for path in paths:
        times = 1_700_000_000_000 + np.sort(rng.integers(0, 48 * HOUR, rng.integers(100, 200)))
        events = ({"impression_id": t, "timestamp": t, "features": {}} for t in times.tolist())
        path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return paths


@pytest.mark.parametrize("seed", range(8))
def test_a_sparse_log_is_labelled_as_far_whatever_the_size_of_the_reads(
    seed, tmp_path, monkeypatch
):
    rng, start, counts = np.random.default_rng(seed), LineSource.__init__, []
    files = [sparse_partitions(tmp_path, side, rng, 3) for side in ("impressions", "clicks")]
    for size in (300, 5000, 10**6):
        monkeypatch.setattr(
            LineSource, "__init__", lambda *given, block, size=size: start(*given, block=size)
        )
        with closing(bounded_feed(SETTINGS, Bounds(), *files)) as feed:
            list(iter(feed.next, None))
            counts.append(feed.stats().impressions)
    assert counts[0] == counts[2]
    assert counts[1] == counts[2]
    assert counts[0]["held"] < 0.1 * sum(counts[0].values())
