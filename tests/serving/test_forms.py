"""The same event gives the same keys in training and in every scorer, in whatever form it arrives.

Each key that the trainer hashes has a random weight and vector. So a scorer that loses, adds or
changes a key gives another prediction.
"""

import json
import random
import subprocess
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, json_format

from stream_ftrl import Scorer
from stream_ftrl.batches import Blobs, Records, Side
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.inputs import decode_all, topic_decoder
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.file import Header, Version, encode
from stream_ftrl.snapshots.weights.rows import EMPTY, Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.events.reference import key
from tests.serving.choosing import plain_predictions
from tests.serving.libraries import (
    FIRST_PLACE,
    Avro,
    Protobuf,
    framed,
    message_class,
    message_type,
    registered,
)
from tests.serving.server import serving
from tests.sources.schemas.registry import running_registry

IMPRESSIONS = 40
SCHEMAS = {"proto3": Protobuf("proto3"), "proto2": Protobuf("proto2"), "avro": Avro()}
POSITION = "ad_items.slot_number"
ALL_FIELDS = {"features": {"*": "category", "past_ads": "ignore", "ad_items": "ignore"}}
LISTED = {
    "impressions": {"each": "features.ad_items"},
    "features": {
        "site_name": "category",
        "user_id": "category",
        "user_token": "category",
        "is_new": "category",
        "floor_price": "number",
        "quality_score": {"kind": "number", "buckets": [0, 0.1, 1]},
        "user_device.device_kind": "category",
        "user_device.pixel_ratio": {"kind": "number", "transform": "log"},
        "user_device.device_ext.is_video": "category",
        "billing_kind": "category",
        "budget": "category",
        "seen_at": "category",
        "seen_kinds": "list",
        "seen_tokens": "list",
        "past_ads[*].ad_kind": "list",
        "past_ads.0.is_video": "category",
        "past_ads[ad_kind=PHONE].ad_id": "category",
        "last_ad.slot_number": "category",  # of the position's type, but it keeps its default
        "ad_items.ad_id": "category",
        "ad_items.ad_kind": "category",
        POSITION: "position",
        "video_by_js": {"kind": "cross", "of": ["ad_items.is_video", "user_device.has_js"]},
        "place_by_new": {"kind": "cross", "of": [POSITION, "is_new"]},
    },
}
SPECS = {"all fields": ALL_FIELDS, "listed": LISTED}


class Trained(NamedTuple):
    """What the trainer made of some impressions."""

    version: Version
    features: Any
    predictions: list[list[float]]
    """For each item of each impression."""


class Request(NamedTuple):
    """A ranking. Without candidates, its context is a whole event as it is logged."""

    label: str
    context: Any
    candidates: list[Any] | None
    predictions: Any

    @property
    def body(self):
        given = {"context": self.context, "candidates": self.candidates}
        return {name: value for name, value in given.items() if value is not None}


class World(NamedTuple):
    trained: Trained
    from_json: Trained
    path: Any
    requests: list[Request]
    object_requests: list[Request]
    """With values that only Python has."""


def trained(spec, values, **impressions):
    """Decode and hash records as the trainer does, and give each key random weights."""
    impressions |= {"id": "request_id", "time": "$timestamp", **spec.get("impressions", {})}
    settings = build_settings({"name": "test", **spec, "impressions": impressions})
    given = Records.of(Blobs.of(values))
    given = given._replace(offsets=np.arange(given.size), timestamps=np.full(given.size, 10**12))
    decode = topic_decoder(settings, Side.IMPRESSIONS, Transcoder)
    items, events = decode_all(decode, given)
    features, parse_errors = Hasher(FeatureSpec.of(settings)).hash(items.values)
    assert not events.parse_errors.any() and not parse_errors.any()

    keys = np.unique(features.keys)
    rng = np.random.default_rng(0)
    linear = rng.normal(0, 0.1, (len(keys), 1)).astype(np.float32)
    factors = rng.normal(0, 0.3, (len(keys), 2)).astype(np.float32)
    weights = SortedWeights(0.0, Rows(keys, linear), Rows(keys, factors), EMPTY)
    header = msgspec.structs.replace(
        Header.of(settings, 1, None, 0, 0),
        encoding="float32",
        schema=getattr(decode, "schema", {}),
        learnt_fields=tuple(np.unique(features.fields).tolist())
        if "*" in settings.features
        else (),
        first_places={POSITION: key(POSITION, FIRST_PLACE)} if settings.impressions.each else {},
    )
    flat = Predictor(weights).predict(features)
    predictions = [flat[items.offsets == row].tolist() for row in range(given.size)]
    return Trained(Version(header, weights), features, predictions)


def trained_on_records(spec, library, impressions):
    with running_registry() as registry:
        registry.schemas.append(library.registered)
        spec = spec | {"schema_registry": registry.properties}
        return trained(spec, [each.record for each in impressions], format=library.format)


