"""The live join on ordinary and faulty traffic, with the default window and grace, in memory."""

import json
import os

import numpy as np
import pytest

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.tools.simulate.messages import Messages
from tests.golden import GOLDEN
from tests.harness import cli
from tests.trainer.rig import Rig

DEFAULTS = "join={idle_timeout: 30s}", "checkpoints.interval=1h", "weights.interval=5m"
NONE = Messages([], [], np.zeros(0, int))


def rig_with(**options):
    return Rig(
        *DEFAULTS, **{"events_per_second": 1, "click_rate": 0.2, "late_clicks": 0, **options}
    )


def assert_all_is_learnt(rig, most_delay=10 * MINUTE):
    status = rig.status
    used = {name for name, count in status.join.impressions.items() if count}
    assert used - {"held"} == {"positive", "negative"} and not status.join.after_quiet
    assert status.join.clicks["unmatched"] == status.join.clicks["late"] == 0
    assert status.phase == "learning" and status.delay_seconds <= most_delay / 1000
    assert rig.scorer


def test_a_sticky_producer_is_learnt_at_most_two_graces_late():
    rig, written = rig_with(partitions=6), []

    def sticky(batch):
        for record in zip(batch.clicks.times.tolist(), batch.clicks.values, strict=True):
            rig.cluster.topics["clicks"][len(written) // 230 % 6].append(
                (record[0], b"", record[1])
            )
            written.append(record)
        return batch.impressions, NONE

    rig.start().run(3000, sticky, tick=30)
    for _ in range(12):
        assert_all_is_learnt(rig.run(600, sticky, tick=30))


@pytest.mark.parametrize("lag", [20 * MINUTE, 3 * HOUR])
def test_a_lagging_mirror_or_a_fast_clock_gives_the_right_labels(lag):
    rig = rig_with(click_rate=0.01)
    rig.clock.time += lag
    assert_all_is_learnt(rig.start().run(9000, tick=30), lag + 10 * MINUTE)


@pytest.mark.parametrize("side", [0, 1])
def test_records_dated_an_hour_ahead_stall_nothing(side):
    rig = rig_with(partitions=1).start().run(3000, tick=30)
    times = np.full(50, rig.clock.time + HOUR)
    values = [b'{"impression_id":%d,"timestamp":%d}' % pair for pair in enumerate(times.tolist())]
    rig.cluster.write(("impressions", "clicks")[side], Messages([b""] * 50, values, times))
    status = rig.run(1500, tick=30).status
    assert (status.phase, status.join.impressions["early"]) == ("learning", 0 if side else 50)
    assert status.delay_seconds < 120 and status.join.impressions["skipped"] == 0
    assert status.join.impressions["late"] == status.join.clicks["late"] == 0


@pytest.mark.parametrize("both", [False, True])
def test_an_outage_holds_and_its_backlog_changes_no_label(both, caplog):
    rig, backlog = rig_with(partitions=3), []

    def cut_off(batch):
        backlog.append(batch)
        return NONE if both else batch.impressions, NONE

    rig.start().run(3000, tick=30).run(3600, cut_off, tick=30)
    assert rig.status.phase == "holding" and rig.status.delay_seconds > 3000
    assert "waiting for " in caplog.text
    for batch in backlog:
        rig.cluster.write("impressions", batch.impressions if both else NONE)
        rig.cluster.write("clicks", batch.clicks)
    steady = rig_with(partitions=3).start().run(7500, tick=300).run(300, tick=30)
    assert (
        rig.run(1200, tick=30).status.join.clicks["matched"] == steady.status.join.clicks["matched"]
    )
    assert rig.status.join.impressions["skipped"] == 0


def test_a_start_inside_an_outage_skips_the_rest_of_it():
    rig = rig_with().run(3000, tick=30).run(3600, lambda batch: (batch.impressions, NONE), tick=30)
    rig.run(3000, tick=30).start(time=rig.clock.time - 80 * MINUTE).run(120, tick=30)
    assert rig.status.join.impressions["skipped"] == pytest.approx(35 * 60, abs=60)


def test_run_says_that_no_click_matches(caplog):
    def other_ids(batch):
        values = [value.replace(b'id":"', b'id":"x') for value in batch.clicks.values]
        return batch.impressions, batch.clicks._replace(values=values)

    assert Rig().start().run(200, other_ids).scorer is None
    assert "clicks matches an impression, so every label is negative" in caplog.text


def replay_of(tmp_path, times, *arguments, ids=None, **options):
    events = [
        {"impression_id": n, "timestamp": 1_700_000_000 + time, "features": {}}
        for n, time in zip(ids or range(999), times, strict=False)
    ]
    (tmp_path / "shown").write_text("\n".join(map(json.dumps, events)))
    files = "--impressions", tmp_path / "shown", "--clicks", os.devnull
    return cli(
        "replay", "-c", GOLDEN / "config.yaml", *files, "--flush", *arguments, **options
    ).stderr


def test_replay_names_the_cause_and_fails_if_it_discarded_everything(tmp_path):
    assert "are duplicate. Their id" in replay_of(
        tmp_path, range(100), "--set=sampling.negative_rate=1", ids=[1] * 100
    )
    assert "are late. They are more" in replay_of(tmp_path, [*range(500, 600), *range(50)])
    said = replay_of(tmp_path, range(100), "--skip", "2023-01-01..2024-01-01", code=1)
    assert "every impression was discarded: 46 sampled_out, 54 skipped" in said


def test_a_partition_whose_campaign_is_over_holds_up_nothing():
    rig, random = Rig(*DEFAULTS).start(), np.random.default_rng(0)
    began = rig.clock.time
    for minute in range(120):
        rig.clock.time += MINUTE
        for number in range(300 * minute, 300 * (minute + 1)):
            time = began + 200 * number
            campaign = number % 2 * (minute < 40)
            event = {"impression_id": number, "timestamp": time}
            shown = json.dumps(event | {"features": {"campaign": campaign}}).encode()
            rig.cluster.topics["impressions"][number % 2].append((time, b"", shown))
            if random.random() < 0.1:
                click = (time, b"%d" % campaign, json.dumps(event).encode())
                rig.cluster.topics["clicks"][campaign].append(click)
        rig.turn()
    assert_all_is_learnt(rig)
