"""Protobuf's extensions, and the files that a schema imports."""

import base64
import json

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.events.reference import records
from tests.sources.schemas.registry import running_registry

FRAME = b"\0\0\0\0\1\0"


def file_of(text):
    return text_format.Parse(text, descriptor_pb2.FileDescriptorProto())


def transcode(files, body):
    """The first file is the record's schema, and the others are its references."""
    numbers = {file.name: number for number, file in enumerate(files, 1)}
    with running_registry() as registry:
        for number, file in enumerate(files, 1):
            references = [
                {"name": name, "subject": name, "version": numbers[name]}
                for name in file.dependency
                if name in numbers
            ]
            registry.schemas.append(
                {
                    "schemaType": "PROTOBUF",
                    "schema": base64.b64encode(file.SerializeToString()).decode(),
                    "references": references,
                    "subject": file.name,
                    "version": number,
                }
            )
        read, parse_errors = Transcoder("protobuf", registry.properties).to_json(
            records(FRAME + body)
        )
    assert not parse_errors.any()
    return json.loads(read.values.item(0))


def read(event, *texts):
    """Return the JSON of an event in Protobuf's text format. Its type is the first file's first."""
    files = list(map(file_of, texts))
    pool = descriptor_pool.DescriptorPool()
    for file in reversed(files):
        pool.Add(file)
    root = pool.FindFileByName(files[0].name).message_types_by_name[files[0].message_type[0].name]
    message = text_format.Parse(event, message_factory.GetMessageClass(root)())
    return transcode(files, message.SerializeToString())


REQUEST = """message_type { name: "Request"
  field { name: "id" number: 1 type: TYPE_STRING }
  extension_range { start: 100 end: 10000 } }"""


@pytest.mark.parametrize("syntax", ["", 'syntax: "editions" edition: EDITION_2023'])
def test_an_extension_is_a_member_under_its_short_name(syntax):
    file = f"""name: "bid.proto" package: "rtb" {syntax} {REQUEST}
    extension {{ name: "ad_unit" number: 1009 type: TYPE_STRING extendee: ".rtb.Request" }}"""
    assert read('id: "q" [rtb.ad_unit]: "top"', file) == {"id": "q", "ad_unit": "top"}
    assert read('id: "q"', file) == {"id": "q"}


def test_extensions_of_every_kind_come_from_the_schema_and_its_references():
    log = """name: "log.proto" package: "ours" dependency: "bid.proto" dependency: "vendor.proto"
    message_type { name: "Log"
      field { name: "request" number: 1 type_name: ".rtb.Request" }
      extension { name: "deals" number: 300 type: TYPE_SINT32 label: LABEL_REPEATED
        extendee: ".rtb.Request" options { packed: true } }
      extension { name: "floor" number: 100 type: TYPE_FLOAT extendee: ".vendor.Slot" } }"""
    vendor = """name: "vendor.proto" package: "vendor" dependency: "bid.proto"
    enum_type { name: "Fold" value { name: "ABOVE" number: 1 } value { name: "BELOW" number: 3 } }
    message_type { name: "Slot" field { name: "w" number: 1 type: TYPE_INT32 }
      extension_range { start: 100 end: 200 } }
    extension { name: "slot" number: 200 type_name: ".vendor.Slot" extendee: ".rtb.Request" }
    extension { name: "fold" number: 201 type_name: ".vendor.Fold" extendee: ".rtb.Request" }"""
    event = """request { id: "q" [ours.Log.deals]: [-1, 2] [vendor.fold]: BELOW
      [vendor.slot] { w: 300 [ours.Log.floor]: 0.1 } }"""
    found = read(event, log, vendor, f'name: "bid.proto" package: "rtb" {REQUEST}')
    assert found == {
        "request": {"id": "q", "slot": {"w": 300, "floor": 0.1}, "fold": "BELOW", "deals": [-1, 2]}
    }


def test_an_extension_whose_name_is_taken_has_its_full_name():
    def extension(name, number):
        members = f'name: "{name}" number: {number} type: TYPE_INT32 extendee: ".Request"'
        return f"extension {{ {members} }}"

    file = f"""name: "bid.proto" {REQUEST} {extension("id", 100)}
    message_type {{ name: "A" {extension("id", 101)} {extension("ext", 102)} }}
    message_type {{ name: "B" {extension("ext", 103)} }}"""
    found = read('id: "q" [id]: 1 [A.id]: 2 [A.ext]: 3 [B.ext]: 4', file)
    assert found == {"id": "q", "[id]": 1, "A.id": 2, "A.ext": 3, "B.ext": 4}


@pytest.mark.parametrize(
    ("path", "name", "body", "expected"),
    [
        (
            "google/type/money",
            "google.type.Money",
            b"\n\3EUR\x10\7",
            {"currency_code": "EUR", "units": 7, "nanos": 0},
        ),
        ("google/type/decimal", "google.type.Decimal", b"\n\0031.5", {"value": "1.5"}),
        (
            "google/type/interval",
            "google.type.Interval",
            b"\n\0",
            {"start_time": "1970-01-01T00:00:00Z"},
        ),
        ("google/type/phone_number", "google.type.PhoneNumber", b"", {"extension": ""}),
        (
            "confluent/type/decimal",
            "confluent.type.Decimal",
            b"\n\1\xff\x18\2",
            {"value": "/w==", "precision": 0, "scale": 2},
        ),
        (
            "confluent/types/decimal",
            "confluent.type.Decimal",
            b"",
            {"value": "", "precision": 0, "scale": 0},
        ),
    ],
)
def test_the_registrys_built_in_files_need_no_reference(path, name, body, expected):
    file = file_of(f"""dependency: "confluent/meta.proto" dependency: "{path}.proto"
    message_type {{ name: "E" field {{ name: "v" number: 1 type_name: ".{name}" }} }}""")
    assert transcode([file], b"\n" + bytes([len(body)]) + body) == {"v": expected}
