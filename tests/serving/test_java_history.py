"""The Java scorer against Python's, on trained models that have history."""

import msgspec
import numpy as np
import pytest
from confluent_kafka import Producer

import stream_ftrl
from stream_ftrl import Scorer
from stream_ftrl.events.parse_errors import MAX_FEATURES
from stream_ftrl.serving.scorer import source_of
from stream_ftrl.snapshots.weights.file import Version, encode
from stream_ftrl.snapshots.weights.log import TrafficProfile
from stream_ftrl.snapshots.weights.rows import Rows
from stream_ftrl.snapshots.weights.sorted_weights import NO_HISTORY
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from stream_ftrl.sources.kafka.topics import Cluster
from tests.events.reference import key
from tests.harness import until
from tests.history.worlds import World, settings
from tests.serving.test_java import asking, expected, request, wrapped
from tests.snapshots.memory_log import MemoryLog

WORLD = World(ageing=0.3, moods=0.7, rows=8000, days=1, items=300, users=60, visits=100)
TABLE = WORLD.table().drop_columns("rate")
ROWS = TABLE.drop_columns(["click", "time"])[::-100].to_pylist()  # idle for no time, up to a day
USER, ITEM = ROWS[0]["user"], ROWS[0]["item"]
CROSSES = {
    "user_by_slot": {"kind": "cross", "of": ["user", "slot"], "history": True},
    "site_by_device": {"kind": "cross", "of": ["site", "device"], "history": True},
}
ODD = [
    {"user": "new"},
    {"item": "new"},
    {"user": None},
    {"item": None},
    {"item": []},
    {"item": [ITEM, "new"]},
    {"item": ["new", ITEM]},
    {"item": [None, ROWS[1]["item"], ITEM, ITEM]},
    {"item": [ITEM, *"abcde"]},  # as many entries as a history has
]


def trained(table=TABLE, features=CROSSES, fork_from=None, **sections):
    tree = settings(**sections)
    tree["features"] |= features
    return stream_ftrl.fit(
        tree, table, label="click", time="time", served=False, fork_from=fork_from
    )


def version_of(result):
    model = source_of(result.scorer).model
    return Version(model.header, model.weights.flat())


def without_pasts(version):
    return Version(version.header, version.weights._replace(history=NO_HISTORY))


def forgetting(weights, keys):
    pasts = weights.history
    is_kept = ~np.isin(pasts.keys, np.array(keys, np.uint64))
    return weights._replace(history=Rows(pasts.keys[is_kept], pasts.values[is_kept]))


def close_to(predictions):
    return pytest.approx(predictions.tolist(), abs=1e-6)


@pytest.fixture
def java(java_scorer, tmp_path):
    def answers(version, lines, *options):
        (path := tmp_path / "weights").write_bytes(encode(version))
        with asking([*java_scorer, *options, path]) as (ask, _):
            return list(map(ask, lines))

    return answers


@pytest.mark.parametrize(
    ("features", "sections"),
    [
        (CROSSES, {"weights": {"encoding": "float32"}}),
        (CROSSES, {"weights": {"encoding": "q2.13"}}),
        (CROSSES, {"model": {"factors": 0}}),
        (CROSSES | {"item": {"history": True, "linear_only": True}}, {}),
    ],
    ids=["float32", "q2.13", "no factors", "linear_only"],
)
def test_predict_and_rank(java, features, sections):
    version = version_of(trained(features=features, **sections))
    events = wrapped(*ROWS, *(ROWS[0] | odd for odd in ODD), {"item": ITEM}, {})
    predictions = java(version, events)
    assert predictions == expected(version, events)
    unaided = Scorer(without_pasts(version)).predict_batch(events)
    assert np.median(abs(unaided - predictions)) > 1e-3

    # One cross lies within the context, and one has a part from each side.
    context = {name: ROWS[0][name] for name in ("user", "site", "device", "country")}
    own = [{"item": row["item"], "slot": row["slot"]} for row in ROWS]
    candidates = wrapped(*own, *ODD, *ROWS[:5], {})
    contexts = wrapped(context, context | {"user": "new"}, {"site": context["site"]})
    asked = [request(each, candidates) for each in contexts]
    answers = java(version, [line for line, _ in asked], "--rank")
    for answer, (line, merged) in zip(answers, asked, strict=True):
        assert answer["predictions"] == expected(version, merged)
        assert answer["predictions"] == close_to(Scorer(version).rank(line["context"], candidates))


