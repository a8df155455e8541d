"""The reader of arms and ids finds what the Python listing of an event does."""

import json
import random

from stream_ftrl.batches import Blobs
from stream_ftrl.events.listing import fields_at
from stream_ftrl.events.scanner import NUMBER, STRING
from stream_ftrl.events.units import UnitReader
from stream_ftrl.events.xxh64 import hash_text

NAMES = ["a", "b", "é", "", 'q"']
LEAVES = [7, 7.0, 1e30, "7", "ü\n", "", None, True, [1, {"a": 2}]]


def random_object(rng, depth=0):
    return {
        name: random_object(rng, depth + 1) if rng.random() < 0.5**depth / 3 else rng.choice(LEAVES)
        for name in rng.sample(NAMES, rng.randrange(len(NAMES)))
        if depth < 3
    }


def test_each_text_and_number_outside_arrays_has_its_column():
    rng = random.Random(0)
    events = [json.dumps(random_object(rng) | {"arm": "x"}).encode() for _ in range(300)]
    reader = UnitReader("arm", None, [])
    arms, ids = reader.read(Blobs.of([*events, b"{", b'{"a": 1}']))
    assert arms.tolist() == [hash_text("x")] * len(events) + [0, 0]
    for event, row in zip(events, ids.tolist(), strict=False):
        scalars = [(n, v.text) for n, v in fields_at(event) if v.kind in (NUMBER, STRING)]
        found = {name: value for name, value in zip(reader.fields, row, strict=True) if value}
        assert found == {name: hash_text(text) for name, text in scalars if text}


def test_a_name_that_is_too_long_hides_no_other_field():
    reader = UnitReader("arm", None, [])
    reader.read(Blobs.of([json.dumps({"n" * 5000: {"a": 1}, "user": 1, "arm": "x"}).encode()]))
    assert reader.fields == ["user", "arm"]