def split(event, rng):
    """Return two objects that give this one when they are merged."""
    parts = {}, {}
    for name, value in event.items():
        if is_divisible(name, value) and rng.random() < 0.7:
            for part, inner in zip(parts, split(value, rng), strict=True):
                part[name] = inner
        else:
            rng.choice(parts)[name] = value
    return parts


def is_divisible(name, value):
    """A union's wrapper around a plain value is not."""
    # Nor is a map's message, which Protobuf does not merge either.
    if not isinstance(value, dict) or name in ("device_by_id", "deviceById"):
        return False
    return len(value) > 1 or any(isinstance(inner, dict) for inner in value.values())


def without_first_place(item):
    names = "slot_number", "slotNumber"
    return {name: v for name, v in item.items() if not (name in names and v == FIRST_PLACE)}


def requests_for(label, event, predictions, has_slates, rng):
    """Yield the ways in which an ad server may ask for one impression."""
    right = pytest.approx(predictions, abs=1e-6)
    features = event["features"]
    yield Request(f"{label}, whole", event, None, right)
    yield Request(f"{label}, flat", features, None, right)
    if not has_slates:
        context, candidate = split(features, rng)
        yield Request(f"{label}, split", {"features": context}, [{"features": candidate}], right)
        yield Request(f"{label}, no context", {}, [event], right)
        yield Request(f"{label}, empty candidate", event, [{}], right)
        return
    name = "adItems" if "adItems" in features else "ad_items"
    items = list(map(without_first_place, features[name]))
    rest = {other: value for other, value in features.items() if other != name}
    context, own = split(rest, rng)
    candidates = [{"features": own | {name: rng.choice([item, [item]])}} for item in items]
    yield Request(f"{label}, split", {"features": context}, candidates, right)
    yield Request(f"{label}, bare items", {"features": rest}, items, right)
    yield Request(f"{label}, flat items", {"features": rest}, [{name: i} for i in items], right)


@pytest.fixture(scope="module", params=SCHEMAS)
def library(request):
    return SCHEMAS[request.param]


@pytest.fixture(scope="module", params=SPECS)
def world(request, library, tmp_path_factory):
    spec = SPECS[request.param]
    rng = random.Random(0)
    impressions = [library.impression(rng) for _ in range(IMPRESSIONS)]
    from_records = trained_on_records(spec, library, impressions)
    from_json = trained(spec, [each.logged for each in impressions])
    path = tmp_path_factory.mktemp("forms") / "weights.safetensors"
    path.write_bytes(encode(from_records.version))

    requests = []
    object_requests = []
    for impression, predictions in zip(impressions, from_records.predictions, strict=True):
        for label, event in impression.forms.items():
            requests += requests_for(label, event, predictions, spec is LISTED, rng)
        for label, event in impression.objects.items():
            object_requests += requests_for(label, event, predictions, spec is LISTED, rng)
    return World(from_records, from_json, path, requests, object_requests)


def assert_right(requests, answers):
    assert requests
    for request, answer in zip(requests, answers, strict=True):
        assert answer == request.predictions, f"{request.label}: {request.body}"


def whole(requests):
    return [request for request in requests if request.candidates is None]


def single(requests):
    return [request for request in whole(requests) if len(request.predictions.expected) == 1]


def keys_by_row(features):
    return [sorted(row.tolist()) for row in np.split(features.keys, features.starts[1:-1])]


