"""Junk, outages and contexts: what the registry is asked, and who is blamed for its answer."""

import base64
import json
import random
import socket
import time
import uuid

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from stream_ftrl.errors import RegistryAwayError, StreamFtrlError
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.sources.schemas import registry as lookups
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.events.reference import records
from tests.sources.schemas.registry import Registry, running_registry

BAD = ParseError.UNDECODABLE
UNKNOWN = 404, {"error_code": 40403, "message": "not found"}
FORBIDDEN = 403, {"error_code": 40301, "message": "denied"}
GLUE = b"\3\0" + uuid.UUID(int=7 << 64).bytes + b"\x0e"
APICURIO = b"\0" + (1).to_bytes(8) + b"\x0e"


def schema(field, kind="int", **more):
    record = {"type": "record", "name": field.upper(), "fields": [{"name": field, "type": kind}]}
    return {"schema": json.dumps(record), **more}


def seven(schema_id):
    """A record whose one field is 7."""
    return schema_id.to_bytes(5) + b"\x0e"


def errors(transcoder, *values):
    return transcoder.to_json(records(*values))[1].tolist()


@pytest.fixture
def registry(monkeypatch):
    for name in ("_LAG_SECONDS", "_BLIP_SECONDS", "_PAUSE_SECONDS"):
        monkeypatch.setattr(lookups, name, 0)
    with running_registry() as server:
        server.schemas += [schema("a"), schema("b")]
        yield server


@pytest.fixture
def transcoder(registry):
    return Transcoder("avro", registry.properties)


def test_what_cannot_be_a_frame_is_undecodable_without_the_registry(registry, transcoder):
    registry.failure = 503
    junk = seven(0), seven(2**31), seven(2**32 - 1), b"\0\0\0", b"\1" * 16, b"{}", b"\2" * 20
    assert errors(transcoder, *junk, bytes(20)) == [BAD] * 8
    assert transcoder.causes == {"the record lacks Confluent's framing": 8}
    assert not registry.requests


@pytest.mark.parametrize(
    ("value", "owner"),
    [(GLUE, "AWS Glue's"), (b"\3\5" + GLUE[2:], "AWS Glue's"), (APICURIO, "Apicurio's")],
)
def test_another_registrys_framing_is_named(transcoder, value, owner):
    assert errors(transcoder, value) == [BAD]
    assert f"lacks Confluent's framing, and looks like {owner}" in min(transcoder.causes)


@pytest.mark.parametrize("junk_first", [True, False])
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (UNKNOWN, "has no schema 9"),
        (FORBIDDEN, "refuses schema 9 (HTTP 403)"),
        ((422, {"error_code": 42201}), "refuses schema 9 (HTTP 422)"),
        ((200, {"schema": "{"}), "schema 9 cannot be read as avro"),
        ((200, {"schema": "{}", "schemaType": "JSON"}), "schema 9 is json, not avro"),
        (
            (200, schema("c", references=[{"name": "X", "subject": "x", "version": 8}])),
            "has no version 8 of x",
        ),
    ],
)
def test_a_schema_of_no_use_costs_only_its_records(registry, transcoder, answer, cause, junk_first):
    registry.answers["/schemas/ids/9"] = answer
    order = 1 if junk_first else -1
    assert errors(transcoder, *[seven(9), seven(1)][::order]) == [BAD, 0][::order]
    assert cause in min(transcoder.causes)
    registry.requests.clear()
    assert errors(transcoder, seven(9), seven(1)) == [BAD, 0]
    assert not registry.requests


@pytest.mark.parametrize("body", [{"error_code": 404}, {"code": 404}, b"<html>"])
def test_a_registry_may_have_no_route_for_a_guid(registry, transcoder, body):
    for first in (1, 2):  # before it has ever given a schema, and after
        guid = bytes([first]) * 16
        registry.answers[f"/schemas/guids/{uuid.UUID(bytes=guid)}"] = 404, body
        assert errors(transcoder, b"\1" + guid, seven(1)) == [BAD, 0]


def test_a_registry_may_fail_to_serialize_an_avro_schema(registry):
    registry.failure = [None, (500, {"error_code": 500})]
    transcoder = Transcoder("protobuf", registry.properties)
    assert errors(transcoder, seven(1)) == [BAD]
    assert transcoder.causes == {"the schema 1 is avro, not protobuf": 1}

    file = descriptor_pb2.FileDescriptorProto(message_type=[{"name": "E"}]).SerializeToString()
    as_text = {"schemaType": "PROTOBUF", "schema": "message E {}"}
    serialized = as_text | {"schema": base64.b64encode(file).decode()}
    registry.failure = [(200, serialized), (200, as_text), (500, {"error_code": 500})]
    with pytest.raises(RegistryAwayError):
        errors(transcoder, b"\0\0\0\0\2\0")
    time.sleep(0.5)
    assert errors(transcoder, b"\0\0\0\0\2\0") == [0]


