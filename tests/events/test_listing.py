"""The listing of fields, against Python's JSON parser and against the hasher's keys."""

import json
import random

import pytest

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at, value_at
from stream_ftrl.events.names import Names
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.tools.check.fields import canonical_text, rows_of

SPEC = FeatureSpec(id=("id",), path="f", fields={"*": FeatureSettings()})
HASHER = Hasher(SPEC)


def nested(rng, prefix, expected):
    members = {}
    for name in rng.sample(["a", "é", 'q"', "tab\t", "😀"], 3):
        if rng.random() < 0.3:
            members[name] = nested(rng, f"{prefix}{name}.", expected)
        else:
            members[name] = rng.choice([rng.randrange(10**20), "né\n", "", True])
            expected[prefix + name] = str(members[name]).lower()
    return members


@pytest.mark.parametrize("seed", range(20))
def test_fields_have_the_names_and_spellings_that_give_the_hashers_keys(seed):
    expected = {}
    features = nested(random.Random(seed), "", expected)
    record = json.dumps({"id": 1, "f": features}, ensure_ascii=seed % 2).encode()
    assert {name: value.text for name, value in fields_at(record, "f")} == expected
    row, names = HASHER.hash_with_names(record)
    keys = {name: hash_text(text, hash_text(name)) for name, text in expected.items()}
    assert dict(zip(names, row.keys.tolist(), strict=True)) == keys


@pytest.mark.parametrize(
    ("written", "spelt"),
    [
        ("70e-1", "7"),
        ("-0.0", "0"),
        ("1e-7", "0.0000001"),
        ("1e120", "1" + "0" * 120),
        ("12345678901234567891.0", "12345678901234567891"),
        (r'"\ud800"', "\ufffd"),
    ],
)
def test_slices_and_surveys_spell_a_value_as_the_hasher_does(written, spelt):
    records = Blobs.of([f'{{"f":{{"x":{written}}}}}'.encode()])
    column = Names(SPEC).column("x", records, HASHER.hash(records)[0])
    assert column.tolist() == [spelt]
    assert canonical_text(next(rows_of(Records.of(records)))["f.x"]) == spelt


def test_both_members_of_one_name_are_named():
    _, names = HASHER.hash_with_names(b'{"f":{"a":{"x":1},"a":{"y":2}}}')
    assert sorted(names) == ["a.x", "a.y"]


@pytest.mark.parametrize("record", [b"", b"[1]", b'{"a":', '{"a":1}'.encode("utf-16")])
def test_a_record_that_the_scanner_refuses_has_no_value(record):
    assert value_at(record) is None
