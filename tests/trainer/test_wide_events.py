"""Events of thousands of fields: their rows, their names, and the memory that is kept of them."""

import json
import random
from contextlib import closing

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Features
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.events.parse_errors import MAX_FEATURES, ParseError
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.inputs import file_feed
from stream_ftrl.join.parts import PartFinder
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.pipeline import Pipeline
from stream_ftrl.trainer.presence import Presence
from tests.model.reference import labelled

SETTINGS = build_settings({"name": "m", "features": {"*": "category"}})
SPEC = FeatureSpec.of(SETTINGS)
MIB = 2**20


def events(*features):
    """The last one is there so that a walk may read past the others."""
    return Blobs.of(
        [json.dumps({"features": each}).encode() for each in (*features, {"z": "z" * 80})]
    )


def expected_keys(features):
    """By the hash of the field's name, and then as they first came."""
    keys = []
    for name in sorted(features, key=hash_text):
        values = features[name] if isinstance(features[name], list) else [features[name]]
        keys += [hash_text(value, hash_text(name)) for value in dict.fromkeys(values)]
    return keys


def wide_rows(size, width, labels=False):
    fields = np.tile(np.arange(1, width + 1, dtype=np.uint32), size)
    ones = np.ones(len(fields), np.float32)
    keys = fields.astype(np.uint64) << np.uint64(32)
    return labelled(Features(np.arange(size + 1) * width, keys, ones, ones > 0, fields), labels)


@pytest.mark.parametrize("width", [3, 70, 2000])
def test_rows_are_sorted_by_field_and_have_no_key_twice(width):
    rng = random.Random(width)
    shown = [
        {
            f"f{at}": [str(rng.randrange(9)) for _ in range(12)] if at % 30 == 1 else str(number)
            for at in range(width)
            if at % 5 or rng.random() < 0.7
        }
        for number in range(12)
    ]
    batch = events(*shown)
    stream = StreamHasher(SPEC)
    stream.hash_batch(batch)  # it learns the layouts
    for features, _ in (Hasher(SPEC).hash(batch), stream.hash_batch(batch)):
        rows = np.split(features.keys, features.starts[1:-1])[:-1]
        assert [row.tolist() for row in rows] == list(map(expected_keys, shown))


def test_a_known_layout_is_held_to_the_limit_of_features():
    def event(items):
        lists = {f"list{at}": list(range(20)) for at in range(200)}
        return lists | {f"f{at}": "x" for at in range(MAX_FEATURES - 4001)} | {"last": items}

    batch = events(event([1]), event([1, 2]))
    stream = StreamHasher(SPEC)
    for _ in range(2):
        _, parse_errors = stream.hash_batch(batch)
        assert parse_errors.tolist() == [0, ParseError.TOO_MANY_FEATURES, 0]


def test_one_reading_of_an_event_names_all_its_fields(monkeypatch):
    read = []
    plain = Hasher.hash_with_names
    monkeypatch.setattr(Hasher, "hash_with_names", lambda *all: read.append(1) or plain(*all))
    fields = [f"f{at}" for at in range(2000)]
    batch = events(dict.fromkeys([*fields, "z"], "x"))
    names = Names(SPEC)
    names.learn_fields(batch, Hasher(SPEC).hash(batch)[0])
    assert [names.field(field_id(name)) for name in fields] == fields
    assert len(read) == 1


def test_of_many_listed_fields_only_the_absent_go_missing():
    names = [f"f{at}" for at in range(2000)]
    features, _ = Hasher(SPEC).hash(events(*({name: "x"} for name in names[:1990] * 2)))
    presence = Presence(names, {})
    presence.observe(features)
    assert [name for name, missing in presence.missing().items() if missing] == names[1990:]


def test_the_window_and_its_checkpoint_are_bounded_in_bytes():
    recent = RecentExamples()
    rows = wide_rows(50, 4000)
    for _ in range(200):
        recent.add(rows)
    held = sum(column.nbytes for batch in recent.batches for column in batch.features)
    assert recent.is_full
    assert 100 * MIB < held < 150 * MIB
    assert 10 * MIB < sum(array.nbytes for array in recent.state().values()) < 20 * MIB


def test_a_leak_is_found_among_thousands_of_fields():
    labels = np.arange(2000) % 10 == 0
    rows = wide_rows(2000, 4000, labels)
    rows.features.keys.reshape(2000, -1)[labels, 3000] += np.uint64(1)
    recent = RecentExamples()
    recent.add(rows)
    assert [leak.name for leak in LeakWatch(SETTINGS, str, recent).leaks()] == ["3001"]


def test_few_long_records_are_kept_for_messages():
    finder = PartFinder(SPEC)
    for _ in range(10):
        finder.keep(Blobs.of([b"x" * 200_000] * 40), among=400)
    assert MIB < sum(map(len, finder._events)) < 5 * MIB


def test_a_batch_is_cut_where_its_features_are_much_larger_than_its_text(tmp_path):
    numbers = {f"{number:x}": 1 for number in range(800)}
    event = {"timestamp": 1_700_000_000_000, "features": numbers}
    lines = (json.dumps(event | {"impression_id": number}) for number in range(1000))
    (tmp_path / "shown").write_text("\n".join(lines))
    (tmp_path / "clicked").write_text("")
    settings = build_settings({"name": "m", "features": {"*": "number"}, "model": {"factors": 0}})
    feed = file_feed(settings, Bounds(flush=True), [tmp_path / "shown"], [tmp_path / "clicked"])
    learnt = []
    with closing(Pipeline(feed, Learner(settings), [learnt.append])) as pipeline:
        for examples in iter(feed.next, None):
            pipeline.add(examples)
        pipeline.settled()
    assert sum(batch.rows.size for batch in learnt) == 1000
    assert max(batch.rows.nbytes for batch in learnt) < 11 * MIB
