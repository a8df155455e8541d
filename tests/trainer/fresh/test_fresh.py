"""The fresh layer: what it gains, and that it does no harm."""

import json
import os
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.settings import GateSettings
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.tools.simulate.messages import write_lines
from tests.cli.replaying import replay
from tests.traffic import Traffic
from tests.trainer.fresh.early import THIRTYFOLD, Campaigns, Log, served
from tests.trainer.rig import Rig

ON = "fresh.enabled=true"
LIVE = (
    "join.window=3m",
    "join.grace=1m",
    "fresh.window=20s",
    "fresh.grace=4s",
    "weights.interval=4s",
)


@pytest.mark.parametrize(("rate", "delays"), [(1, THIRTYFOLD), (0.1, ())])
def test_it_closes_half_the_gap_to_perfect_labels_on_items_that_age(rate, delays):
    log, sampled = (
        Log.simulated(Traffic(4, item_lifetime=300_000, mean_delays=delays), 500_000),
        f"sampling.negative_rate={rate}",
    )
    alone, fresh = served(log, sampled), served(log, sampled, ON)
    perfect = served(
        log._replace(delays=0 * log.delays), sampled, "join.window=50s", "join.grace=10s"
    )
    assert alone.loss - perfect.loss > 0.004
    assert alone.loss - fresh.loss > 0.5 * (alone.loss - perfect.loss)
    assert fresh.calibration == pytest.approx(1, abs=0.04)  # the model has had 15 minutes


def test_it_costs_next_to_nothing_on_steady_traffic_however_that_is_batched():
    log = Log.simulated(Traffic(6), 400_000)
    fresh = served(log, ON)
    assert fresh.loss < 1.002 * served(log).loss
    assert np.array_equal(fresh.predictions, served(log, ON, size=7001).predictions)


def test_old_campaigns_keep_their_rates_whether_their_clicks_come_fast_or_slowly():
    campaigns = Campaigns(90)
    fresh = served(campaigns.log, ON)
    assert fresh.loss < 1.002 * served(campaigns.log).loss
    assert campaigns.worst_error(fresh.predictions, 5 * MINUTE) < 0.15
    assert campaigns.worst_error(fresh.predictions, MINUTE) < 0.2


def test_among_such_campaigns_a_new_one_is_found_in_two_minutes():
    campaigns = Campaigns(43, events_per_second=200, click_rate=0.05, launches={200 * 2400: 3})
    assert campaigns.seconds_to_find(served(campaigns.log, ON).predictions) < 120


def test_with_slow_conversions_it_beats_a_long_and_a_short_window():
    delays = {"window": 24 * HOUR, "median_delay": 2 * HOUR}
    log = Log.simulated(Traffic(3, events_per_second=1, item_lifetime=170_000, **delays), 500_000)
    both = served(log, "join.window=24h", ON, "fresh.window=10m")
    assert both.loss < min(served(log, "join.window=24h").loss, served(log).loss)


