"""In each broken world, `status`, the dashboard and the alerts name the true cause."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.scenarios.catalogue import BROKEN, WORLDS
from benchmarks.scenarios.on_call import OnCall
from benchmarks.scenarios.results import Verdict
from benchmarks.scenarios.running import run
from stream_ftrl.config.base import DAY, HOUR, MINUTE
from stream_ftrl.metrics.causes import Cause, Level

pytestmark = pytest.mark.usefixtures("few_records_for_layouts")

# Each world's true cause, when that begins, and how soon it must be told. Labels take a window and
# a grace, which are 15 minutes in most.
TRUTH = {
    "hour-lost": ("input_stopped", HOUR, 25 * MINUTE),
    "hour-lost-on-a-partition": ("input_stopped", 2 * HOUR, 30 * MINUTE),
    "hour-of-purchases-lost": ("outage", 36 * HOUR, DAY),
    "six-hours-lost-sparse": ("input_stopped", 14 * HOUR, HOUR),
    "two-minutes-lost": ("outage", HOUR, 15 * MINUTE),
    "hour-of-beacons-lost": ("input_stopped", 2 * HOUR, 25 * MINUTE),
    "hour-lost-killed": ("outage", 2 * HOUR, 80 * MINUTE),  # each kill begins the wait anew
    "macro": ("unmatched_clicks", 0, 40 * MINUTE),
    "mangled-on-web": ("unmatched_clicks", 0, 40 * MINUTE),
    "mangled-on-web-midway": ("unmatched_clicks", 2 * HOUR, 30 * MINUTE),
    "third-mangled-midway": ("unmatched_clicks", 2 * HOUR, HOUR),
    "all-mangled-midway": ("unmatched_clicks", 2 * HOUR, 25 * MINUTE),
    "macro-mended": ("unmatched_clicks", HOUR, 30 * MINUTE),
    "pilot-mangled-on-web": ("unmatched_clicks", 0, 6 * DAY),
    "briefly-mangled": ("unmatched_clicks", HOUR, 25 * MINUTE),
    "briefly-mangled-accepted": ("unmatched_clicks", HOUR, 25 * MINUTE),
    "third-unreadable": ("malformed_clicks", 0, 25 * MINUTE),
    "uploaded-hourly": ("late_clicks", HOUR, 15 * MINUTE),
    "uploaded-hourly-sparser": ("late_clicks", HOUR, 15 * MINUTE),
    "beyond-the-window": ("slow_clicks", 0, 75 * MINUTE),
    "stamped-hourly": ("slow_clicks", HOUR, 30 * MINUTE),
    "late-unless-clicked": ("late_impressions", 30 * MINUTE, 25 * MINUTE),
    "flood": ("label_shift", 2 * HOUR, 30 * MINUTE),
    "flood-killed": ("label_shift", 2 * HOUR, 30 * MINUTE),
    "flood-on-slates": ("label_shift", 2 * HOUR, 30 * MINUTE),
    "flood-on-all": ("label_shift", 2 * HOUR, 30 * MINUTE),
    "leak-killed": ("leak", 0, 30 * MINUTE),
    "leak-midway-killed": ("leak", 2 * HOUR, 30 * MINUTE),
}
BRIEFLY = {
    "stamped-hourly": {"label_shift"},  # for a tick, before the slow clicks are counted
    "hour-lost-killed": {"input_stopped"},  # while the outage lasts, and too briefly to page
}
# A warning on the same records may come a few minutes before the page.
SAYS_THE_SAME = {
    "StreamFtrlMalformedRecords": "malformed_clicks",
    "StreamFtrlRecordsAfterQuiet": "late_clicks",
    "StreamFtrlLateRecords": "slow_clicks",
}


@pytest.mark.parametrize("name", [world.name for world in BROKEN if not world.undecidable])
def test_a_fault_is_named_everywhere_and_pages_at_most_once(name, notified):
    cause, since, within = TRUTH[name]
    world = WORLDS[name]
    on_call = OnCall(world)
    result = run(world, watch=on_call)
    assert not result.verdict.fails
    if name in ("hour-lost", "hour-of-beacons-lost"):
        assert (result.wrong_labels, result.verdict) == (0, Verdict.SERVED_RIGHT)
        assert result.learnt > 0.4
    if name == "mangled-on-web":  # no version goes out while a part may be losing its clicks
        assert np.isnan(result.served).all()
    alerts, tiles = on_call.signals()

    first = alerts[0]
    assert (first.reason or SAYS_THE_SAME[first.labels["alertname"]]) == cause
    pages = [alert for alert in alerts if alert.is_page]
    assert [page.reason for page in pages] == ([] if cause == "outage" else [cause])
    told = (pages or alerts)[0]
    assert since < told.first <= since + within
    assert told.labels["meaning"] == Cause(cause).meaning

    status = on_call.status_at(told.first)
    assert status.items[0].cause == cause
    assert status.healthy == (not pages)
    assert f"{cause}: {Cause(cause).meaning}" in status.as_text()
    [tile] = [tile for tile in tiles if tile.reason == cause]
    assert tile.first <= told.first <= tile.last
    red = {tile.reason for tile in tiles if Cause(tile.reason).level is Level.CRITICAL}
    assert red - {cause} <= BRIEFLY.get(name, set())

    for page in pages:
        beside = [each for each in alerts if each.first <= page.last and page.first <= each.last]
        expected = [("pager", page.labels["alertname"])]
        if cause == "label_shift" and any("field" in each.labels for each in beside):
            expected.append(("chat", "StreamFtrlSliceShifted"))
        assert notified([each.labels for each in beside], expected) == sorted(expected)


def test_clicks_that_are_held_up_page_like_lost_ones_until_they_come(program):
    program("promtool")
    world = replace(WORLDS["backlog"], duration=3 * HOUR)
    on_call = OnCall(world)
    run(world, watch=on_call)
    [page], _ = on_call.signals()
    assert page.reason == "input_stopped"
    assert 90 * MINUTE < page.first < page.last < 160 * MINUTE
    assert on_call.status_at(world.duration).healthy


def alert(name, severity="critical", **labels):
    return {"alertname": f"StreamFtrl{name}", "severity": severity, "model": "m"} | labels


@pytest.mark.parametrize(
    ("alerts", "told"),
    [
        ([alert("Disconnected"), alert("StaleCheckpoint"), alert("WorkersGone")], [0]),
        ([alert("Disconnected"), alert("RetentionClose")], [0, 1]),
        ([alert("GateShut"), alert("LabelShift"), alert("StaleWeights", "warning")], [0]),
        ([alert("GateShut"), alert("ServerErrors", "warning")], [0, 1]),
        ([alert("GateShut"), alert("LabelShift", model="other")], [0, 1]),
        ([alert("GateShut", namespace="staging"), alert("StaleWeights", "warning")], [0, 1]),
        ([alert("TrainerGone"), {"alertname": "StreamFtrlDown", "severity": "warning"}], [0]),
        ([alert("TrainerGone"), alert("", "warning", alertname="DiskFull")], [0, 1]),
    ],
)
def test_only_the_consequences_of_a_fault_are_inhibited(notified, alerts, told):
    receivers = {"critical": "pager", "warning": "chat"}
    expected = [(receivers[alerts[at]["severity"]], alerts[at]["alertname"]) for at in told]
    assert notified(alerts, expected) == sorted(expected)
