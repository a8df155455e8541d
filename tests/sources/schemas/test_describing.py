"""What the weights keep of Avro and Protobuf schemas."""

from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

from stream_ftrl.events.schema import ROOT, SAME_RECORD, Type
from stream_ftrl.sources.schemas.describing import PLAIN, describe_avro, describe_protobuf, united

PROTO3 = """
name: "a.proto" package: "ads" syntax: "proto3"
dependency: ["google/protobuf/wrappers.proto", "google/protobuf/timestamp.proto",
  "google/protobuf/any.proto"]
enum_type { name: "Kind" options { allow_alias: true }
  value { name: "BANNER" number: 0 } value { name: "IMAGE" number: 0 }
  value { name: "VIDEO" number: -2 } }
message_type { name: "Shown"
  field { name: "ad_id" number: 1 type: TYPE_INT64 }
  field { name: "kind" number: 2 type_name: ".ads.Kind" }
  field { name: "paid" number: 3 type: TYPE_BOOL }
  field { name: "token" number: 4 type: TYPE_BYTES }
  field { name: "prices" number: 5 type: TYPE_FLOAT label: LABEL_REPEATED }
  field { name: "tags" number: 6 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "flags" number: 7 type_name: "FlagsEntry" label: LABEL_REPEATED }
  field { name: "bid" number: 8 type_name: ".google.protobuf.DoubleValue" }
  field { name: "at" number: 9 type_name: ".google.protobuf.Timestamp" }
  field { name: "more" number: 10 type_name: ".google.protobuf.Any" }
  field { name: "parent" number: 11 type_name: ".ads.Shown" }
  field { name: "city" number: 12 type: TYPE_STRING oneof_index: 0 proto3_optional: true }
  oneof_decl { name: "_city" }
  nested_type { name: "FlagsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_BOOL } } }
message_type { name: "Other"
  field { name: "ad_id" number: 1 type: TYPE_INT64 }
  field { name: "paid" number: 2 type: TYPE_INT32 }
  field { name: "page_name" number: 3 type: TYPE_STRING } }
"""
PROTO2 = """
name: "b.proto" package: "rtb"
message_type { name: "Request" extension_range { start: 100 end: 200 }
  field { name: "imp" number: 1 type_name: ".rtb.Imp" }
  field { name: "test" number: 2 type: TYPE_BOOL default_value: "true" } }
message_type { name: "Imp" extension_range { start: 100 end: 200 } }
message_type { name: "Extra" field { name: "deal" number: 1 type: TYPE_STRING } }
extension { name: "extra" number: 100 extendee: ".rtb.Imp" type_name: ".rtb.Extra" }
extension { name: "test" number: 100 extendee: ".rtb.Request" type: TYPE_BOOL }
extension { name: "zone" number: 101 extendee: ".rtb.Request" type: TYPE_STRING }
"""