def test_replay_serves_it_and_keeps_its_model(tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    write_lines(Traffic(2, item_lifetime=100_000, events_per_second=50).batches(150_000), *files)
    (config := tmp_path / "c").write_text(json.dumps({"name": "m", "features": {"*": "category"}}))
    alone, fresh = (
        replay(tmp_path, *files, "--flush", "--served", *more, config=config)
        for more in ([], ["--set", ON])
    )
    assert fresh["served_log_loss"] < 0.997 * alone["served_log_loss"]
    assert fresh["model_digest"] == alone["model_digest"]

    os.mkfifo(pipe := tmp_path / "pipe")  # which can be read only once
    Thread(target=pipe.write_bytes, args=[files[0].read_bytes()], daemon=True).start()
    piped = replay(tmp_path, pipe, files[1], "--flush", "--served", "--set", ON, config=config)
    assert piped["served_log_loss"] == fresh["served_log_loss"]


class Launch:
    """A campaign at three times the usual rate starts after seven minutes."""

    def __init__(self, *overrides):
        traffic = {"events_per_second": 200, "launches": {200 * 420: 3}, "window": 3 * MINUTE}
        self.rig = Rig(*LIVE, *overrides, click_rate=0.06, interactions=0, **traffic)
        self.later = Traffic(6, click_rate=0.06, interactions=0, **traffic)
        self.later.next(200 * 420)
        self.later = self.later.next(10_000)
        self.rig.start().run(400, tick=20).run(20)

    def ratio(self, rows=None):
        """The served rate over the true one: of the campaign, or of these rows."""
        rows = self.later.of_launch(0) if rows is None else rows
        predictions = self.rig.scorer.predict_batch(self.later.impressions.values)
        return predictions[rows].mean() / self.later.probabilities[rows].mean()


def no_clicks(batch):
    return batch.impressions, batch.clicks._replace(keys=[], values=[], times=batch.times[:0])


def test_a_new_campaign_is_found_and_not_overshot_and_the_model_is_untouched():
    fresh, alone = Launch(ON), Launch()
    ratios = [fresh.rig.run(30, tick=6) and fresh.ratio() for _ in range(16)]
    assert ratios[2:] == pytest.approx([1] * 14, abs=0.2)
    assert alone.rig.run(240, tick=20) and alone.ratio() < 0.5
    alone.rig.run(240, tick=20)
    assert fresh.rig.status.fresh.early_share == pytest.approx((20 / 180) ** (1 / 3), abs=0.03)
    assert fresh.rig.checkpoint.model_digest == alone.rig.checkpoint.model_digest


def test_it_is_rebuilt_after_a_restart_obeys_a_freeze_and_goes_when_clicks_stop():
    launch = Launch(ON)
    rig = launch.rig.run(100)
    assert rig.start().run(10).status.fresh.state == "on" and launch.ratio() > 0.8
    rig.ask("freeze")
    version = rig.scorer.version
    assert rig.run(20).scorer.version == version
    rig.ask("resume")
    others = ~launch.later.of_launch(0)
    usual = launch.ratio(others)
    means = [rig.run(6, no_clicks) and launch.ratio(others) for _ in range(50)]
    assert min(means) > 0.9 * usual
    assert rig.status.fresh.state != "on" and rig.status.fresh.corrections == 0


def test_a_restart_does_not_take_the_speed_of_old_campaigns_for_their_rate():
    traffic = {"interactions": 0, "window": 3 * MINUTE, "mean_delays": THIRTYFOLD / 3}
    rig = Rig(*LIVE, ON, events_per_second=200, click_rate=0.1, **traffic)
    rig.start().run(600, tick=20).start()
    later = Traffic(6, **traffic).next(5000)
    campaigns = np.unique(later.codes[-1], return_inverse=True)[1]
    for _ in range(10):
        predictions = rig.run(20).scorer.predict_batch(later.impressions.values)
        ratios = np.bincount(campaigns, predictions) / np.bincount(campaigns, later.probabilities)
        assert ratios == pytest.approx([1] * 10, abs=0.2)


def test_half_the_clicks_are_implausibly_few():
    def half(batch):
        keys, values, times = (column[::2] for column in batch.clicks)
        return batch.impressions, batch.clicks._replace(keys=keys, values=values, times=times)

    launch = Launch(ON)
    assert launch.rig.run(90, half).status.fresh.state == "implausible"
    assert launch.ratio(~launch.later.of_launch(0)) > 0.9


def test_a_shut_gate_takes_it_out_of_the_served_weights_and_a_rollback_publishes_none():
    launch = Launch(ON)
    rig, generation = launch.rig.run(100), launch.rig.checkpoint.generation
    assert launch.ratio() > 0.8
    rig.outputs.publisher.gate._settings = GateSettings(min_clicks=10**9)
    version = rig.run(10).scorer.version
    assert launch.ratio() < 0.5 and rig.run(10).scorer.version == version
    assert rig.ask("rollback", generation) is None and launch.ratio() < 0.5


def test_the_shipped_settings_turn_it_on(monkeypatch):
    for name in ("KAFKA_BOOTSTRAP_SERVERS", "KAFKA_USERNAME", "KAFKA_PASSWORD"):
        monkeypatch.setenv(name, "x")
    for name in ("production", "conversions"):
        assert load_settings(Path(__file__).parents[3] / f"config/{name}.yaml").fresh.enabled
    with pytest.raises(SettingsError, match="must be shorter"):
        Rig(ON)


def test_records_that_retention_takes_from_it_do_not_stop_the_trainer(caplog):
    def gone():
        raise GapError("partition 0 no longer holds offset 7")

    rig = Rig(*LIVE, ON, events_per_second=10).start().run(10)
    rig.trainer.session.fresh._follower.feed.next = gone
    assert rig.run(40).status.fresh.age_seconds < 40 and "no longer holds offset 7" in caplog.text
