"""The merger against its oracle: a plain sort by clock, partition and offset."""

import random

import msgspec
import numpy as np
import pytest

from stream_ftrl.batches import ALL_TIME, Blobs, Examples, Records, Span
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.merger import Merger, decode_frames
from stream_ftrl.join.workers.trimming import StoredFields
from stream_ftrl.metrics.outcomes import Problem
from tests.golden import SETTINGS


def frame(watermark, offset, label):
    one, value = np.ones(1), Blobs.of([b"%d" % offset])
    columns = one, one * offset, one * watermark, one * label > 0, one, one, one, value, value
    return next(frames.example_frames(Examples(*columns)))


def random_partition(rng, number):
    """(frame, example or None): examples with many equal clocks, marks, and garbage."""
    watermark, records = 0, []
    for offset in range(rng.randrange(80)):
        watermark += rng.choice([0, 0, 1, 9])
        kind, label = rng.random(), rng.random() < 0.3
        if kind < 0.7:
            records.append((frame(watermark, offset, label), (watermark, number, offset, label)))
        else:
            mark = frames.mark_frame(watermark, offset, 0, 2, 1, rng.random() < 0.5)
            records.append((mark if kind < 0.95 else b"garbage", None))
    return records


@pytest.mark.parametrize("seed", range(60))
def test_any_interleaving_batch_size_and_restore_gives_the_sorted_examples(seed):
    rng = random.Random(seed)
    logs = [random_partition(rng, number) for number in range(rng.randint(1, 4))]
    span = rng.choice([ALL_TIME, Span(*sorted(rng.sample(range(200), 2)))])
    merger, released, ends = Merger(SETTINGS, span), [], np.array(list(map(len, logs)))
    merger.queue.extend(positions := np.zeros_like(ends))

    def release():
        out = merger.release()
        assert [out.values.item(row) for row in range(out.size)] == [b"%d" % n for n in out.offsets]
        released.extend(zip(out.watermarks, out.partitions, out.offsets, out.labels, strict=True))

    while len(unread := np.flatnonzero(positions < ends)):
        number = rng.choice(unread)
        offsets = np.arange(ends[number])[positions[number] :][: rng.choice([1, 3, 50])]
        values, positions[number] = (
            Blobs.of([logs[number][at][0] for at in offsets]),
            offsets[-1] + 1,
        )
        records = Records(np.full_like(offsets, number), offsets, offsets, values, values)
        merger.add(0, *decode_frames(records))
        if rng.random() < 0.6:
            release()
        if rng.random() < 0.05:
            merger = Merger(SETTINGS, span, merger.state())
            positions = merger.queue.resume_offsets()
    merger.queue.finish(positions == ends)
    release()

    examples = sorted(example for log in logs for _, example in log if example)
    assert released == [example for example in examples if span.start <= example[0] < span.stop]
    assert merger.stats().impressions["positive"] == sum(label for *_, label in released)


LATE = Problem("late_impressions", "a third is “late”")
UNCOVERED = Problem("click_coverage", "half are unmatched")


def add_mark(merger, partition, watermark, body):
    values = Blobs.of([frames.mark_frame(watermark, 0, 0, 0, 0, True) + body])
    offsets = np.array([watermark])
    merger.add(0, *decode_frames(Records(np.array([partition]), offsets, offsets, values, values)))
    merger.release()
    return merger.stats().reported


@pytest.mark.parametrize("fields", [None, StoredFields.of(SETTINGS)])
def test_a_problem_is_reported_until_its_partitions_next_released_mark(fields):
    merger = Merger(SETTINGS, ALL_TIME)
    merger.queue.extend(np.zeros(2, np.int64))
    sound = frames.mark_body(fields, None)
    assert add_mark(merger, 0, 1, frames.mark_body(fields, LATE)) is None  # it is not released yet
    assert add_mark(merger, 1, 2, frames.mark_body(fields, UNCOVERED)) == LATE
    assert add_mark(merger, 0, 3, sound) == LATE
    assert Merger(SETTINGS, ALL_TIME, merger.state()).stats().reported == LATE
    assert add_mark(merger, 1, 4, sound) == UNCOVERED
    assert add_mark(merger, 0, 5, sound) is None


def test_a_problem_leaves_the_list_of_fields_readable():
    fields = StoredFields.of(SETTINGS)
    assert msgspec.json.decode(frames.mark_body(fields, LATE), type=StoredFields) == fields
    assert frames.mark_body(fields, None) == msgspec.json.encode(fields)
    assert frames.mark_body(None, None) == b""


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"problem":3}', b'{"problem":{"reason":"\xff","detail":""}}']
)
def test_a_damaged_mark_reports_nothing(body):
    assert frames.problem_in_mark(frames.mark_frame(1, 0, 0, 0, 0, True) + body) is None
