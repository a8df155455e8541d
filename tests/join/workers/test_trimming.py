import json
import random

import pytest

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.workers.trimming import StoredFields, Trimmer

C, NAMES = "category", ["a", "b", "c", "a.b", "k"]
SHAPES = [
    ("$", {"a.b": C, "c": "list", "b.a.c": "number"}),
    ("$", {"*": C, "a": "ignore", "b.c": "ignore"}),
    ("a", {"*": C, "b[*].a": "list", "c.1": C}),
    ("$", {"a[k=x].b": C, "a.1.c": C, "b[*]": "list", "c[*].a.b": "list"}),
    ("$", {"x": {"kind": "cross", "of": ["a.b", "c"]}, "y": {"kind": "cross", "of": ["b.0", "k"]}}),
    ("a.0", {"*": C, "k": "ignore"}),
    ("a.b", {"c": C, "a.0": C}),
]


def settings_of(features, /, **impressions):
    return build_settings({"name": "m", "features": features, "impressions": impressions}, [])


def random_json(rng, depth=0):
    """With repeated, dotted, escaped and overlong names."""
    kind = rng.random() if depth else 0
    if depth > 3 or kind > 0.65:
        return rng.choice(['"x"', '"x"', '"y\\n"', "0", "7.50", "true", "null", '""'])
    values = [random_json(rng, depth + 1) for _ in range(rng.randrange(5))]
    if kind > 0.4:
        return f"[{', '.join(values)}]"
    names = rng.choices([*NAMES, "\\u0061", "n" * 2000], [30] * 6 + [1], k=len(values))
    return "{" + ",".join(f'"{n}": {v}' for n, v in zip(names, values, strict=True)) + "}"


@pytest.mark.parametrize(("path", "features"), SHAPES)
def test_what_is_left_reads_as_the_whole_did(path, features):
    rng, settings = random.Random(1), settings_of(features, features=path, request_id="b.k")
    events = Blobs.of([random_json(rng).encode() for _ in range(5000)] + [b'{"a": secret'])
    trimmed, hasher = Trimmer(settings).trim(events), Hasher(FeatureSpec.of(settings))

    def read(values):
        rows, parse_errors = hasher.hash(values)
        requests = Decoder(settings.impressions).requests(Blobs.blank(values.size), values)
        return [column.tolist() for column in (*rows, parse_errors, requests)]

    assert read(events)[1]
    assert read(trimmed) == read(events)


def test_only_what_is_read_is_left():
    features = {"*": C, "user": "ignore", "geo.ip": "ignore", "params[key=page].value": C}
    settings = settings_of(features, logged_prediction="served.p")
    page = {"key": "page", "value": "home"}
    kept = {"impression_id": "i", "request_id": "r"}
    event = kept | {"token": "t", "served": {"p": 0.1, "by": "host"}}
    event["features"] = {"user": {"mail": "m"}, "geo": {"ip": "1", "city": "c"}, "tags": ["t"]}
    event["features"]["params"] = [{"key": "mail", "value": "m"}, page | {"referrer": "r"}]
    left = json.loads(Trimmer(settings).trim(Blobs.of([json.dumps(event).encode()])).item(0))
    learnt = {"geo": {"city": "c"}, "tags": ["t"], "params": [0, page]}
    assert left == kept | {"served": {"p": 0.1}, "features": learnt}


def test_an_experiment_keeps_its_arm_and_needs_its_unit_named():
    tree = {"name": "m", "features": {"*": C}, "impressions": {"arm": "features.arm"}}
    with pytest.raises(SettingsError, match=r"Set experiment\.unit"):
        Trimmer(build_settings(tree))
    settings = build_settings(tree, ["experiment.unit=user.id"])
    kept = {"user": {"id": 7}, "features": {"arm": "b", "ad": 1}}
    event = json.dumps(kept | {"user": {"id": 7, "mail": "m"}}).encode()
    assert json.loads(Trimmer(settings).trim(Blobs.of([event])).item(0)) == kept
    assert "user.id" in StoredFields.of(build_settings(tree)).lacks(StoredFields.of(settings))


def test_an_item_of_a_slate_keeps_its_position():
    features = {"ads.id": C, "ads.$position": C}
    settings = settings_of(features, features="$", each="ads", id="ads.id")
    slate = {"timestamp": 1_700_000_000, "ip": "1", "ads": [{"id": 1}, {"id": 2, "bid": 3}]}
    records = Records.of(Blobs.of([json.dumps(slate).encode()]))
    items = Decoder(settings.impressions, numbered=True).split(records, 2 * 10**12)[0].values
    assert json.loads(Trimmer(settings).trim(items).item(1)) == {"ads": {"id": 2, "$position": 1}}


@pytest.mark.parametrize(
    ("stored", "wanted", "lacking"),
    [
        ({"a": C, "b": C}, {"a": "number", "x": {"kind": "cross", "of": ["b", "c"]}}, ["c"]),
        ({"a": C}, {"*": C}, ["*"]),
        ({"*": C, "u": "ignore"}, {"a": C, "u.id": C, "l.0.b": C}, ["l.0.b", "u.id"]),
        ({"*": C, "u": "ignore"}, {"*": C}, ["u"]),
        ({"*": C, "u.id": "ignore"}, {"*": C, "u": "ignore"}, []),
    ],
)
def test_fields_that_were_not_stored_are_named(stored, wanted, lacking):
    first, second = (StoredFields.of(settings_of(each)) for each in (stored, wanted))
    assert first.lacks(second) == lacking
