"""The Java library: its own tests, and its command line against the Python scorer's `predict`."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from confluent_kafka import Producer

from stream_ftrl import Scorer, StreamFtrlError
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.snapshots.weights.file import Header, Version, encode
from stream_ftrl.snapshots.weights.log import TrafficProfile
from stream_ftrl.snapshots.weights.rows import Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from stream_ftrl.sources.kafka.topics import Cluster
from tests.events.reference import key, records
from tests.harness import until
from tests.snapshots.memory_log import MemoryLog

FEATURES = {
    "*": "category",
    "price": "number",
    "site_by_price": {"kind": "cross", "of": ["site", "price"]},
    "score": {"kind": "number", "transform": "none"},
    "bid": {"kind": "number", "transform": "log"},
    "user.age": {"kind": "number", "buckets": [18, 35]},
    "tags": {"kind": "list", "max_items": 3, "separator": ","},
    "slot": {"kind": "category", "linear_only": True},
    "debug": "ignore",
    "hidden": "ignore",
    "seen[*].sku": "list",
    "site_by_ad": {"kind": "cross", "of": ["site", "ad.id"]},
    "site_by_age": {"kind": "cross", "of": ["site", "user.age"]},
    "hidden_by_ad": {"kind": "cross", "of": ["hidden", "ad.id"]},
}
CONTEXT = {
    "site": "Köln",
    "user": {"age": 30, "country": "de", "device": {"os": "ios"}},
    "price": 0.5,
    "score": 0.25,
    "tags": ["a", "b"],
    "hidden": "h",
    "seen": [{"sku": 1}, {"sku": 2}],
}
SOUND = [
    {},
    {"ad": {"id": 1}, "slot": 0, "bid": -3},
    {"ad": {"id": 2.0}, "slot": 1, "bid": "12.5"},
    {"ad": {"id": 1}, "site": "news"},
    {"ad": {"id": 1}, "site": None},
    {"site": "Köln", "price": 0},
    {"user": {"age": 40, "device": {"make": "x"}}},
    {"user": {"age": ""}, "price": "NaN"},
    {"user": {"country": None}},
    *({"price": price} for price in (-0.0, -17.5, 1e-9, "1e15", 33554431, 1e-60)),
    {"user": None},
    {"user": "anonymous"},
    {"tags": " c, d,,c,e,f"},
    {"tags": [7, "7", None, True]},
    {"seen": [{"sku": 3}, {}]},
    {"debug": {"any": [{}]}},
]
MISFITS = [
    {"price": "dear"},
    {"price": True},
    {"price": 1e16},
    {"price": [1]},
    {"user": {"age": "old"}},
    {"tags": [{}]},
    {"site": {"name": "news"}},
    {"site": ["crossed", "twice"]},
    {"hidden": ["crossed", "twice"]},
    {f"f{n}": n for n in range(4097)},
]


def test_junit(program):
    program("javac")
    project = Path(__file__).parents[2] / "deploy/java"
    quick = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
    command = [program("mvn"), "--batch-mode", "--quiet", "--file", project, "test"]
    assert subprocess.run(command, env=os.environ | quick).returncode == 0


def merged(context, candidate):
    if not (isinstance(context, dict) and isinstance(candidate, dict)):
        return candidate
    return context | {name: merged(context.get(name), over) for name, over in candidate.items()}


def model(events, fields=FEATURES, factors=4, **impressions):
    """A version with a random weight, vector and correction for every feature of these events."""
    settings = build_settings({"name": "test", "features": fields, "impressions": impressions})
    hashed, _ = Hasher(FeatureSpec.of(settings)).hash(records(*events).values)
    keys, random = np.unique(hashed.keys), np.random.default_rng(0)
    rows = [random.normal(0, 0.3, (len(keys), n)).astype(np.float32) for n in (1, factors, 1)]
    header = msgspec.structs.replace(Header.of(settings, 1, None, 0, 0), encoding="float32")
    return Version(header, SortedWeights(-1.0, *(Rows(keys, values) for values in rows)))


def expected(version, events):
    """What Java prints for each event: Python's prediction, or NaN where Python refuses it."""
    scorer, predictions = Scorer(version), []
    for event in events:
        try:
            predictions.append(pytest.approx(scorer.predict(json.dumps(event)), abs=1e-6))
        except StreamFtrlError:
            predictions.append("NaN")
    return predictions