def described(text, name):
    pool = descriptor_pool.DescriptorPool()
    for module in (any_pb2, timestamp_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return describe_protobuf(pool.FindMessageTypeByName(name))


def record(name, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


def field_types(schema, name=ROOT):
    return {field: schema.get(kind) for field, kind in schema[name].members.items()}


def test_a_message_has_its_json_names_its_defaults_and_its_types():
    schema = united([described(PROTO3, "ads.Shown")])
    assert schema[ROOT] == schema["ads.Shown"]
    assert schema[ROOT].aliases == {"adId": "ad_id"}
    assert repr(schema[ROOT].defaults) == repr(
        {"ad_id": 0, "kind": "BANNER", "paid": False, "token": ""}
    )
    assert field_types(schema) == {
        **dict.fromkeys(["ad_id", "tags", "at", "city"]),
        "more": Type("null"),
        "kind": Type("enum", {"0": "BANNER", "-2": "VIDEO"}),
        "paid": Type("boolean"),
        "token": Type("base64"),
        "prices": Type("array", items="<float>"),
        "flags": Type("map", items="<boolean>"),
        "bid": Type("double"),
        "parent": schema[ROOT],
    }
    assert schema["<float>"] == Type("float")


def test_extensions_have_the_names_of_protobufs_json_and_of_openrtbs():
    schema = united([described(PROTO2, "rtb.Request")])
    assert list(schema[ROOT].members) == ["imp", "test", "rtb.test", "zone"]
    assert schema[ROOT].aliases == {
        "[rtb.test]": "rtb.test",
        "[rtb.zone]": "zone",
        "ext": SAME_RECORD,
        "ext.rtb.test": "rtb.test",
        "ext.zone": "zone",
    }
    assert schema["rtb.Imp"].aliases == {
        "[rtb.extra]": "extra",
        "ext": SAME_RECORD,
        "ext.extra": "extra",
        "ext.deal": "extra.deal",
    }
    assert schema["rtb.Extra"] == Type("record", {"deal": PLAIN})
    assert not schema[ROOT].defaults


def test_several_roots_have_all_their_fields_and_the_defaults_that_they_share():
    root = united([described(PROTO3, "ads.Shown"), described(PROTO3, "ads.Other")])[ROOT]
    assert {"kind", "page_name"} < root.members.keys()
    assert root.aliases == {"adId": "ad_id", "pageName": "page_name"}
    assert root.defaults == {"ad_id": 0}


def test_the_newest_type_of_a_name_counts():
    old = describe_avro(record("A", gone="float", inner=record("B", price="float")))
    new = describe_avro(record("A", inner=record("B", price="double")))
    assert united([old, new]) == united([new])
    assert field_types(united([new, old]), "B") == {"price": Type("float")}


def test_avros_scalars():
    def logical(kind, name, /, **more):
        return {"type": kind, "logicalType": name, **more}

    cases = {
        "text": ("string", None),
        "flag": ("boolean", None),
        "kind": ({"type": "enum", "name": "Kind", "symbols": ["A"]}, None),
        "ids": ({"type": "array", "items": "long"}, None),
        "raw": ("bytes", Type("latin1")),
        "price": (logical("bytes", "decimal", scale=2), Type("decimal", scale=2)),
        "invalid": (logical("bytes", "decimal", scale=-1), Type("latin1")),
        "id": (logical("string", "uuid"), Type("uuid")),
        "packed": (logical("fixed", "uuid", name="Id", size=16), Type("uuid", scale=16)),
        "again": ("Id", Type("uuid", scale=16)),
        "span": (logical("fixed", "duration", name="Span", size=12), Type("duration")),
        "day": (logical("int", "date"), Type("date")),
        "time": (logical("long", "time-micros"), Type("time", scale=6)),
        "at": (logical("long", "timestamp-millis"), Type("timestamp", scale=3)),
        "nanos": (logical("long", "timestamp-nanos"), None),
    }
    avro = record("A", **{name: kind for name, (kind, _) in cases.items()})
    expected = {name: kind for name, (_, kind) in cases.items()}
    assert field_types(united([describe_avro(avro)])) == expected


def test_a_unions_branches_have_the_names_of_avros_json():
    day = {"type": "int", "logicalType": "date"}
    mixed = ["null", "string", {"type": "map", "values": "float"}, "geo.Place", "A"]
    avro = record("ads.A", day=["null", day], count=["null", "int"], mixed=mixed)
    schema = united([describe_avro(avro, [record("geo.Place", city="string")])])
    branches = {"string": PLAIN, "map": "{<float>}", "geo.Place": "geo.Place", "ads.A": "ads.A"}
    assert field_types(schema) == {
        "day": Type("union", {"int": "<date>"}, items="<date>"),
        "count": Type("union", {"int": PLAIN}, items=PLAIN),
        "mixed": Type("union", branches, items="geo.Place"),
    }


def test_an_event_without_a_wrapper_may_be_any_branch_of_a_root_union():
    references = [record("Click", id="string"), record("Shown", price="float")]
    schema = united([describe_avro(["Click", "Shown"], references)])
    assert schema[ROOT].members == {"Click": "Click", "Shown": "Shown"}
    assert field_types(schema, schema[ROOT].items) == {"id": None, "price": Type("float")}


def test_the_root_of_a_batch_is_one_event():
    event = record("A", price="float")
    batch = {"type": "array", "items": event}
    assert united([describe_avro(batch)]) == united([describe_avro(event)])
    assert united([describe_avro("string")]) == united([]) == {}