def java_answers(command, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    printed = subprocess.check_output(command, input=lines, text=True)
    return list(map(json.loads, printed.splitlines()))


def test_the_trainer_reads_json_as_it_reads_records(world):
    assert keys_by_row(world.from_json.features) == keys_by_row(world.trained.features)
    firsts = [items[0] for items in world.trained.predictions]
    assert len(set(firsts)) == IMPRESSIONS
    assert all(0.01 < prediction < 0.99 for prediction in firsts)


def test_python(world):
    scorer = Scorer.load(world.path)
    requests = world.requests + world.object_requests
    assert_right(requests, [scorer.rank(r.context, r.candidates).tolist() for r in requests])
    assert_right(single(requests), [[scorer.predict(r.context)] for r in single(requests)])

    texts = single(world.requests)
    assert_right(texts, [[scorer.predict(json.dumps(r.context))] for r in texts])
    batch = scorer.predict_batch([request.context for request in whole(requests)])
    right = [each for request in whole(requests) for each in request.predictions.expected]
    assert batch.tolist() == pytest.approx(right, abs=1e-6)


def test_many_requests_at_once(world):
    requests = [request for request in world.requests if request.candidates]
    pairs = [(request.context, request.candidates) for request in requests]
    answers = zip(requests, plain_predictions(Scorer.load(world.path), pairs), strict=True)
    assert_right(*zip(*(pair for pair in answers if pair[1]), strict=True))


def test_http(world, tmp_path):
    with serving(tmp_path, "--weights", world.path) as server:
        rankings = [server.post("/v1/rank", r.body)[1] for r in world.requests]
        events = [server.post("/v1/predict", r.context)[1] for r in single(world.requests)]
    assert_right(world.requests, [answer.get("predictions", answer) for answer in rankings])
    assert_right(single(world.requests), [[answer.get("prediction")] for answer in events])


def test_java(world, java_scorer):
    lines = [r.context if r.candidates is None else r.body for r in world.requests]
    rankings = java_answers([*java_scorer, "--rank", world.path], lines)
    assert_right(world.requests, [answer.get("predictions", answer) for answer in rankings])
    events = single(world.requests)
    predictions = java_answers([*java_scorer, world.path], [r.context for r in events])
    assert_right(events, [[prediction] for prediction in predictions])


def request_file(syntax, fields):
    file = descriptor_pb2.FileDescriptorProto(name="r.proto", package="rtb", syntax=syntax)
    file.message_type.append(message_type("Request", {"impression_id": "string", **fields}))
    devices = {"UNKNOWN": 0, "PERSONAL_COMPUTER": 2, "HIGHEND_PHONE": 4}
    values = [{"name": name, "number": number} for name, number in devices.items()]
    file.enum_type.add(name="DeviceType", value=values)
    return file


def replayed(deployment, file, rates):
    """Learn from simulated impressions in Kafka, and return the weights' path.

    `rates` has the fields of each kind of impression, and its click rate.
    """
    kind = message_class(file)
    rng = random.Random(0)
    clicked_at = wall_time() + 30_000  # an impression's time is that of its record
    impressions = []
    clicks = []
    for number in range(12_000):
        fields, rate = rng.choice(rates)
        impressions.append((framed(kind(impression_id=f"q{number}", **fields)), 0))
        if rng.random() < rate:
            clicks.append(({"impression_id": f"q{number}", "timestamp": clicked_at}, 0))
    for topic, records in ((deployment.impressions, impressions), (deployment.clicks, clicks)):
        deployment.cluster.ensure_topic(topic.name, config={})
        deployment.send(topic.name, records)

    path = deployment.directory / "weights.safetensors"
    with running_registry() as registry:
        registry.schemas.append(registered(file))
        deployment.configure(
            impressions={"format": "protobuf", "time": "$timestamp", "features": "$"},
            schema_registry=registry.properties,
        )
        deployment.replay("--flush", "--weights-out", path)
    return path


def ranked_by_each_scorer(path, candidates, java_scorer):
    """Return the predictions on which Python, HTTP and Java agree."""
    request = {"context": {}, "candidates": candidates}
    in_python = Scorer.load(path).rank({}, candidates).tolist()
    with serving(path.parent, "--weights", path) as server:
        assert server.post("/v1/rank", request)[1]["predictions"] == in_python
    (in_java,) = java_answers([*java_scorer, "--rank", path], [request])
    assert in_java["predictions"] == pytest.approx(in_python, abs=1e-6)
    return in_python


def test_openrtb_json_is_scored_as_its_protobuf_was_learnt(deployment, java_scorer):
    file = request_file("proto2", {"devicetype": "DeviceType", "instl": "bool"})
    rates = [
        ({"devicetype": 4, "instl": True}, 0.3),
        ({"devicetype": 4, "instl": False}, 0.1),
        ({"devicetype": 2, "instl": True}, 0.06),
        ({"devicetype": 2, "instl": False}, 0.02),
    ]
    path = replayed(deployment, file, rates)
    asked = [
        {"devicetype": "HIGHEND_PHONE", "instl": True},
        {"devicetype": "PERSONAL_COMPUTER", "instl": False},
        {"devicetype": 4, "instl": 1},
        {"devicetype": 2, "instl": 0},
    ]
    predictions = ranked_by_each_scorer(path, asked, java_scorer)
    assert predictions[2:] == predictions[:2]
    assert predictions[:2] == pytest.approx([0.3, 0.02], rel=0.25)


def test_two_ads_in_protobuf_json_get_their_own_rates(deployment, java_scorer):
    file = request_file("proto3", {"site": "string", "ad_id": "int64"})
    rates = [({"site": "news", "ad_id": 0}, 0.02), ({"site": "news", "ad_id": 7}, 0.2)]
    path = replayed(deployment, file, rates)
    asked = [json_format.MessageToDict(message_class(file)(**fields)) for fields, _ in rates]
    assert asked == [{"site": "news"}, {"site": "news", "adId": "7"}]
    assert ranked_by_each_scorer(path, asked, java_scorer) == pytest.approx([0.02, 0.2], rel=0.25)
