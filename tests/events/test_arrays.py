"""A record that is a JSON array is read as its events."""

import json
import random

import numpy as np
import pytest

from stream_ftrl.batches import FILTERED, Side
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.arrays import split_arrays
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.join.inputs import json_decoder
from tests.events.reference import records
from tests.events.times import NOW

OK, NOT_JSON = ParseError.NONE, ParseError.NOT_JSON
CLICK = b'{"impression_id":1,"timestamp":%d}' % NOW


def decoded(*values, side=Side.CLICKS, **sections):
    settings = build_settings({"name": "m", "features": {"*": "category"}} | sections)
    return json_decoder(settings, side)(records(*values))


def event(id_, **more):
    return {"impression_id": id_, "timestamp": NOW + id_} | more


def test_elements_are_decoded_as_records_are_and_share_an_offset():
    events = [event(n, note='],"\\[{', tags=[[n], {}]) for n in range(6)]
    found_records, found = decoded(events[:3], events[3], events[4:5], [], events[5])
    _, expected = decoded(*events)
    valid = found.parse_errors == OK
    assert found.parse_errors.tolist() == [OK] * 5 + [FILTERED, OK]
    assert found.ids[valid].tolist() == expected.ids.tolist()
    assert found.times[valid].tolist() == expected.times.tolist()
    assert found.items.tolist() == [0, 1, 2, 0, 0, 0, 0]
    assert found_records.offsets.tolist() == found.record_rows().tolist() == [0, 0, 0, 1, 2, 3, 4]
    assert json.loads(found_records.values.item(1)) == events[1]


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        (b" [\n @ ,\n @\n ]\r\n", [OK, OK]),
        (b"\xef\xbb\xbf[@,@]", [OK, OK]),
        (b"\0\0\0\0\7[@,@]", [OK, OK]),
        (b"[ ] ", [FILTERED]),
        (b'[@,null,7,"a,b",[@],[],@]', [OK, *[NOT_JSON] * 5, OK]),
        (
            b'[@,{},{"a":oops},{"a":"\xff"},@]',
            [OK, ParseError.BAD_ID, NOT_JSON, ParseError.NOT_UTF8, OK],
        ),
        (b"[@,,@}, @]", [OK, ParseError.EMPTY, NOT_JSON, OK]),
        (b'[@,@,{"impression_id":"a\\', [OK, OK, NOT_JSON]),
        (b"[@,@] and more", [OK, NOT_JSON]),
        (b"[INFO] started, at last", [NOT_JSON]),
        (b"[", [NOT_JSON]),
        (b"[@," + b" " * MAX_RECORD_BYTES + b"@]", [ParseError.TOO_LARGE]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_each_element_has_its_own_outcome(text, outcomes):
    _, events = decoded(text.replace(b"@", CLICK), b"[%s]" % CLICK)
    assert events.parse_errors.tolist() == [*outcomes, OK]


def test_where_applies_to_each_element():
    batch = [event(1, type="view"), event(2, type="click"), event(3)]
    _, events = decoded(batch, clicks={"where": {"type": "click"}})
    assert events.parse_errors.tolist() == [FILTERED, OK, FILTERED]


def test_each_confirmation_has_its_own_label_id():
    batch = [event(1, win=11), event(2), event(3, win=13)]
    _, events = decoded(batch, side=Side.ONLY_IF, only_if={"topic": "wins", "label_id": "win"})
    _, labels = decoded(event(11), event(13))
    assert events.parse_errors.tolist() == [OK, ParseError.BAD_ID, OK]
    assert events.requests[::2].tolist() == labels.ids.tolist()


def test_slates_in_an_array_keep_their_positions_and_are_numbered_through():
    slates = [event(n, ads=[{"ad": 1}, {"ad": 2}]) for n in range(2)]
    shape = {
        "side": Side.IMPRESSIONS,
        "impressions": {"each": "ads", "id": ["impression_id", "ads.$position"]},
        "clicks": {"id": ["impression_id", "position"]},
    }
    found_records, found = decoded(slates, **shape)
    _, expected = decoded(*slates, **shape)
    assert (found.ids.tolist(), found.items.tolist()) == (expected.ids.tolist(), [0, 1, 2, 3])
    assert json.loads(found_records.value(2))["ads"] == {"ad": 1, "$position": 0}

    _, many = decoded([event(n, ads=[0] * 1000) for n in range(70)], **shape)
    assert many.items[many.parse_errors == OK].max() == 2**16 - 2
    assert set(many.parse_errors.tolist()) == {OK, ParseError.TOO_MANY_ITEMS}


def test_any_bytes_give_elements_within_their_record():
    rng = random.Random(1)
    texts = [b"[" + bytes(rng.choices(b'[]{},,"\\ 1', k=rng.randrange(12))) for _ in range(20_000)]
    batch = records(*texts)
    found, rows, _ = split_arrays(batch)
    assert np.array_equal(np.unique(rows), np.arange(len(texts)))
    assert (batch.values.starts[rows] <= found.values.starts).all()
    assert (found.values.starts <= found.values.ends).all()
    assert (found.values.ends <= batch.values.ends[rows]).all()
