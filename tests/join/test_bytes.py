"""What the join holds and hands out is bounded by bytes, however large its records are."""

import json
from contextlib import closing

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Events, Records, Side
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.join import partitions
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.inputs import decode_all, file_feed, json_decoder
from stream_ftrl.join.partitions import MOST_RELEASED_BYTES, Amount, Partitions
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.join.workers.merger import _merge

START = 1_700_000_000_000
SLATES = {"each": "ads", "id": ["request_id", "ads.id"], "features": "."}


def settings_with(**more):
    return build_settings({"name": "m", "features": {"*": "category"}, **more})


def feed_of(folder, lines, **settings):
    (folder / "shown").write_text("\n".join(map(json.dumps, lines)))
    (folder / "clicked").write_text("")
    settings = settings_with(join={"outage_guard": False}, **settings)
    files = [folder / "shown"], [folder / "clicked"]
    return closing(file_feed(settings, Bounds(flush=True), *files))


def slate(number, items, context):
    ads = [{"id": item} for item in range(items)]
    return {"request_id": number, "timestamp": START + number, "ads": ads, "text": context}


def push(queue, partition, times, values):
    first = queue.table["position"][partition]
    records = Records.of(Blobs.of(values))._replace(
        partitions=np.full(len(values), partition), offsets=first + np.arange(len(values))
    )
    queue.push(records, Events.blank(len(values))._replace(times=np.array(times)))


def test_a_slate_is_queued_once_and_leaves_in_bounded_batches_of_whole_items(tmp_path):
    slates = [slate(number, 80, f"{number:04}" * 1000) for number in range(200)]
    clicks = {"id": ["request_id", "ad"]}
    values = []
    with feed_of(tmp_path, slates, impressions=SLATES, clicks=clicks) as feed:
        for examples in iter(feed.next, None):
            assert len(examples.values.data) < MOST_RELEASED_BYTES + MAX_RECORD_BYTES
            assert feed.stats().bytes < 200 * 80 * 4000 / 4
            values += map(examples.value, range(examples.size))
    expected = [each | {"ads": ad} for each in slates for ad in each["ads"]]
    assert list(map(json.loads, values)) == expected


@pytest.mark.parametrize("flush", [True, False])
def test_every_record_of_a_batch_that_is_decoded_in_parts_is_counted(tmp_path, flush):
    (tmp_path / "shown").write_text(f"{json.dumps(slate(1, 1000, ''))}\n" * 150)
    (tmp_path / "clicked").write_text("")
    settings = settings_with(impressions=SLATES, clicks={"id": ["request_id", "ad"]})
    files = [tmp_path / "shown"], [tmp_path / "clicked"]
    with closing(file_feed(settings, Bounds(flush=flush), *files)) as feed:
        list(iter(feed.next, None))
        assert sum(feed.stats().impressions.values()) == 150 * 1000


def test_a_batch_of_very_many_array_elements_is_decoded_in_parts():
    decode = json_decoder(settings_with(), Side.CLICKS)
    raw = Records.of(Blobs.of([b"[" + b",".join([b"{}"] * 50_000) + b"]"] * 8))
    assert decode(raw)[1].records == 2
    records, events = decode_all(decode, raw)
    assert np.array_equal(np.bincount(records.offsets), [50_000] * 8)
    assert events.records == 8


def test_a_record_that_waits_does_not_keep_all_later_batches_alive(monkeypatch):
    monkeypatch.setattr(partitions, "_MOST_WASTED_BYTES", 100_000)
    queue = Partitions(lookahead=1)
    queue.extend(np.zeros(2, np.int64))
    order = np.empty(100, np.int64)
    for turn in range(100):
        push(queue, 0, [START], [b"waits %d" % turn])
        push(queue, 1, [turn] * 10, [b"%04d" % turn * 250] * 10)
        taken = queue.lists.nodes.take(order[: _merge(queue.lists, START, order)])
        _, values = queue.blobs(taken)
        assert list(map(values.item, range(values.size))) == [b"%04d" % turn * 250] * 10
        assert queue.bytes < 160_000
    queue.finish(queue.everywhere)
    queue.refresh(0)
    _, values = queue.blobs(queue.lists.nodes.take(order[: _merge(queue.lists, FOREVER, order)]))
    assert list(map(values.item, range(100))) == [b"waits %d" % turn for turn in range(100)]


@pytest.mark.parametrize("batch", [1, 7, 100])
def test_a_jump_is_believed_after_a_run_of_so_many_bytes(monkeypatch, batch):
    monkeypatch.setattr(partitions, "MOST_RUN_BYTES", 50_000)
    queue = Partitions(lookahead=4, grace=10, runs=10_000, start=0)
    queue.extend(np.zeros(1, np.int64))
    for _ in range(49):
        push(queue, 0, [START], [b"x" * 1000])
    assert queue.table["pending"] == 49
    push(queue, 0, [START] * batch, [b"x" * 1000] * batch)
    assert queue.table["pending"] == 3


def test_a_look_ahead_ends_at_its_bytes_or_its_records():
    queue = Partitions(lookahead=1)
    queue.extend(np.zeros(1, np.int64))
    push(queue, 0, range(100), [b"x" * 1000] * 100)

    def seen(most):
        frontiers = queue.frontiers(queue.everywhere, trust_idle=False)
        nodes = queue.look_ahead(queue.everywhere, frontiers, START, most)
        return None if nodes is None else len(nodes)

    assert seen(Amount(records=1000, bytes=20_500)) == 21
    assert seen(Amount(records=10, bytes=20_500)) == 10
    assert seen(Amount(records=1000, bytes=200_000)) is None


def test_impressions_stay_unqueued_while_the_join_waits_for_clicks(tmp_path):
    slates = [slate(number, 80, "x" * 4000) | {"timestamp": START} for number in range(3000)]
    with feed_of(tmp_path, slates, impressions=SLATES, clicks={"id": ["r", "ad"]}) as feed:
        queued = [feed.inputs[0].queue.size for _ in iter(feed.next, None)]
    assert max(queued) < 30_000
