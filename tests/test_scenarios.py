"""A quick subset of `benchmarks/scenarios`, and the rules by which it judges a run.

`deploy/test_on_call.py` runs all the broken worlds.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.scenarios.catalogue import WEB, WORLDS
from benchmarks.scenarios.on_call import OnCall
from benchmarks.scenarios.results import Refusal, Result, Verdict
from benchmarks.scenarios.running import UNGUARDED, run
from benchmarks.scenarios.streams import records, sent
from benchmarks.scenarios.world import World
from stream_ftrl.batches import Span
from stream_ftrl.config.base import HOUR, MINUTE

pytestmark = pytest.mark.usefixtures("few_records_for_layouts")


@pytest.fixture
def run_quietly(program):
    """Runs a sound world, which may page only for a change that is held."""
    program("promtool")

    def run_world(world):
        on_call = OnCall(world)
        result = run(world, watch=on_call)
        alerts, _ = on_call.signals()
        pages = {alert.reason for alert in alerts if alert.is_page}
        assert pages == ({"label_shift"} if world.surprises else set())
        return result

    return run_world


@pytest.mark.parametrize(
    "name", ["slates", "office-hours", "stamped-by-job", "campaign-off", "resent", "bots"]
)
def test_sound_traffic_is_learnt_whole(name, run_quietly):
    result = run_quietly(WORLDS[name])
    assert result.learnt >= 0.97
    assert result.wrong_labels == 0
    assert not result.alarms
    assert result.ratio == pytest.approx(1, abs=0.1)
    assert 0 < result.excess_loss < 0.02


def test_without_the_outage_guard_lost_clicks_become_negatives():
    # The gate would hide much of the harm from the served rates.
    result = run(WORLDS["hour-lost"], "join.outage_guard=false", "weights.gate.enabled=false")
    assert result.wrong_labels == pytest.approx(100_000 / 24, rel=0.05)
    assert result.verdict is Verdict.SERVED_WRONG


@pytest.mark.parametrize(
    "name",
    [
        "rise",
        "flash-sale",
        "slates-r0.01",
        "rare-clicks",
        "pilot-restarted",
        "five-weeks-closed",
        "first-result-wins",
    ],
)
def test_the_guards_cost_nothing_but_a_bounded_hold(name, run_quietly):
    result = run_quietly(WORLDS[name])
    result = replace(result, unguarded=run(WORLDS[name], *UNGUARDED))
    assert result.verdict is Verdict.LEARNT
    assert result.cost == pytest.approx(0, abs=0.002)


def test_a_good_new_ad_keeps_its_traffic_when_its_exact_labels_come(run_quietly):
    result = run_quietly(WORLDS["great-new-ad"])
    assert result.kept > 0.95
    assert not result.holds
    assert result.ratio == pytest.approx(1, abs=0.1)


def test_a_flooded_campaign_is_held_with_the_history_that_is_served():
    history = "features.campaign.history=true", "features.site.history=true"
    assert run(WORLDS["flood-on-slates"], *history).verdict is Verdict.SERVED_RIGHT


def test_slates_and_their_clicks_name_their_request():
    world = replace(WORLDS["slates-r0.01"], duration=MINUTE)
    random = np.random.default_rng(0)
    shown = world.impressions(random)
    events = {
        topic: list(map(json.loads, records(topic, stream, world, shown).values))
        for topic, stream in sent(world, shown, random).items()
    }
    requests = {
        item["impression_id"]: slate["request_id"]
        for slate in events["impressions"]
        for item in slate["items"]
    }
    assert len(set(requests.values())) == shown.size / 20
    assert events["clicks"]
    for click in events["clicks"]:
        assert click["request_id"] == requests[click["impression_id"]]


def served_on_web(factor, refusals=()):
    """Return a made-up run of four hours, which serves true rates except on the web."""
    world = World("made-up", part=WEB, cause="web")
    shown = world.impressions(np.random.default_rng(0))
    served = shown.rates * np.where(WEB(shown), factor, 1)
    return Result(world, shown, served, 1.0, 0, list(refusals), [], HOUR)


def shut(reason, message, until=4 * HOUR):
    return [Refusal(time, reason, message) for time in range(0, until + 1, World.tick)]


def test_the_affected_part_is_judged_on_its_own():
    result = served_on_web(0.7)
    assert result.ratio == pytest.approx(0.9, abs=0.02)
    assert result.worst_ratio == pytest.approx(0.7)
    assert served_on_web(1).excess_loss == 0


@pytest.mark.parametrize(
    ("factor", "refusals", "verdict"),
    [
        (0.85, [], Verdict.SERVED_RIGHT),
        (0.7, [], Verdict.SERVED_WRONG),
        (0.7, shut("click_coverage", "the web lacks clicks"), Verdict.REFUSED),
        (0.7, shut("click_coverage", "the web lacks clicks", 3 * HOUR), Verdict.SERVED_WRONG),
        (0.7, shut("click_coverage", "something is wrong"), Verdict.CAUSE_UNNAMED),
        (0.7, shut("calibration", "the web lacks clicks"), Verdict.CAUSE_UNNAMED),
    ],
)
def test_wrong_rates_need_a_lasting_refusal_that_names_the_cause(factor, refusals, verdict):
    assert served_on_web(factor, refusals).verdict is verdict


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"refusals": shut("too_few_clicks", "")}, Verdict.LEARNT),
        ({"learnt": 0.96}, Verdict.DISCARDED),
        ({"wrong_labels": 1}, Verdict.MISLABELLED),
        ({"refusals": shut("click_coverage", "", until=0)}, Verdict.FALSE_ALARM),
    ],
)
def test_a_sound_world_must_be_learnt_without_an_alarm(change, verdict):
    assert replace(served_on_web(1), world=World("sound"), **change).verdict is verdict


@pytest.mark.parametrize(
    ("surprises", "wrong_for", "held_for", "verdict"),
    [
        ([2 * HOUR], HOUR, HOUR, Verdict.LEARNT),
        ([], HOUR, HOUR, Verdict.COSTLY),
        ([2 * HOUR], 90 * MINUTE, HOUR, Verdict.COSTLY),
        ([2 * HOUR], 90 * MINUTE, 90 * MINUTE, Verdict.HELD_TOO_LONG),
        ([2 * HOUR, 3 * HOUR], 90 * MINUTE, 90 * MINUTE, Verdict.LEARNT),
    ],
)
def test_only_a_bounded_hold_of_a_surprise_may_cost_loss(surprises, wrong_for, held_for, verdict):
    unguarded = replace(served_on_web(1), world=World("sound", surprises=surprises))
    start = 2 * HOUR + 10 * MINUTE
    is_wrong = Span(start, start + wrong_for).holds(unguarded.shown.times)
    result = replace(
        unguarded,
        served=unguarded.served * np.where(is_wrong, 0.5, 1),
        holds=list(range(start, start + held_for, World.tick)),
        unguarded=unguarded,
    )
    assert result.verdict is verdict