@pytest.mark.parametrize("repeats", [1, 3])
def test_countless_ids_cost_few_requests_and_no_valid_record(registry, transcoder, repeats):
    rng = random.Random(0)
    junk = [seven(rng.randrange(10**6, 2**31)) for _ in range(10_000)]
    junk += [b"\1" + rng.randbytes(20) for _ in range(10_000)]
    junk *= repeats
    assert errors(transcoder, *junk, *[seven(1)] * 10) == [BAD] * len(junk) + [0] * 10
    assert transcoder.causes.total() == len(junk)
    assert len(registry.requests) < 100 * repeats
    assert errors(transcoder, seven(2)) == [0], "the next id is believed at first sight"


def test_junk_uses_up_no_wait_for_a_replica_that_lags(registry, transcoder):
    errors(transcoder, seven(1), *map(seven, range(10**6, 10**6 + 200)))
    registry.failure = [None, UNKNOWN]
    assert errors(transcoder, seven(2)) == [0]


def test_a_replica_may_lag_and_an_unknown_schema_is_asked_for_again(
    registry, transcoder, monkeypatch
):
    registry.failure = [None, UNKNOWN]
    assert errors(transcoder, seven(1)) == [0]

    registry.failure = None
    assert errors(transcoder, seven(3)) == [BAD]
    registry.schemas.append(schema("c"))
    assert errors(transcoder, seven(3)) == [BAD]
    monkeypatch.setattr(lookups, "_MISS_SECONDS", 0)
    assert errors(transcoder, seven(3)) == [0]


def once_back(transcoder, *values):
    deadline = time.monotonic() + 10
    while True:
        try:
            return errors(transcoder, *values)
        except RegistryAwayError:
            assert time.monotonic() < deadline


@pytest.mark.parametrize("failure", [403, 404, 408, 429, 500, 503, (200, b"<html>"), (200, {})])
def test_a_registry_that_fails_every_request_is_away(registry, transcoder, failure):
    assert errors(transcoder, seven(1)) == [0]
    registry.failure = failure if isinstance(failure, int) else [failure]
    assert errors(transcoder, seven(1)) == [0]
    with pytest.raises(RegistryAwayError) as raised:
        errors(transcoder, seven(1), seven(2))
    assert not raised.value.at_start
    registry.failure = None
    assert once_back(transcoder, seven(1), seven(2)) == [0, 0]


def test_a_wrong_login_and_a_wrong_url_are_named(registry):
    def failure():
        with pytest.raises(StreamFtrlError) as raised:
            errors(Transcoder("avro", registry.properties), seven(1))
        return raised.value

    registry.failure = 401
    assert "refused the login" in str(failure())
    assert not isinstance(failure(), RegistryAwayError)
    registry.failure = 404
    assert "HTTP 404" in str(failure())
    assert not isinstance(failure(), RegistryAwayError)
    registry.shutdown()
    registry.server_close()
    assert "Connection refused" in str(failure())
    assert failure().at_start


def test_a_token_endpoint_that_fails_and_a_silent_registry_are_away(registry, monkeypatch):
    url = registry.properties["url"]
    monkeypatch.setattr(Registry, "do_POST", lambda self: self._answer(503, b"busy"))
    login = {"credentials.source": "OAUTHBEARER", "issuer.endpoint.url": url}
    login |= dict.fromkeys(["client.id", "client.secret", "scope", "logical.cluster"], "x")
    oauth = {"url": url, **{f"bearer.auth.{key}": value for key, value in login.items()}}
    with pytest.raises(RegistryAwayError, match="no token"):
        errors(Transcoder("avro", oauth), seven(1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        properties = {"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "timeout": "1"}
        with pytest.raises(RegistryAwayError, match="Timeout"):
            errors(Transcoder("avro", properties), seven(1))


def read_topics(transcoder, topics, partitions):
    batch = records(*[seven(1)] * len(partitions))._replace(partitions=np.array(partitions))
    values = transcoder.to_json(batch, topics)[0].values
    return [json.loads(values.item(row)) for row in range(values.size)]


def test_an_id_and_its_references_are_those_of_each_topics_context(registry, transcoder):
    reference = {"name": "INNER", "subject": "shared", "version": 2}
    registry.answers |= {
        "/schemas/ids/1?subject=eu-value": (200, schema("eu", subject=":.eu:eu-value")),
        "/schemas/ids/1?subject=us-value": (
            200,
            schema("us", "INNER", subject=":.us:us-value", references=[reference]),
        ),
        "/subjects/:.us:shared/versions/2": (200, schema("inner", subject=":.us:shared")),
    }
    assert read_topics(transcoder, ["eu", "us", "plain", "eu"], [1, 0, 2, 3, 1]) == [
        {"us": {"inner": 7}},
        {"eu": 7},
        {"a": 7},
        {"eu": 7},
        {"us": {"inner": 7}},
    ]


@pytest.mark.parametrize("answer", [UNKNOWN, (404, {"error_code": 40401}), FORBIDDEN])
def test_a_topics_subjects_may_be_named_in_another_way(registry, transcoder, answer):
    registry.answers["/schemas/ids/1?subject=shown-value"] = answer
    assert read_topics(transcoder, ["shown"], [0]) == [{"a": 7}]
