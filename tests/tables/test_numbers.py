"""A plain `number`, from the keys to the reports."""

import math
import struct

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl.batches import LabelledRows
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.events.features import field_id, range_of
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.model.model import Model
from tests.events.reference import cross, hasher, key, records
from tests.model.reference import log_loss
from tests.tables.numbers import BUCKETS, EFFECTS, NUMBERS, features, table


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


@pytest.mark.parametrize("effect", EFFECTS)
def test_the_default_is_within_a_percent_of_the_best_buckets(effect):
    frame, losses = table(effect, 30_000), {}
    past, future = frame[:24_000], frame[24_000:]
    for buckets in (None, *BUCKETS):
        predicted = fit(past, features(past, buckets)).scorer.predict_batch(future)
        losses[buckets] = log_loss(future["click"], predicted)
    assert losses.pop(None) < 1.01 * min(losses.values())


def test_every_scale_and_sign_is_learnt():
    values = np.array([-1e15, -3, -1e-9, 0, 1e-9, 1e-8, 3, 1e14, 1e15])
    rates, rng = np.resize([0.1, 0.6], len(values)), np.random.default_rng(0)
    picked = rng.integers(0, len(values), 20_000)
    frame = table("straight", len(picked)).assign(x=values[picked])
    scorer = fit(
        frame.assign(click=rng.random(len(picked)) < rates[picked]), {"x": "number"}
    ).scorer
    predicted = scorer.predict_batch([{"features": {"x": each}} for each in values.tolist()])
    assert predicted == pytest.approx(rates, abs=0.06)


def test_a_number_counts_as_five_toward_an_events_limit():
    events = [{"features": {f"{at}": 1 for at in range(size)}} for size in (819, 820, 819, 819)]
    rows, parse_errors = hasher({"*": "number"}).hash(records(*events).values)
    assert parse_errors.tolist() == [0, ParseError.TOO_MANY_FEATURES, 0, 0]
    assert len(rows.keys) == 3 * 4095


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
    assert set(explained["pairs"]) == {"age * site"}
    logit = explained["bias"] + sum(explained["fields"].values()) + explained["pairs"]["age * site"]
    predicted = result.scorer.predict({"features": {"age": 19, "site": 1}})
    assert 1 / (1 + math.exp(-logit)) == pytest.approx(predicted, abs=1e-5)


def learnt(entries, events, labels):
    rows = LabelledRows.unlabelled(hashed(entries, *events))
    model = Model(ModelSettings())
    model.learn(rows._replace(labels=labels, weights=rows.weights + 1))
    return model


def test_the_resolutions_that_say_nothing_shrink():
    rng = np.random.default_rng(0)
    values = 2 ** rng.uniform(1, 9, 30_000)
    labels = rng.random(len(values)) < np.where(values < 32, 0.1, 0.5)
    model = learnt({"x": "number"}, [{"x": each} for each in values.tolist()], labels)
    coarsest, *_, finest = model.state()["scales"][1:6, 0]
    assert finest < coarsest / 2


def test_many_numbers_leave_scales_for_other_fields():
    event = {f"n{at}": math.pi * at for at in range(90)}
    model = learnt({"*": "number"}, [event] * 20, np.arange(20) % 2 == 0)
    assert set(model.fields.scales()) == set(map(field_id, event))
