import json
import random

import pytest
import xxhash

from stream_ftrl.config.events import ClickSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.ids import canonical_id
from tests.events.reference import hasher, key, records
from tests.events.times import NOW

UUID = "0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d"
BARE = UUID.replace("-", "")


def hashes(ids):
    events = [{"impression_id": id_, "timestamp": NOW} for id_ in ids]
    return Decoder(ClickSettings()).decode(records(*events), NOW).ids.tolist()


def digest(text, seed=0):
    return xxhash.xxh64_intdigest(text.encode(), seed)


@pytest.mark.parametrize("uuid", [UUID, BARE])
def test_a_uuid_is_one_id_whichever_letters_are_capitals(uuid):
    forms = [uuid[:at] + uuid[at].upper() + uuid[at + 1 :] for at in range(len(uuid))]
    assert set(hashes([uuid, uuid.upper(), *forms])) == {digest(uuid)}


@pytest.mark.parametrize("uuid", [UUID, BARE])
def test_a_uuid_is_lowered_in_keys_parts_requests_and_escapes(uuid):
    upper = uuid.upper()
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in upper)
    text = f'{{"a":"{upper}","b":"{escaped}","request_id":"{upper}","timestamp":{NOW}}}'
    batch = records(text.encode(), keys=[upper.encode()])
    events = Decoder(ClickSettings(id=("a", "b"))).decode(batch, NOW)
    assert (events.ids[0], events.requests[0]) == (digest(uuid, digest(uuid)), digest(uuid))
    assert Decoder(ClickSettings(id="$key")).decode(batch, NOW).ids[0] == digest(uuid)


def test_case_matters_in_every_other_id():
    others = ["AB", "DEADBEEF", "aGVsbG8gd29ybGQgaGVsbG8gd29ybGQh", f"imp-{UUID.upper()}"]
    others += [BARE.upper() + "ABCD", BARE.upper()[1:], UUID.upper()[1:] + "A"]
    for uuid in (UUID.upper(), BARE.upper()):
        others += [uuid[:at] + odd + uuid[at + 1 :] for at in range(len(uuid)) for odd in "G_\r"]
    assert hashes(others) == list(map(digest, others))


def test_python_and_the_kernel_agree():
    rng = random.Random(1)
    ids = [
        "".join(rng.choice("aF0-gG@`") if rng.random() < 0.05 else letter for letter in uuid)
        for uuid in [UUID, BARE, UUID.upper(), BARE.upper()] * 500
    ]
    assert hashes(ids) == [digest(canonical_id(id_)) for id_ in ids]


def test_a_feature_keeps_its_case():
    event = json.dumps({"features": {"ad": UUID.upper()}}).encode()
    features, _ = hasher({"ad": "category"}).hash(records(event).values)
    assert features.keys.tolist() == [key("ad", UUID.upper())]
