"""`check` on UUIDs in upper case, on batches of events, and on local times."""

import json
import random
import uuid

import pytest
import yaml

from stream_ftrl.cli.passes import check
from stream_ftrl.config.base import DAY, HOUR, SECOND
from stream_ftrl.errors import StreamFtrlError

T = 1_767_225_600_000


def traffic(delay=lambda rng: rng.randrange(SECOND, 20 * SECOND), step=10 * SECOND, start=T):
    """With names that only a search finds."""
    rng, shown, clicked = random.Random(1), [], []
    for n in range(3000):
        id_, time = str(uuid.UUID(int=rng.getrandbits(128))), start + n * step
        shown.append({"serve": id_, "at": time, "ad": f"a{rng.randrange(8)}"})
        if rng.random() < 0.1:
            clicked.append({"of": id_, "at": time + int(delay(rng))})
    return shown, sorted(clicked, key=lambda click: click["at"])


SHAPE = "impressions={id: serve, time: at, features: $}", "clicks={id: of, time: at}"


def moved(events, change):
    return [event | {"at": change(event["at"])} for event in events]


def batched(events):
    return [events[at : at + 3] for at in range(0, len(events), 3)]


def test_the_draft_finds_an_id_that_comes_back_in_upper_case(run):
    shown, clicked = traffic()
    upper = [click | {"of": click["of"].upper()} for click in clicked]
    drafted = run(shown, upper, draft=True)
    assert drafted["clicks"]["id"] == "of"
    assert drafted == run(shown, clicked, draft=True)
    assert "match an impression: 100.0%" in run(shown, upper, *SHAPE)


def test_batches_are_checked_and_drafted_as_their_events(run):
    shown, clicked = traffic()
    assert run(batched(shown), batched(clicked), draft=True) == run(shown, clicked, draft=True)
    printed = run(shown, [[], [clicked[:2], 7], *batched(clicked)], *SHAPE)
    assert f"usable: {len(clicked)}. filtered: 1." in printed
    assert "malformed under these settings: 2," in printed


def test_one_batch_may_hold_both_sides(run):
    shown, clicked = traffic()
    events = [e | {"type": "view"} for e in shown] + [e | {"type": "click"} for e in clicked]
    events.sort(key=lambda event: event["at"])
    assert run(batched(events), None, draft=True) == run(events, None, draft=True)


@pytest.mark.parametrize(
    ("hours", "words"),
    [(8, "8 hours after"), (-1, "1 hour before"), (-9.5, "9 hours 30 minutes before")],
)
@pytest.mark.parametrize("shape", [(), SHAPE])
def test_a_time_zone_is_named_and_gets_no_window(run, capsys, hours, words, shape):
    shown, clicked = traffic()
    local = moved(clicked, lambda time: time + int(hours * HOUR))
    with pytest.raises(StreamFtrlError, match=f"clicks are dated {words}.*time zone.*UTC"):
        run(shown, local, *shape, draft=True)
    drafted = yaml.safe_load(capsys.readouterr().out)
    assert drafted["clicks"]["id"] == "of"
    assert "window" not in drafted.get("join", {})
    with pytest.raises(StreamFtrlError, match=f"clicks are dated {words}"):
        run(shown, local, *SHAPE)


@pytest.mark.parametrize("hours", [5.75, -5.75])
@pytest.mark.parametrize("draft", [False, True])
def test_confirmations_in_local_time_are_named(tmp_path, capsys, hours, draft):
    shown, clicked = traffic()
    ids = {click["of"] for click in clicked} | {event["serve"] for event in shown[::2]}
    seen = [{"of": e["serve"], "at": e["at"] + 500} for e in shown if e["serve"] in ids]
    sides = shown, clicked, moved(seen, lambda time: time + int(hours * HOUR))
    files = [[tmp_path / name] for name in "abc"]
    for [path], events in zip(files, sides, strict=True):
        path.write_text("".join(json.dumps(event) + "\n" for event in events))
    overrides = [*SHAPE, "only_if={topic: seen, id: of, time: at}"]
    with pytest.raises(StreamFtrlError, match="confirmations are dated 5 hours 45 min") as refusal:
        check(None, overrides, files[0], files[1], draft, files[2])
    assert "only_if.window" not in str(refusal.value)
    if draft:
        assert "window" not in yaml.safe_load(capsys.readouterr().out)["only_if"]


def test_slow_purchases_and_hourly_batches_are_no_time_zone(run):
    purchases = traffic(lambda rng: HOUR + rng.expovariate(1 / (2 * HOUR)), step=100 * SECOND)
    assert run(*purchases, draft=True)["join"]["window"] == "1d"
    shown, clicked = traffic()
    assert "100.0%" in run(
        shown, moved(clicked, lambda time: (time // HOUR + 2) * HOUR), *SHAPE, "join.window=1d"
    )


def test_a_few_minutes_of_times_that_are_rounded_to_the_day_are_no_time_zone(run):
    shown, clicked = traffic(step=100, start=T + 8 * HOUR)
    assert "100.0%" in run(
        moved(shown, lambda time: time // DAY * DAY), clicked, *SHAPE, "join.window=1d"
    )
