"""The Avro and Protobuf kernels, against their oracles and at their limits."""

import base64
import json
import os
import random
import subprocess
import sys
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.sources.schemas.nodes import BATCH_BYTES
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.sources.schemas.oracles import FIELD, parsed
from tests.sources.schemas.registry import running_registry

FRAME = b"\0\0\0\0\1"


def in_batches(format, schema, *bodies):
    with running_registry() as registry:
        registry.schemas.append({"schema": schema, "schemaType": format.upper()})
        rest = Records.of(Blobs.of([FRAME + body for body in bodies]))
        transcoder = Transcoder(format, registry.properties)
        while rest.size:
            records, parse_errors = transcoder.to_json(rest)
            assert records.offsets.tolist() == rest.offsets[: len(parse_errors)].tolist()
            yield records.values, parse_errors
            rest = rest.take(slice(records.size, None))


def transcode(format, schema, *bodies):
    batches = list(in_batches(format, schema, *bodies))
    texts = [values.item(row) for values, _ in batches for row in range(values.size)]
    return texts, np.concatenate([parse_errors for _, parse_errors in batches]).tolist()


def avro(schema, *bodies):
    return transcode("avro", json.dumps(schema), *bodies)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(number, body):
    return varint(8 * number + 2) + varint(len(body)) + body


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_generated_records_stay_in_bounds_and_are_read_as_the_oracle_does(format, tmp_path):
    checked = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    checked["NUMBA_OPT"] = "0"  # compiling takes far longer than the run
    fuzz = [sys.executable, "-m", "tests.sources.schemas.fuzz", format, "60"]
    result = subprocess.run(fuzz, env=checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 300, "both valid and broken records"


@pytest.mark.parametrize(("name", "kind"), [("float", np.float32), ("double", np.float64)])
def test_floats_are_their_shortest_decimals(name, kind):
    rng, info = np.random.default_rng(0), np.finfo(kind)
    twos = np.ldexp(kind(1), np.arange(info.minexp - info.nmant, info.maxexp))
    tens = np.array([f"1e{power}" for power in range(-45, 39)], kind)
    edges = np.concatenate([twos, tens, info.smallest_subnormal * np.arange(200, dtype=kind)])
    near = np.nextafter(edges, kind(0)), np.nextafter(edges, kind(np.inf))
    whole = rng.integers(2 ** (info.nmant + 6), size=5000).astype(kind) / kind(8)
    numbers = np.concatenate([edges, *near, whole, np.frombuffer(rng.bytes(160_000), kind)])
    numbers = numbers[np.isfinite(numbers)]
    texts, _ = avro(name, *(number.tobytes() for number in numbers))
    assert list(map(parsed, texts)) == [Decimal(str(number)) for number in numbers]


def test_avro_text_that_is_not_utf8_is_mended_as_python_does():
    rng, symbols = random.Random(0), b'a"\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xf0\xf4\xf5'
    strings = [bytes(rng.choices(symbols, k=6)) for _ in range(5000)]
    texts, _ = avro("string", *(b"\x0c" + string for string in strings))
    assert list(map(parsed, texts)) == [string.decode(errors="replace") for string in strings]


SPELLINGS = {
    b"": "",
    b"ad-7": "ad-7",
    'K\xf6ln "\0'.encode(): 'K\xf6ln "\0',
    b"\xff": "/w==",
    b"ad\xc3": "YWTD",  # a character that is cut
    b"\xed\xa0\x80": "7aCA",  # a surrogate
    b"\xc0\x80": "wIA=",  # an overlong form
}


def test_bytes_are_their_text_or_else_base64_in_both_formats():
    expected = list(SPELLINGS.values())
    texts, _ = avro("bytes", *(varint(2 * len(raw)) + raw for raw in SPELLINGS))
    assert list(map(parsed, texts)) == expected
    texts, _ = avro({"type": "fixed", "name": "F", "size": 2}, b"ad", b"\xc0\x80")
    assert texts == [b'"ad"', b'"wIA="']

    fields = [
        {"name": "raw", "number": 1, "type": FIELD.TYPE_BYTES},
        {"name": "proto2_text", "number": 2, "type": FIELD.TYPE_STRING},
        {"name": "wrapped", "number": 3, "type_name": ".google.protobuf.BytesValue"},
    ]
    file = descriptor_pb2.FileDescriptorProto(
        dependency=["google/protobuf/wrappers.proto"], message_type=[{"name": "E", "field": fields}]
    )
    bodies = [
        b"\0" + delimited(1, raw) + delimited(2, raw) + delimited(3, delimited(1, raw))
        for raw in SPELLINGS
    ]
    texts, _ = transcode("protobuf", base64.b64encode(file.SerializeToString()).decode(), *bodies)
    assert [list(parsed(text).values()) for text in texts] == [[each] * 3 for each in expected]


def test_an_avro_uuid_of_16_bytes_has_dashes_and_one_of_another_size_is_bytes():
    text = "0f8fad5b-d9cb-469f-a165-70867728950e"
    schema = {"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"}
    assert parsed(avro(schema, UUID(text).bytes)[0][0]) == text
    assert avro(schema | {"size": 2}, b"ad")[0] == [b'"ad"']


def test_an_avro_array_may_come_in_blocks_that_tell_their_size():
    assert avro({"type": "array", "items": "int"}, b"\3\4\2\4\2\6\0")[0] == [b"[1,2,3]"]


def test_the_last_value_of_an_avro_maps_key_counts():
    schema = {"type": "map", "values": {"type": "map", "values": "string"}}
    body = b'\6\2a\2\2a\x08\\",}\0\2b\2\2a\2x\0\2a\0\0'
    assert list(map(parsed, avro(schema, body, body)[0])) == [{"b": {"a": "x"}, "a": {}}] * 2


def test_avro_that_would_never_end_is_refused_and_keeps_its_bytes():
    endless = varint(2**63)
    assert avro({"type": "array", "items": "null"}, endless) == (
        [FRAME + endless],
        [ParseError.TOO_LARGE],
    )
    loop = {"type": "record", "name": "L", "fields": [{"name": "next", "type": "L"}]}
    assert avro(loop, b"")[1] == [ParseError.TOO_DEEP]


EMPTY = {"type": "record", "name": "Empty", "fields": []}


@pytest.mark.parametrize(("items", "text"), [("null", b"null"), (EMPTY, b"{}")])
def test_items_that_take_no_bytes_may_fill_a_record_to_its_limit(items, text):
    most = (MAX_RECORD_BYTES - 1) // (len(text) + 1)
    bodies = [varint(2 * count) + b"\0" for count in (most, most + 1)]
    texts, parse_errors = avro({"type": "array", "items": items}, *bodies)
    assert texts[0] == b"[%b]" % b",".join([text] * most)
    assert parse_errors == [0, ParseError.TOO_LARGE]


def nulls():
    return "avro", json.dumps({"type": "array", "items": "null"}), varint(200_000) + b"\0"


def long_names():
    fields = [{"name": "n" * 1000 + str(n), "number": n, "type": FIELD.TYPE_INT32} for n in (1, 2)]
    items = {"name": "items", "number": 1, "type_name": ".I", "label": FIELD.LABEL_REPEATED}
    messages = [{"name": "E", "field": [items]}, {"name": "I", "field": fields}]
    file = descriptor_pb2.FileDescriptorProto(syntax="proto3", message_type=messages)
    schema = base64.b64encode(file.SerializeToString()).decode()
    return "protobuf", schema, b"\0" + delimited(1, b"") * 240


@pytest.mark.parametrize("expanding", [nulls, long_names])
def test_a_batch_ends_at_a_number_of_bytes_however_much_its_records_expand(expanding):
    format, schema, body = expanding()
    batches = list(in_batches(format, schema, *[body] * 100))
    assert len(batches) == 3
    assert max(len(values.data) for values, _ in batches) <= BATCH_BYTES + MAX_RECORD_BYTES
    assert [error for _, parse_errors in batches for error in parse_errors] == [0] * 100


def test_oversized_records_are_left_to_the_decoder():
    def string(symbol, size):
        return varint(2 * size) + symbol * size

    large, huge = string(b"a", MAX_RECORD_BYTES - 9), string(b"a", 9 * 2**20)
    texts, parse_errors = avro("string", string(b"\0", MAX_RECORD_BYTES - 9), huge, *[large] * 20)
    assert parse_errors == [ParseError.TOO_LARGE] + [0] * 21
    assert texts[1:] == [(FRAME + huge)[: MAX_RECORD_BYTES + 1]] + [b'"%b"' % large[3:]] * 20


def test_protobuf_at_its_limits():
    fields = [
        {"name": "next", "number": 1, "type_name": ".E"},
        {"name": "flags", "number": 2, "type": FIELD.TYPE_BOOL, "label": FIELD.LABEL_REPEATED},
        {"name": "text", "number": 3, "type": FIELD.TYPE_STRING},
    ]
    messages = [{"name": "E", "field": fields}]
    file = descriptor_pb2.FileDescriptorProto(syntax="proto3", message_type=messages)
    deep, most = b"", MAX_RECORD_BYTES - 10
    for _ in range(300):
        deep = b"\n" + varint(len(deep)) + deep
    bodies = b"\0" + deep, b"\0\x12" + varint(most) + bytes(most), b"\0\x1a\1\xff", b"\2\2", b""
    parse_errors = transcode(
        "protobuf", base64.b64encode(file.SerializeToString()).decode(), *bodies
    )[1]
    assert (
        parse_errors == [ParseError.TOO_DEEP, ParseError.TOO_LARGE] + [ParseError.UNDECODABLE] * 3
    )