def test_a_slate(java):
    table = TABLE.rename_columns({"item": "items.sku"})
    features = {
        "user": {"history": True},
        "items.sku": {"history": True},
        "user_by_sku": {"kind": "cross", "of": ["user", "items.sku"], "history": True},
    }
    tree = settings() | {"features": features}
    header, weights = version_of(stream_ftrl.fit(tree, table, label="click", time="time"))
    spec = header.spec.model_copy(update={"each": "features.items"})
    version = Version(msgspec.structs.replace(header, spec=spec), weights)
    items = [{"sku": sku} for sku in (*(row["item"] for row in ROWS), "new")]
    slate = {"features": {"user": USER, "items": items}}
    (answer,) = java(version, [slate], "--rank")
    assert answer["predictions"] == close_to(Scorer(version).predict_batch([slate]))
    assert answer["predictions"] != close_to(Scorer(without_pasts(version)).predict_batch([slate]))


def test_history_is_not_held_to_the_limit_of_features(java):
    version = version_of(trained(features={"*": "category"}))
    others = {f"f{n}": n for n in range(MAX_FEATURES - 1)}
    full, over = wrapped(others | {"user": USER}, others | {"user": USER, "item": ITEM})
    (answer,) = java(version, [{"context": {}, "candidates": [full, over]}], "--rank")
    assert answer["predictions"] == expected(version, [full, over])
    assert [bool(reason) for reason in answer["reasons"]] == [False, True]


def test_following_deltas_that_add_change_and_remove_pasts(java_scorer, broker, unique_name):
    line, events = request({}, wrapped(*ROWS))
    log, producer = MemoryLog(), Producer(broker.properties)
    writer = WeightsWriter(log, 0, "test")
    Cluster(broker.properties).ensure_topic(unique_name)

    def publish(header, weights):
        old, written = writer.served, len(log.entries)
        header = msgspec.structs.replace(header, version=writer.next_version)
        delta = weights.changes_since(old.version.weights.flat()) if old else None
        manifest, _ = writer.write(Version(header, weights), TrafficProfile(), delta)
        assert (manifest.parent is None) == (old is None)
        for _, name, value in log.entries[written:]:
            producer.produce(unique_name, value, name)
        producer.flush()

    def catch_up():
        version = writer.served.version
        until(lambda: ask(line)["version"] == version.header.version, 20, 0.02)
        predictions = ask(line)["predictions"]
        assert predictions == expected(version, events)
        return predictions

    steady = {"model": {"self_tuning": False, "half_life": None}}  # so that deltas are small
    result = trained(TABLE[:-60], **steady)
    publish(*version_of(result))
    with asking([*java_scorer, "--rank", broker.address, unique_name]) as (ask, _):
        answers = [catch_up()]
        for start in (-60, -40, -20):
            result = trained(TABLE[start:][:20], fork_from=result, **steady)
            header, weights = version_of(result)
            # Another past is removed each time, and the last one comes back.
            publish(header, forgetting(weights, [key("item", ROWS[-start]["item"])]))
            answers.append(catch_up())
        # A delta with no past of its own still moves the time of all.
        weights = writer.served.version.weights.flat()
        publish(msgspec.structs.replace(header, history_now=header.history_now + 3600), weights)
        answers.append(catch_up())
        # So many removals outgrow the overlay.
        publish(header, forgetting(weights, weights.history.keys[::2]))
        answers.append(catch_up())
    assert len(set(map(tuple, answers))) == len(answers)
