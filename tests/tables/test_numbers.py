"""A plain `number`, from the keys to the reports."""

import math
import struct

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl.batches import LabelledRows
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.events.features import field_id
from stream_ftrl.events.resolutions import range_of
from stream_ftrl.model.model import Model
from tests.events.reference import cross, hasher, key, records
from tests.tables.numbers import NUMBERS, features, table


def keys(name, value):
    (bits,) = struct.unpack("<I", struct.pack("<f", value or 0))
    shifts = [23 - kept for kept in (-1, 1, 3, 6, 9)]
    return [key(name, struct.pack("<I", bits >> shift | shift << 24)) for shift in shifts]


def hashed(entries, *events):
    return hasher(entries).hash(records(*({"features": each} for each in events)).values)[0]


def fit(frame, entries, **more):
    settings = {"name": "t", "features": entries, **more}
    return stream_ftrl.fit(settings, frame, label="click", time="time", served=False)


@pytest.mark.parametrize("value", [0, -0.0, 1e-9, -1e-9, 0.3, 17, -17.5, 2**25 - 1, 1e15, -1e15])
def test_a_number_is_five_categories_and_a_cross_takes_the_second(value):
    entries = {"x": "number", "pair": {"kind": "cross", "of": ["x", "site"]}}
    row = hashed(entries, {"x": value, "site": "a"})
    assert row.keys[row.fields == field_id("x")].tolist() == keys("x", value)
    crossed = cross("pair", keys("x", value)[1], key("site", "a"))
    assert row.keys[row.fields == field_id("pair")].tolist() == [crossed]


def test_a_key_is_named_by_its_range():
    named = [range_of("x", each) for each in keys("x", -17.5)]
    assert named == ["-32..-8", "-24..-16", "-18..-16", "-17.75..-17.5", "-17.5312..-17.5"]


def test_the_default_is_within_a_percent_of_the_best_buckets():
    frame, losses = table("all four", 50_000), {}
    labels = frame["click"].to_numpy()[40_000:]
    for buckets in (None, 5, 10, 20, 50):
        last = fit(frame, features(frame, buckets)).predictions["prediction"][40_000:]
        losses[buckets] = -np.log(np.where(labels, last, 1 - last)).mean()
    assert losses.pop(None) < 1.01 * min(losses.values())


def test_reports_show_one_field():
    frame = table("U-shaped", 20_000)
    result = fit(frame, features(frame), metrics={"slices": ["age"]})
    importance, ages = result.report["field_importance"], result.report["slices"]["age"]
    assert set(importance) == {*NUMBERS, "site"}
    assert importance["age"] > 0.005 > abs(importance["noise"])
    assert set(ages) == {"16..24", "24..32", "32..48", "48..64", "64..96"}
    assert ages["24..32"]["impressions"] == frame["age"].between(24, 31).sum()
    explained = result.scorer.explain({"features": {"age": 19, "site": 1}})
    assert set(explained["fields"]) == {"age", "site"}


def learnt(entries, events, labels):
    rows = LabelledRows.unlabelled(hashed(entries, *events))
    model = Model(ModelSettings())
    model.learn(rows._replace(labels=labels, weights=rows.weights + 1))
    return model


def test_the_resolutions_that_say_nothing_fade():
    rng = np.random.default_rng(0)
    values = 2 ** rng.uniform(1, 9, 30_000)
    labels = rng.random(len(values)) < np.where(values < 32, 0.1, 0.5)
    model = learnt({"x": "number"}, [{"x": each} for each in values.tolist()], labels)
    coarsest, *_, finest = model.state()["scales"][1:6, 0]
    assert finest < coarsest / 2


def test_many_numbers_leave_scales_for_other_fields():
    event = {f"n{at}": math.pi * at for at in range(90)}
    model = learnt({"*": "number"}, [event] * 20, np.arange(20) % 2 == 0)
    assert set(model.scales()) == set(map(field_id, event))
