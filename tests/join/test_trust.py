"""`replay` and `check` judge labels by the rules that `run` has. The scenarios test `run`."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import stream_ftrl
from benchmarks.scenarios.behaviour import platform
from benchmarks.scenarios.catalogue import WORLDS
from benchmarks.scenarios.faults import add_bots, clicks, mangle_ids, truncate
from benchmarks.scenarios.streams import records, sent
from benchmarks.scenarios.world import World
from stream_ftrl import StreamFtrlError
from stream_ftrl.cli.passes import check
from stream_ftrl.config.base import HOUR
from stream_ftrl.metrics.chance import surprise


class Files:
    """A world's topics as files, in the order of arrival."""

    def __init__(self, folder, world, seed=0):
        random = np.random.default_rng(seed)
        self.shown = world.impressions(random)
        self.settings = world.settings() | {"fresh": {"enabled": False}}
        self.paths = {}
        for topic, stream in sent(world, self.shown, random).items():
            path = folder / f"{topic}.jsonl"
            path.write_bytes(b"\n".join(records(topic, stream, world, self.shown).values))
            self.paths["only_if" if topic == "beacons" else topic] = path
        self.config = folder / "settings.yaml"
        self.config.write_text(json.dumps(self.settings))

    def replay(self, **join):
        settings = self.settings | {"join": self.settings["join"] | join}
        return stream_ftrl.replay(settings, flush=True, **self.paths).report

    def check(self):
        check(self.config, [], [self.paths["impressions"]], [self.paths["clicks"]], False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("macro", r"""platform = 'web' lack about as many.*ids such as "\$\{AUCTION_ID}"\."""),
        (
            "mangled-on-web-midway",
            r"""platform = 'web' lack.*such as "[0-9a-f-]+", "[0-9a-f-]+", """,
        ),
        (
            "third-mangled-midway",
            r"has fallen from (100|9\d)% to \d\d%, and the click rate with it",
        ),
        ("third-unreadable", r"recent clicks are malformed"),
        ("beyond-the-window", r"9\d% of the clicks come after join.window, 10m"),
    ],
)
@pytest.mark.parametrize("command", [Files.replay, Files.check])
def test_lost_clicks_are_refused_with_their_cause(tmp_path, name, message, command):
    with pytest.raises(StreamFtrlError, match=message):
        command(Files(tmp_path, WORLDS[name]))


@pytest.mark.parametrize(
    "world",
    [
        *(WORLDS[name] for name in ("resent", "bots", "bots-and-dull-campaign", "slow-tail")),
        replace(WORLDS["slates"], faults=[add_bots(clicks(share=0.2))]),
        World("flood", faults=[add_bots(clicks(since=3 * HOUR))] * 3),
        World("few-unreadable", faults=[truncate(clicks(share=0.03))]),
    ],
    ids=lambda world: world.name,
)
def test_harmless_faults_are_learnt_from(tmp_path, world):
    files = Files(tmp_path, world)
    files.check()
    outcomes = files.replay()["impressions"]
    assert outcomes["positive"] == pytest.approx(files.shown.clicked.sum(), rel=0.06)


def once(click):
    return [click]


def replay_of(folder, web_rate=0.05, web_click=once, app_click=once, web=None, **settings):
    """Replay four hours, of which the web has a third. Two functions give a click's records."""
    random = np.random.default_rng(0)
    shown, clicked = [], []
    for number in range(30_000):
        time = 1_700_000_000_000 + 480 * number
        is_web = number % 3 == 0
        features = {"os": "web"} if web is None else web
        features = features if is_web else {"os": f"app{number % 3}"}
        shown.append({"impression_id": number, "timestamp": time, "features": features})
        if random.random() < (web_rate if is_web else 0.05):
            click = {"impression_id": number, "timestamp": time + int(random.exponential(20_000))}
            for each in (web_click if is_web else app_click)(click):
                dated = each.get("timestamp", 0) if isinstance(each, dict) else 0
                clicked.append((max(click["timestamp"], dated), each))
    clicked = [click for _, click in sorted(clicked, key=lambda pair: pair[0])]
    for name, events in (("shown", shown), ("clicked", clicked)):
        lines = (each if isinstance(each, str) else json.dumps(each) for each in events)
        (folder / name).write_text("\n".join(lines))
    settings = {"name": "m", "features": {"*": "category"}, **settings}
    files = {"impressions": folder / "shown", "clicks": folder / "clicked"}
    return stream_ftrl.replay(settings, flush=True, **files).report


def macro(click):
    return [click | {"impression_id": "${ID}"}]


