"""Feeds mutated records to the kernels: `NUMBA_BOUNDSCHECK=1 python -m tests.events.fuzz N`.

Each record has a buffer to itself, so a read past its end is out of bounds.
"""

import json
import random
import sys
from unittest.mock import patch

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.events import layouts
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.events.stream_hasher import StreamHasher
from tests.events.reference import hasher, records, spec_of
from tests.events.times import NOW

SEEDS = [
    b'{"impression_id":"a","timestamp":1700000000.5,"features":{"n":-1.5e3,"b":7,"l":[1,"x",null]}}',
    '{"impression_id":1e3,"timestamp":"2024-01-01T00:00Z","features":{"é":{"😀":true}}}'.encode(),
    rb'{"features":{"c":"\ud83d\ude00\n\u00e9","\u006e":"0.25","o":{"p":{}}},"request_id":false}',
    b'{"":[0,0,0,0,0,0,0,0,0,0,0,0,[],[],[[[[]]]]]}',
    b"{}",
    b'{"features":{"s":[1,-2.5e0,"3"],"c":"d","k":[0.5,7,1]}}',
    b'\0\0\0\0\1{"timestamp":"2024-01-01 00:00:00.5 +01:00[X]",'
    b'"s":[{"k":"v","t":"a| b|"},{},1,"x",[]],'
    b'"features":{"s":[{"k":"v","t":[1]},{"t":"a|b"}],"t":" a| b|","n":-Infinity},'
    b'"impression_id":1}',
    b'{"a":"b","":"","c": "d", "features":{"e":"f", "g": "","exactly":"thirty-two bytes of it",'
    b'"h":"i","j":"k"},"request_id":"far enough from the end for a whole mask"}',
    b'{"features": {"a": "b", "c": "", "": "d", "long": "' + b"x" * 52 + b'", "e": "f", "g": "h"}}',
]
PIECES = [bytes([symbol]) for symbol in b'{}[]",:\\.-+eE09u tfn\x00\xed\xa0\xf4\x90\xc2']
PIECES += [b"\\ud83d", b"e999", b"e-999", b"0" * 500, b"[" * 70, b"null", b'"n":', b"NaN"]
NAMES = ["features", "s", "k", "s.k", "n", "b", "c", "x", "timestamp", "impression_id", ""]
VALUES = ['"v"', '"w"', '"a|b"', '"\\""', '"é"', '""', "7", "-0.5", "1700000001", "null", "true"]
VALID_FEATURES = '{"b":3,"c":"ab","l":["x"]}'
SYNTAX = {ParseError.EMPTY, ParseError.NOT_JSON, ParseError.NOT_UTF8, ParseError.TOO_DEEP}


def mutated(rng):
    text = rng.choice(SEEDS)
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([b"", *PIECES]) + text[at + rng.choice([0, 0, 1, 5, 999]) :]
    return text


def is_json_object(text):
    try:
        return isinstance(json.loads(text[5 * (len(text) > 5 and not text[0]) :].decode()), dict)
    except ValueError:
        return False


def shuffled_members(rng, depth=0):
    """Few names, so members come twice, in any order, and as values of every kind."""
    if depth and rng.random() < 0.45 + 0.15 * depth:
        return rng.choice(VALUES)
    if depth and rng.random() < 0.3:
        return f"[{','.join(shuffled_members(rng, depth + 1) for _ in range(rng.randrange(3)))}]"
    names = rng.choices(NAMES, k=rng.randrange(4))
    members = [f'"{name}":{shuffled_members(rng, depth + 1)}' for name in names]
    if not depth:
        members.insert(0, f'"impression_id":1,"timestamp":1700000000,"features":{VALID_FEATURES}')
    return f"{{{','.join(members)}}}"


def compare_with_scanner(rng, count, shapes, specs):
    """Returns how many records were read by their layout."""
    walked, learn = 0, layouts.Layouts.learn

    def counting(self, values, missed):
        nonlocal walked
        walked += self is hashers[0]._layouts and valid - missed.sum()
        return learn(self, values, missed)

    for start in range(0, count, 50):
        if not start % 2500:
            hashers = [StreamHasher(spec) for spec in specs]
            decoders = [Decoder(shape) for shape in shapes]
        texts = [rng.choice([mutated(rng), shuffled_members(rng).encode()]) for _ in range(50)]
        batch, valid = records(*texts * 2, b" " * 64).take(slice(100)), 0
        with patch.object(layouts.Layouts, "learn", counting), patch.object(layouts, "_PAUSE", 0):
            for each in hashers:
                features, parse_errors = each.hash(batch.values)
                valid = np.isin(parse_errors, list(SYNTAX), invert=True).sum()
                quick, quick_parse_errors = each.hash_batch(batch.values)
                assert all(
                    map(np.array_equal, (*features, parse_errors), (*quick, quick_parse_errors))
                ), texts
            found = [each.split(batch, NOW) for each in decoders]
        for shape, (items, events) in zip(shapes, found, strict=True):
            plain_items, plain = Decoder(shape).split(batch, NOW)  # which knows no layout yet
            assert all(map(np.array_equal, (*events, *items.values), (*plain, *plain_items.values)))
    return walked


def main(count):
    rng, decoder, valid = random.Random(0), Decoder(ImpressionSettings()), 0
    features = {"*": "category", "n": "number", "b": {"kind": "number", "buckets": [1, 9]}}
    hashing = hasher(
        features := features
        | {"x": {"kind": "cross", "of": ["b", "c"]}, "y": {"kind": "cross", "of": ["n", "c"]}}
    )
    into = {"s.0.k": "category", "s[k=v].t": "category", "s[*].t": "list", "s[1": "category"}
    reaching = hasher(into | {"t": {"kind": "list", "separator": "|"}, "s[9].n": "number"})
    shape = {"each": "s", "id": ["impression_id", "s.$position"], "where": {"s.k": {"not": "w"}}}
    splitting = Decoder(ImpressionSettings(**shape, time_format="%Y-%m-%d %H:%M:%S.%f %z[X]"))
    for _ in range(count):
        text = mutated(rng)
        batch = records(text)
        hashing.hash(batch.values)
        decoder.ids(batch.keys, batch.values)
        accepted = decoder.decode(batch, NOW).parse_errors[0] not in SYNTAX
        reaching.hash(batch.values)
        items, events = splitting.split(batch, NOW)
        assert all(
            is_json_object(items.values.item(n)) for n in np.flatnonzero(events.parse_errors == 0)
        )
        assert accepted == is_json_object(text), text
        # Masks look past a record's end, where the rest of a cut record fits best.
        data, starts, ends = records(text + rng.choice(SEEDS) + b" " * 70).values
        ends = np.array([rng.choice([len(text), rng.randrange(len(text) + 1)])])
        among = hashing.hash(Blobs(data, starts, ends))
        alone = hashing.hash(Blobs.of([text[: ends[0]]]))
        assert all(map(np.array_equal, (*among[0], among[1]), (*alone[0], alone[1]))), text
        valid += accepted
    whole = spec_of(features | {"features.b": "ignore"}, features="$")
    shapes = [ImpressionSettings(), ImpressionSettings(**shape), ImpressionSettings(id="s.k")]
    dots = {"d": {"kind": "dot", "of": ["s", "k"]}, "x": {"kind": "dot", "of": ["k", "k"]}}
    specs = [spec_of(features), spec_of(into), whole, spec_of({"*": "category"} | dots)]
    print(valid, count - valid, compare_with_scanner(rng, count, shapes, specs))


if __name__ == "__main__":
    main(int(sys.argv[1]))
