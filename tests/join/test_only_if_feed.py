import json

import pytest

import stream_ftrl
from stream_ftrl.errors import StreamFtrlError

START = 1_700_000_000_000
SLATES = {"each": "items", "id": ["request_id", "items.id"], "features": "$"}
SETTINGS = {
    "name": "feed",
    "impressions": SLATES,
    "clicks": {"id": ["request_id", "item"]},
    "only_if": {"each": "seen", "id": ["request_id", "seen"]},
    "features": {"items.id": "category"},
}


@pytest.fixture
def files(tmp_path):
    """Of three items, the first and the last are seen. Either of the last two is clicked."""
    events = {
        "impressions": lambda _: {"items": [{"id": item} for item in "abc"]},
        "only_if": lambda _: {"seen": ["a", "c"]},
        "clicks": lambda n: {"item": "bc"[n % 2]},
    }
    for name, event in events.items():
        lines = ({"request_id": n, "timestamp": START + 1000 * n} | event(n) for n in range(100))
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {name: tmp_path / name for name in events}


def test_one_beacon_may_list_the_items_that_were_seen(files, caplog):
    report = stream_ftrl.replay(SETTINGS, **files, flush=True).report
    counts = {outcome: count for outcome, count in report["impressions"].items() if count}
    assert counts == {"positive": 50, "negative": 150, "unconfirmed": 100}
    assert report["clicked_unconfirmed"] == 50
    assert "50 of 100 impressions that were clicked are unconfirmed" in caplog.text


def test_a_replay_in_which_nothing_is_confirmed_is_refused(files):
    swapped = SETTINGS | {"only_if": {"each": "seen", "id": ["seen", "request_id"]}}
    with pytest.raises(StreamFtrlError, match="none of 300 impressions is confirmed"):
        stream_ftrl.replay(swapped, **files, flush=True)


def test_files_without_the_third_source_are_refused(files):
    del files["only_if"]
    with pytest.raises(StreamFtrlError, match="--only-if FILE"):
        stream_ftrl.replay(SETTINGS, **files, flush=True)