def in_envelopes(click):
    return [{"events": [click] * 10}] if click["impression_id"] % 10 == 0 else []


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"web_click": macro, "web_rate": 0.02}, "os = 'web' lack"),
        ({"web_click": macro, "web_rate": 0.12}, "os = 'web' lack"),
        ({"web_click": macro, "web": {}}, "with no os lack"),
        ({"web_click": macro, "web": {"os": "a\x1b\n"}}, r"os = 'a\\x1b\\n' lack"),
        ({"web_click": in_envelopes}, r"3\d% of recent clicks are malformed"),
        (
            {"web_click": lambda _: ['{"impr'], "clicks": {"where": {"bot": {"not": True}}}},
            "clicks are malformed",
        ),
        (
            {"web_click": lambda click: [click | {"timestamp": click["timestamp"] - HOUR}]},
            "clicks are out of order",
        ),
    ],
)
def test_a_part_that_loses_its_clicks_is_refused(tmp_path, how, message):
    with pytest.raises(StreamFtrlError, match=message):
        replay_of(tmp_path, **how)


def test_unmatched_clicks_beside_events_without_features(tmp_path):
    report = replay_of(tmp_path, web_click=macro, features={"absent": "category"})
    assert report["clicks"]["unmatched"] > 400


def test_a_replay_without_a_click_is_refused(tmp_path):
    with pytest.raises(StreamFtrlError, match="none of 30,000 impressions is clicked"):
        replay_of(tmp_path, clicks={"where": {"kind": "click"}})


def later(click):
    return [
        click | {"timestamp": click["timestamp"] + HOUR // 2 + 997 * click["impression_id"] % HOUR}
    ]


def test_a_slow_part_is_not_told_to_mend_its_ids(tmp_path):
    slow = {"web_rate": 0.03, "web_click": later, "join": {"max_lost_clicks": 0.3}}
    with pytest.raises(StreamFtrlError, match=r"os = 'web' lack.*Set join\.window"):
        replay_of(tmp_path, **slow)
    assert replay_of(tmp_path, **slow | {"join": {"max_lost_clicks": 1}})["impressions"]["positive"]


def test_repeats_of_clicks_are_not_what_an_unclicked_part_lacks(tmp_path):
    report = replay_of(tmp_path, web_rate=0, app_click=lambda click: [click, *later(click)])
    assert report["clicks"]["unmatched"] > 500


def test_the_window_in_the_message_keeps_the_clicks(tmp_path):
    files = Files(tmp_path, WORLDS["beyond-the-window"])
    with pytest.raises(StreamFtrlError) as refusal:
        files.replay()
    window = re.search(r"Set join\.window to (\w+)", str(refusal.value))[1]
    outcomes = files.replay(window=window)["impressions"]
    assert outcomes["positive"] == pytest.approx(files.shown.clicked.sum(), rel=0.03)


def test_a_window_may_be_meant_to_leave_slow_clicks_out(tmp_path):
    files = Files(tmp_path, replace(WORLDS["beyond-the-window"], window=3 * HOUR))
    with pytest.raises(StreamFtrlError, match=r"raise join\.max_lost_clicks"):
        files.replay()
    assert files.replay(max_lost_clicks=0.6)["impressions"]["positive"] > 1000


@pytest.mark.parametrize(("hours", "refused"), [(1, False), (9, True)])
def test_a_replay_survives_a_fault_that_is_short_and_long_past(tmp_path, hours, refused):
    fault = mangle_ids(clicks(platform("web"), since=2 * HOUR, lasting=hours * HOUR))
    files = Files(tmp_path, World("past", faults=[fault], duration=24 * HOUR))
    if refused:
        with pytest.raises(StreamFtrlError, match="platform = 'web'"):
            files.replay()
    else:
        assert files.replay()["clicks"]["unmatched"] > 200


def test_late_clicks_are_found_in_more_traffic_than_the_audit_keeps_whole(tmp_path):
    world = replace(WORLDS["beyond-the-window"], click_rate=0.02, delay=6 * HOUR)
    with pytest.raises(StreamFtrlError, match=r"come after join\.window"):
        Files(tmp_path, world).replay()


@pytest.mark.parametrize("rate", [30, 3000])
def test_the_surprise_of_equal_rates_has_the_tail_of_chance(rate):
    random = np.random.default_rng(0)
    seen = random.poisson(rate, 200_000)
    basis = random.poisson(4 * rate, 200_000)
    # Half of the upper tail of a chi-square with one degree of freedom, at 2 x 3.
    assert np.mean(surprise(seen, basis / 4, basis) > 3) == pytest.approx(0.0072, rel=0.6)
