"""The commands of "Learn a week again from mended clicks", taken from docs/backfill.md."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from stream_ftrl import Scorer
from stream_ftrl.config.base import DAY, HOUR, SECOND
from stream_ftrl.config.times import format_time, parse_time, wall_time
from stream_ftrl.tools.simulate.messages import Messages, Topic, produce
from stream_ftrl.trainer.operations import describe
from tests.pages import commands_of
from tests.traffic import Traffic

PAGE = (Path(__file__).parents[2] / "docs/backfill.md").read_text()
SECTION = PAGE.partition("## Learn a week again")[2].partition("\n## ")[0]
RATE = 0.03  # impressions a second
NOTHING = Messages([], [], np.zeros(0, np.int64))


def commands(deployment, week_start):
    """Return the section's commands, with this test's names, dates and ports."""
    shift = week_start - parse_time("2026-03-01", 0)
    text = re.sub(
        r"2026-\d\d-\d\d(T\d\d:\d\dZ)?", lambda m: format_time(parse_time(m[0], 0) + shift), SECTION
    )
    text = re.sub(r"(?<=[ =])(before|mended|clicks\.mended)\b", rf"{deployment.name}.\1", text)
    text = re.sub(r"-c clicks.yaml|--set metrics.port=\d+", "", text)
    return [words[1:] for words in commands_of(text)]


def write_a_broken_week(deployment, batch, start):
    """Write a log in which a week's clicks match nothing, and the corrected clicks beside it."""
    keys, values, times = (np.array(column) for column in batch.clicks)
    is_broken = (start <= times) & (times < start + 7 * DAY)
    broken = np.where(is_broken, np.char.replace(values, b'_id":"', b'_id":"x'), values)
    clicks = Messages(keys.tolist(), broken.tolist(), times)
    deployment.write([SimpleNamespace(impressions=batch.impressions, clicks=clicks)])
    near = (start - 6 * HOUR <= times) & (times < start + 7 * DAY + 6 * HOUR)
    clicks = Messages(keys[near].tolist(), values[near].tolist(), times[near])
    produce(
        deployment.broker.properties,
        [SimpleNamespace(impressions=NOTHING, clicks=clicks)],
        deployment.impressions,
        Topic(f"{deployment.name}.clicks.mended"),
    )


def test_the_week_is_learnt_again_and_served_without_a_break(deployment):
    deployment.configure(checkpoints={"interval": "1h"})
    start = (wall_time() - 9 * DAY) // SECOND * SECOND
    traffic = Traffic(6, events_per_second=RATE, start=start - DAY)
    write_a_broken_week(deployment, traffic.next(int(RATE * 9.1 * DAY / SECOND)), start)
    before, week, shadow_run, checkpoint, unskip, promote, resume, *_ = commands(deployment, start)
    skipping = f"--to={format_time(start)}", f"--skip={unskip[2]}"
    deployment.cli("replay", *skipping, "--as", deployment.name)
    live = deployment.start()

    deployment.cli(*before)
    deployment.cli(*week)
    shadow = deployment.start(*shadow_run)
    shadow.says("published version")
    live.says("published version")
    deployment.cli("snapshots", "freeze")
    with Scorer.follow(f"{deployment.name}.weights", deployment.broker.properties) as scorer:
        served_before = scorer.version
        generation = int(deployment.cli(*checkpoint).stdout)
        assert deployment.newest(f"{deployment.name}.mended")["generation"] == generation == 2
        deployment.cli(*unskip)
        promoted = deployment.start(*promote)
        live.ends(3)
        deployment.cli(*resume)
        later = traffic.next(1500)
        deployment.write([later])
        promoted.until(lambda: scorer.version > served_before)
        predictions = scorer.predict_batch(list(map(json.loads, later.impressions.values)))

    assert np.mean(predictions) == pytest.approx(later.probabilities.mean(), rel=0.1)
    served = describe(deployment.settings, None)["serving"]
    learnt_until = parse_time(served["clock"], 0)
    shown = RATE * (learnt_until - traffic.start) / SECOND
    assert served["examples"] == pytest.approx(shown, abs=10)  # none is left out, or learnt twice