@contextmanager
def asking(command):
    """Yields a function that sends one line and reads its answer, and the process."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as java:

        def ask(request):
            print(json.dumps(request), file=java.stdin, flush=True)
            return json.loads(java.stdout.readline() or pytest.fail(java.stderr.read()))

        try:
            yield ask, java
        finally:
            java.kill()


@pytest.fixture
def ranking(java_scorer, tmp_path):
    def answers(version, *requests):
        (path := tmp_path / "weights").write_bytes(encode(version))
        with asking([*java_scorer, "--rank", path]) as (ask, _):
            return list(map(ask, requests))

    return answers


def request(context, candidates):
    """A line for Java, and the events that it stands for."""
    line = {"context": context, "candidates": candidates}
    return line, [merged(context, candidate) for candidate in candidates]


def wrapped(*features):
    return [{"features": each} for each in features]


@pytest.mark.parametrize("factors", [0, 4])
def test_rank_is_predict_on_the_merged_events(ranking, factors):
    line, events = request({"features": CONTEXT}, [{}, *wrapped(*SOUND, *SOUND)])
    version = model(events, factors=factors)
    (answer,) = ranking(version, line)
    assert answer == {
        "version": 1,
        "predictions": expected(version, events),
        "reasons": [None] * len(events),
    }
    assert len(set(answer["predictions"])) >= len(SOUND) - 3  # 0, -0.0 and 1e-60 are one


def test_a_bad_candidate_gets_a_reason_and_the_others_an_answer(ranking):
    bad = [7, None, [], {"features": None}, {"features": "text"}, *wrapped(*MISFITS)]
    line, events = request({"features": CONTEXT}, [*wrapped(SOUND[1]), *bad, *wrapped(SOUND[2])])
    version = model(events)
    answer, refusal = ranking(version, line, {"context": 7, "candidates": [{}]})
    assert answer["predictions"] == expected(version, events)
    assert [bool(reason) for reason in answer["reasons"]] == [False, *[True] * len(bad), False]
    assert "not one JSON object" in answer["reasons"][1]
    assert "holds the features is missing" in answer["reasons"][4]
    assert answer["reasons"][6] == "the value of price does not fit its kind"
    assert refusal == {"error": "the event is not one JSON object"}


@pytest.mark.parametrize("options", [{}, {"transform": "none"}, {"buckets": [0, 1]}])
def test_dot_products(ranking, options):
    user, *items = np.random.default_rng(0).normal(0, 0.5, (20, 8)).tolist()
    odd = [None, [], [None] * 8, ["0.5"] * 8, [1], 7, {"a": 1}, [[1]] * 8, ["x"] * 8, [1e16] * 8]
    candidates = [{"item": {"vector": vector}} for vector in items + odd]
    candidates.append({"user": items[0], "item": {"vector": items[1]}})
    line, events = request({"features": {"site": "a", "user": user}}, wrapped(*candidates))
    dot = {"kind": "dot", "of": ["user", "item.vector"]} | options
    version = model(events, {"*": "category", "match": dot})
    (answer,) = ranking(version, line)
    assert answer["predictions"] == expected(version, events)
    assert answer["reasons"][len(items) + 4] == "the arrays of match differ in length: 8 and 1"


def test_what_a_candidate_overrides_leaves_no_trace(ranking):
    contexts = [{}, *wrapped(CONTEXT | {"price": "dear"}, CONTEXT | {"price": 1e15})]
    asked = [request(context, [*wrapped({"price": 2}), {}]) for context in contexts]
    version = model([event for _, events in asked for event in events])
    answers = ranking(version, *(line for line, _ in asked))
    assert [a["predictions"] for a in answers] == [expected(version, e) for _, e in asked]
    assert [answer["reasons"][0] for answer in answers] == [None] * 3


@pytest.mark.parametrize("plain", [False, True])
def test_a_slate_is_scored_as_it_is_logged(ranking, plain):
    sku, place = "page.items" if plain else "page.items.sku", "page.items.$position"
    fields = {
        "site": "category",
        sku: "category",
        place: {"kind": "category", "linear_only": True},
        "sku_by_place": {"kind": "cross", "of": [sku, place]},
    }
    skus = ["a", "b", [["bad"]], "a"]
    items = skus if plain else [{"sku": each} for each in skus]
    events = [{"site": "news", "page": {"items": item}, place: at} for at, item in enumerate(items)]
    version = model(events, fields, features="$", each="page.items", id=sku)
    slates = [{"site": "news", "page": {"items": each}} for each in (items, [], ["a"] * 1001)]
    answer, empty, long = ranking(version, *slates)
    assert answer["predictions"] == expected(version, events)
    assert len(set(answer["predictions"])) == 4
    assert answer["predictions"][2] == "NaN"
    assert answer["predictions"][:2] == pytest.approx(
        Scorer(version).predict_batch([{"site": "news", "page": {"items": items[:2]}}]), abs=1e-6
    )
    assert empty["predictions"] == []
    assert long == {"error": "the slate has more than 1000 items"}


SHAPES = [
    {},
    {"site": "a"},
    {"sku": 1},
    {"sku": 1, "bid": 2},
    {"bid": 2},
    {"slot": 1},
    {"items": {"sku": 1}},
    {"items": [{"sku": 1}]},
    {"items": 1},
    {"items.sku": 1},
    {"page": {"site": "a"}},
    {"page": {"items": {"sku": 1}}},
    {"page.site": "a"},
]


@pytest.mark.parametrize("listing", ["listed", "learnt", "not listed"])
@pytest.mark.parametrize(
    ("path", "each", "features"),
    [
        ("page", None, {"site": "a", "sku": 1, "slot": 1}),
        ("page", "page.items", {"site": "a", "items.sku": 1, "items.slot": 1}),
        ("$", "items", {"site": "a", "items.sku": 1, "items.slot": 1}),
        ("$", "items", {"site": "a", "items": 1}),
        ("items", "items", {"sku": 1, "slot": 1}),
    ],
)
def test_flat_rows_and_bare_items_are_read_as_in_python(ranking, path, each, features, listing):
    event = features if path == "$" else {path: features}
    fields = dict.fromkeys(features if listing == "listed" else "*", "category")
    header, weights = model([event], fields, features=path, each=each)
    header = msgspec.structs.replace(
        header,
        first_places={name: key(name, 0) for name in features if name.endswith("slot")},
        learnt_fields=tuple(map(field_id, features)) if listing == "learnt" else (),
    )
    version = Version(header, weights)
    candidates = [*SHAPES, 1, "1", None]
    contexts = [{}, {"site": "a", "bid": 2}, {"site": "a", "page": {"site": "a"}}]
    lines = [{"context": context, "candidates": candidates} for context in contexts]
    for context, answer in zip(contexts, ranking(version, *lines), strict=True):
        in_python = Scorer(version).rank(context, candidates).tolist()
        in_java = list(map(float, answer["predictions"]))
        assert in_java == pytest.approx(in_python, abs=1e-6, nan_ok=True), context
        assert len(set(answer["predictions"])) > 2


def changed(rows, random):
    """A few rows get new values, and a few are removed."""
    values, places = rows.values.copy(), random.choice(len(rows.keys), 12, replace=False)
    values[places[:4]] = random.normal(0, 0.3, values[:4].shape)
    values[places[4:]] = 0
    return Rows(rows.keys, values)


def test_following_deltas_past_damage_and_newer_weights(
    java_scorer, broker, unique_name, monkeypatch
):
    line, events = request({"features": CONTEXT}, wrapped(*({"ad": {"id": n}} for n in range(60))))
    log, random, version = MemoryLog(), np.random.default_rng(1), model(events)
    writer, producer = WeightsWriter(log, 0, "test"), Producer(broker.properties)
    Cluster(broker.properties).ensure_topic(unique_name)

    def publish(full=False, damaged=False):
        nonlocal version
        old, written = version.weights, len(log.entries)
        tables = old.linear, old.factors, old.corrections
        new = SortedWeights(old.bias, *(changed(rows, random) for rows in tables))
        header = msgspec.structs.replace(version.header, version=writer.next_version)
        version = Version(header, new)
        manifest, _ = writer.write(
            version, TrafficProfile(), None if full else new.changes_since(old)
        )
        for _, name, value in log.entries[written + damaged :]:
            producer.produce(unique_name, value, name)
        producer.flush()
        return manifest

    def catch_up():
        until(lambda: ask(line)["version"] == version.header.version, 20, 0.02)
        answer = ask(line)
        assert answer["predictions"] == expected(version, events)
        return answer

    def warning():
        return next(text for text in java.stderr if "keeping version" in text)

    def refusal():
        late = subprocess.run(command, input="", capture_output=True, text=True)
        assert late.returncode == 1
        return late.stderr

    publish(full=True)
    command = [*java_scorer, "--rank", broker.address, unique_name]
    with asking(command) as (ask, java):
        catch_up()
        for _ in range(3):  # enough to outgrow the overlay, an eighth of some 190 rows
            assert publish().parent
            catch_up()
        publish(full=True)
        kept = catch_up()
        publish(damaged=True)
        assert "a chunk is missing" in warning()
        assert ask(line) == kept
        publish()
        assert "its parent was not read" in warning()
        assert ask(line) == kept
        publish(full=True)
        kept = catch_up()
        monkeypatch.setattr(Header, "_requires", lambda *_: ["telepathy"])
        publish(full=True)
        assert 'need "telepathy"' in warning()
        assert ask(line) == kept
        assert publish().parent
        assert 'need "telepathy"' in refusal()
        monkeypatch.setattr("stream_ftrl.snapshots.weights.file.FORMAT", 4)
        publish(full=True)
        assert "format 4" in warning()
        assert ask(line) == kept
    assert "format 4" in refusal()
