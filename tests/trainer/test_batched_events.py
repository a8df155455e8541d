"""Records that are arrays of events give the model that their events would, live and replayed."""

import json

import numpy as np
import pytest

from stream_ftrl.batches import Side
from stream_ftrl.cli.passes import replay
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.tools.simulate.messages import Messages
from tests.trainer.rig import Rig


def as_array(messages):
    """One record, with a bad element in the middle."""
    if not messages.values:
        return messages
    half = len(messages.values) // 2
    value = b"[%s]" % b",".join([*messages.values[:half], b"null", *messages.values[half:]])
    return Messages([b""], [value], np.array([messages.times.max()]))


def in_arrays(batch):
    return as_array(batch.impressions), as_array(batch.clicks)


def test_restarts_in_the_middle_of_arrays_change_nothing():
    overrides = "checkpoints.interval=10s", "join.window=23s"
    plain, steady, crashing = (Rig(*overrides, partitions=1).start() for _ in range(3))
    plain.run(240, tick=10)
    steady.run(240, in_arrays, tick=10)
    cut = set()
    for _ in range(6):
        crashing.run(40, in_arrays, tick=10).start()
        queues = crashing.trainer.session.feed._join.queues
        cut |= {
            side for side in (Side.IMPRESSIONS, Side.CLICKS) if queues[side].resume_items().any()
        }
    assert cut == {Side.IMPRESSIONS, Side.CLICKS}
    for rig in (plain, steady, crashing):
        rig.run(60, tick=10)
        rig.ask("save")
    assert crashing.checkpoint.model_digest == steady.checkpoint.model_digest
    assert steady.checkpoint.model_digest == plain.checkpoint.model_digest
    found, expected = crashing.status.join, plain.status.join
    assert found.clicks == expected.clicks | {"malformed": 24}
    read_ahead = {"held": found.impressions["held"]}  # which depends on the records' sizes
    assert found.impressions == expected.impressions | {"malformed": 24} | read_ahead
    assert found.impressions["positive"] > 100


@pytest.fixture
def replayed(tmp_path):
    def replayed(overrides=(), **texts):
        (config := tmp_path / "c.yaml").write_text("name: m\nfeatures: {ad: category}")
        for side, text in texts.items():
            (tmp_path / side).write_text(text)
        files = {side: [tmp_path / side] for side in texts}
        replay(config, list(overrides), **files, flush=True, report=tmp_path / "report")
        return json.loads((tmp_path / "report").read_text())

    return replayed


def events(numbers, delay, name="i"):
    return [
        {"impression_id": f"{name}{n}", "timestamp": 1_767_225_600 + n + delay, "win": f"w{n}"}
        | {"features": {"ad": n % 7}}
        for n in numbers
    ]


def lines(events, size=None):
    rows = [events[at : at + size] for at in range(0, len(events), size)] if size else events
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_replay_reads_arrays_on_all_three_sides(replayed):
    sides = {
        "impressions": events(range(3000), 0),
        "only_if": events(range(0, 3000, 2), 1),
        "clicks": events(range(0, 3000, 10), 5, name="w"),
    }
    only_if = ["only_if={topic: wins, label_id: win}"]
    plain = replayed(only_if, **{side: lines(each) for side, each in sides.items()})
    batched = replayed(only_if, **{side: lines(each, 7) for side, each in sides.items()})
    assert batched["impressions"]["positive"] == 300
    for key in ("impressions", "clicks", "model_digest"):
        assert batched[key] == plain[key]


@pytest.mark.parametrize(("count", "indent"), [(3, 2), (MAX_RECORD_BYTES // 50, None)])
def test_a_file_that_is_one_array_and_cannot_be_read_is_named(replayed, count, indent):
    whole = json.dumps(events(range(count), 0), indent=indent)
    with pytest.raises(StreamFtrlError, match=r"is a JSON array, not JSON Lines.*jq"):
        replayed(impressions=whole, clicks=lines(events([0], 5)))
