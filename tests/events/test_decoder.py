import msgspec
import pytest
import xxhash

from stream_ftrl.config.events import ClickSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from tests.events.reference import records
from tests.events.times import NOW

MOMENT = 1_700_000_000_250
DEFAULT = Decoder(ClickSettings())


@pytest.mark.parametrize(
    "time",
    [
        "1700000000.25",
        "1.70000000025e9",
        "1700000000250",
        "1700000000250.0",
        "1700000000250999",
        "1700000000250999999",
        '"1700000000.250"',
        '"1700000000250000000"',
        '"2023-11-14T22:13:20.250Z"',
        '"2023-11-14 22:13:20.250999"',
        '"2023-11-14T22:13:20.250000000+00:00"',
        '"2023-11-15T03:43:20.25\\u002B05:30"',
        '"2023-11-14T14:13:20,25-0800"',
    ],
)
def test_every_form_of_a_time_is_the_same_moment(time):
    events = DEFAULT.decode(records(f'{{"impression_id":1,"timestamp":{time}}}'.encode()), NOW)
    assert (events.parse_errors[0], events.times[0]) == (ParseError.NONE, MOMENT)


@pytest.mark.parametrize(
    "time", [0, -MOMENT, 20231114, 20231114221320, 1e30, "", "11/12/2023", True, [MOMENT], {}]
)
def test_a_time_whose_meaning_would_be_a_guess_is_refused(time):
    assert (
        DEFAULT.decode(records({"impression_id": 1, "timestamp": time}), NOW).parse_errors
        == ParseError.BAD_TIME
    )


def test_an_id_is_the_same_as_number_text_or_key():
    ids = ["18446744073709551616001", '"18446744073709551616001"', "18446744073709551616001.0"]
    batch = records(*(f'{{"impression_id":{id},"timestamp":{MOMENT}}}'.encode() for id in ids))
    keyed = records(b"not even JSON", keys=[ids[0].encode()], timestamp=MOMENT)
    by_key = Decoder(ClickSettings(id="$key", time="$timestamp", request_id=None))
    found = {*DEFAULT.decode(batch, NOW).ids.tolist(), *by_key.decode(keyed, NOW).ids.tolist()}
    assert found == {xxhash.xxh64_intdigest(ids[0].encode())}
    assert (
        msgspec.json.encode(DEFAULT.ids(batch.keys, batch.values)).decode() == f"[{','.join(ids)}]"
    )
    assert by_key.ids(keyed.keys, keyed.values) == ids[:1]


@pytest.mark.parametrize(
    "text",
    [
        b'{"ad":{"id":0},"a":{"b":{"id":"x"}},"t":1700000000250}',
        b'{"a":5,"a.b.id":"x","t":1700000000250}',
        b'\xef\xbb\xbf { "\\u0061.b" : { "id" : "\\u0078" } , "t" : 1700000000250 }\r\n',
    ],
)
def test_paths_are_nested_or_flat(text):
    events = Decoder(ClickSettings(id="a.b.id", time="t")).decode(records(text), NOW)
    assert (events.ids[0], events.times[0]) == (xxhash.xxh64_intdigest(b"x"), MOMENT)


def test_the_time_is_the_earlier_of_payload_and_record():
    events = [{"impression_id": 1, "timestamp": MOMENT + shift} for shift in (-5, 5)]
    assert DEFAULT.decode(records(*events, timestamp=MOMENT), NOW).times.tolist() == [
        MOMENT - 5,
        MOMENT,
    ]


def test_a_request_id_may_be_absent_null_or_empty():
    base = {"impression_id": 1, "timestamp": MOMENT}
    events = [base, *({**base, "request_id": value} for value in (None, "", "r"))]
    assert DEFAULT.decode(records(*events), NOW).requests.tolist() == [
        0,
        0,
        0,
        xxhash.xxh64_intdigest(b"r"),
    ]


@pytest.mark.parametrize(
    ("event", "parse_error"),
    [
        (b"", ParseError.EMPTY),
        ({"timestamp": MOMENT}, ParseError.BAD_ID),
        ({"impression_id": "", "timestamp": MOMENT}, ParseError.BAD_ID),
        ({"impression_id": [1], "timestamp": MOMENT}, ParseError.BAD_ID),
        ({"impression_id": 1}, ParseError.MISSING_TIME),
        ({"impression_id": 1, "timestamp": None}, ParseError.MISSING_TIME),
    ],
)
def test_what_is_missing_is_named(event, parse_error):
    assert DEFAULT.decode(records(event), NOW).parse_errors.tolist() == [parse_error]


@pytest.mark.parametrize(
    ("now", "parse_error"), [(NOW, ParseError.BAD_TIME), (2_026_010_103_000, ParseError.NONE)]
)
def test_the_time_handed_in_tells_an_hour_from_an_epoch_second(now, parse_error):
    events = DEFAULT.decode(records({"impression_id": 1, "timestamp": 2026010103}), now)
    assert events.parse_errors.tolist() == [parse_error]
