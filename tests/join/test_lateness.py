"""Dropped impressions are refused where they bias the model, and only there."""

import json
import re

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl.tools.simulate.messages import Messages
from tests.trainer.rig import START, Rig

SIZE, MINUTE = 20_000, 60_000
RANDOM = np.random.default_rng(1)
TIMES = START + np.sort(RANDOM.integers(0, 360 * MINUTE, SIZE))
CLICKED, DRAWS = RANDOM.random(SIZE) < 0.1, RANDOM.random(SIZE)
WAITS = RANDOM.integers(0, 15 * MINUTE, SIZE)


def replay(folder, delayed, grace="5m", strays=0):
    def write(name, events):
        lines = (
            json.dumps({"impression_id": f"i{id}", "timestamp": int(time), "features": {"a": 1}})
            for id, time in events
        )
        (folder / name).write_text("\n".join(lines))
        return folder / name

    shown = write("shown", ((at, TIMES[at]) for at in np.argsort(TIMES + delayed * WAITS)))
    clicking = np.flatnonzero(CLICKED | (1 - strays < DRAWS))
    clicks = write("clicks", ((at if CLICKED[at] else -at, TIMES[at] + 900) for at in clicking))
    settings = {"name": "m", "features": {"a": "category"}, "join": {"grace": grace}}
    return stream_ftrl.replay(settings, impressions=shown, clicks=clicks, flush=True).report


@pytest.mark.parametrize(("delayed", "way"), [(~CLICKED, "high"), (CLICKED, "low")])
def test_a_biased_replay_is_refused_with_a_grace_that_mends_it(tmp_path, delayed, way):
    delayed = delayed & (DRAWS < 0.5)
    with pytest.raises(stream_ftrl.StreamFtrlError, match=f"too {way}") as refusal:
        replay(tmp_path, delayed)
    grace = re.search(r"join\.grace to (\w+)", str(refusal.value))[1]
    assert grace == "15m"
    assert replay(tmp_path, delayed, grace)["impressions"]["positive"] == CLICKED.sum()


@pytest.mark.parametrize(
    ("delayed", "strays"),
    [(DRAWS < 0.4, 0), (~CLICKED & (DRAWS < 0.05), 0), (DRAWS < 0.02, 0.05)],
    ids=["even", "little", "beside stray clicks"],
)
def test_harmless_lateness_is_learnt_from(tmp_path, delayed, strays):
    assert replay(tmp_path, delayed, strays=strays)["impressions"]["late"] > 100


def test_run_publishes_only_once_the_grace_takes_in_the_late():
    queued = []

    def send(batch):
        rows = list(zip(*batch.impressions, strict=True))
        waits = ~batch.labels & (np.arange(len(rows)) % 3 == 0)
        queued.append([rows[at] for at in np.flatnonzero(waits)])
        sent = [rows[at] for at in np.flatnonzero(~waits)] + (queued[-9:-8] or [[]])[0]
        keys, values, times = zip(*sent, strict=True)
        return Messages(keys, values, np.array(times)), batch.clicks

    rig = Rig().start().run(120, send, tick=2)
    assert rig.status.weights.refusal == "late_impressions"
    assert rig.start("join.grace=30s").run(160, send, tick=2).status.weights.refusal is None
