"""A slate's context is hashed once, and its items get the rows that whole records would."""

import json
import random
from unittest.mock import patch

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events import layouts, stream_hasher
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.stream_hasher import StreamHasher

COMPUTED = {
    "*": "category",
    "page.ads.price": "number",
    "page.ads.$position": "position",
    "pair": {"kind": "cross", "of": ["user", "page.ads.id"]},
    "late_pair": {"kind": "cross", "of": ["zone", "page.ads.$position"]},
    "match": {"kind": "dot", "of": ["taste", "page.ads.vector"]},
}


def settings_with(features, root="$"):
    impressions = {"each": "page.ads", "id": ["id", "page.ads.id"], "features": root}
    tree = {"impressions": impressions, "clicks": {"id": ["id", "ad"]}, "features": features}
    return build_settings({"name": "m", **tree})


def random_item(rng):
    members = {"id": rng.randrange(50), "price": rng.choice([1.5, 20, None, "bad"])}
    members |= {"tags": rng.sample("abcd", rng.randrange(3)), "vector": [rng.random(), 1]}
    members |= {"shop": {"name": rng.choice("xy")}}
    item = {name: value for name, value in members.items() if rng.random() < 0.8}
    return rng.choice([item] * 12 + ["text", 7, None, ["a"], {}])


def random_slate(rng):
    page = {"kind": rng.choice("ab"), "ads": [random_item(rng) for _ in range(rng.randrange(1, 6))]}
    page |= rng.choice([{}, {}, {"width": rng.randrange(2)}, {"ads.id": 3}])
    slate = {"id": 1, "timestamp": 1_700_000_000_000, "user": rng.choice("uv")}
    slate |= {"taste": [0.5, rng.randrange(2)], "seen": ["a", "b"], "page": page}
    return json.dumps(slate | rng.choice([{}, {"zone": rng.choice("yz")}])).encode()


def items_of(settings, slates):
    decoder = Decoder(settings.impressions, FeatureSpec.of(settings).needs_positions)
    records, _ = decoder.split(Records.of(Blobs.of(slates)), 0)
    return records.values


@pytest.mark.parametrize(
    "settings",
    [
        settings_with({"*": "category"}),
        settings_with(COMPUTED),
        settings_with({"*": "category", "page": "ignore"}),
        settings_with({"*": "category", "page.ads": "ignore"}),
        settings_with({"user": "category", "page.ads": "category"}),
        settings_with({"*": "category"}, root="page"),
        settings_with({"*": "category"}, root="page.ads"),
    ],
)
def test_items_get_the_rows_of_the_plain_hasher(settings):
    rng = random.Random(0)
    spec = FeatureSpec.of(settings)
    first_places = {"page.ads.$position": 5} if spec.needs_positions else {}
    hasher = StreamHasher(spec, first_places)
    with patch.object(layouts, "_PAUSE", 0):
        for _ in range(20):
            values = items_of(settings, [random_slate(rng) for _ in range(100)])
            features, parse_errors = hasher.hash_batch(values)
            expected, expected_errors = Hasher(spec, first_places).hash(values)
            assert np.array_equal(parse_errors, expected_errors)
            assert all(map(np.array_equal, features, expected))


def test_the_context_is_read_from_a_slates_first_item_alone():
    settings = settings_with({"*": "category"})
    slate = {"id": 1, "timestamp": 1_700_000_000_000, "page": {"ads": [{"id": 1}] * 9}}
    values = items_of(settings, [json.dumps(slate | {"user": user}).encode() for user in "uv"])
    hasher = StreamHasher(FeatureSpec.of(settings))
    hasher.hash_batch(values)
    with patch.object(stream_hasher, "_hash", wraps=stream_hasher._hash) as kernel:
        hasher.hash_batch(values)
    assert kernel.call_args.args[-1].context["start"] == values.starts[9]
