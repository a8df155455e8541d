"""A scan that stops after a record's head finds what a whole scan does."""

import json
import random

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError

NOW = 1_800_000_000_000
SHAPES = [
    {},
    {"id": "hd.id", "time": "hd.t", "request_id": "rq"},
    {"id": ["impression_id", "list[0].id"], "request_id": None, "where": {"type": {"not": "x"}}},
]
NAMES = ["impression_id", "timestamp", "request_id", "rq", "hd", "hd.id", "hd.t", "type", "list"]
NAMES += ["im", "timestamps", "rr", "region", "tim", "a", "b", "c", "d"]
HEAD = b'{"impression_id":"a","timestamp":1700000000000,'
FIELDS = b",".join(b'"f%d":"value"' % number for number in range(30))


def decoded(values, shape, stops_early):
    decoder = Decoder(ImpressionSettings(**shape), stops_early=stops_early)
    events = decoder.decode(Records.of(Blobs.of(values)), NOW)
    return np.stack([column.astype(np.uint64) for column in events], axis=1)


def random_record(rng):
    """Wanted names may come anywhere, twice, nested, as values or with escapes."""

    def value():
        time = 1_700_000_000_000 + rng.randrange(1000)
        inner = {"id": rng.randrange(9), "t": time}
        return rng.choice([time, time, "x", rng.choice(NAMES), inner, [inner], "{", "é", None])

    members = [(name, value()) for name in rng.sample(NAMES, 10)]
    members += [(f"f{number}", "v" * rng.randrange(9)) for number in range(rng.randrange(60))]
    for _ in range(rng.choice([0, 0, 1, 2])):
        members.insert(rng.randrange(len(members) + 1), (rng.choice(NAMES), value()))
    comma, colon = rng.choice([(",", ":"), (", ", ": ")])
    texts = [f'"{name}"{colon}{json.dumps(each, ensure_ascii=False)}' for name, each in members]
    if rng.random() < 0.1:
        texts.append('"\\u0072equest_id":"escaped"')
    return ("{" + comma.join(texts) + "}" + rng.choice(["", "\r", " \n"])).encode()


@pytest.mark.parametrize("shape", SHAPES)
def test_valid_and_cut_off_records_give_the_same_events(shape):
    rng = random.Random(0)
    values = [random_record(rng) for _ in range(6000)]
    values += [value[: rng.randrange(len(value))] for value in values if b'"{"' not in value]
    expected = decoded(values, shape, stops_early=False)
    assert np.count_nonzero(expected[:, 3] == ParseError.NONE) > 10
    assert np.array_equal(decoded(values, shape, stops_early=True), expected)


@pytest.mark.parametrize(
    ("rest", "parse_error"),
    [
        (b'"features":{%s}' % FIELDS, ParseError.NOT_JSON),
        (b'"features":{%s,"city":"K\xf6ln"}}' % FIELDS, ParseError.NOT_UTF8),
        (b'"features":{%s,"text":"a\tb"}}' % FIELDS, ParseError.NOT_JSON),
        (b'"features":{%s}}x' % FIELDS, ParseError.NOT_JSON),
        (b'"features":{%s,"left":None}}' % FIELDS, ParseError.NONE),
    ],
)
def test_only_a_mistake_of_syntax_after_the_head_is_left_to_hashing(rest, parse_error):
    assert decoded([HEAD + rest], {}, stops_early=True)[0, 3] == parse_error


def test_a_broken_record_has_one_outcome_wherever_it_lies_in_a_batch():
    rng = random.Random(1)
    values = []
    for _ in range(1500):
        record = bytearray(random_record(rng))
        record[rng.randrange(len(record))] = rng.choice(b'",:{}[]x')
        values.append(bytes(record))
    alone = [decoded([value], {}, stops_early=True)[0] for value in values]
    assert np.array_equal(decoded(values, {}, stops_early=True), alone)
