import copy
import json
import math
import pickle
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest

from stream_ftrl import Scorer, StreamFtrlError
from stream_ftrl.batches import Blobs
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.serving.scorer import source_of
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import COMPACTED
from stream_ftrl.trainer import restoring
from tests.events.reference import key
from tests.forks import Fork
from tests.golden import EVENTS, GOLDEN, VECTORS
from tests.harness import cli, until
from tests.traffic import Traffic

WEIGHTS = GOLDEN / "weights-1-float32.safetensors"


@pytest.fixture(scope="module")
def scorer():
    return Scorer.load(WEIGHTS)


def test_an_event_may_be_a_mapping_text_or_bytes(scorer):
    event = {"features": {"site": 7, "score": 0.5}}
    with_numpy = MappingProxyType({"features": {"site": np.int64(7), "score": np.float32(0.5)}})
    forms = [event, with_numpy, json.dumps(event), json.dumps(event).encode()]
    assert len({*map(scorer.predict, forms), *scorer.predict_batch(forms)}) == 1
    assert scorer.predict_batch([]).shape == (0,)


def test_a_malformed_event_is_named(scorer):
    with pytest.raises(StreamFtrlError, match="event 1: a feature's value does not fit"):
        scorer.predict_batch([EVENTS[0], {"features": {"price": "dear"}}])
    with pytest.raises(StreamFtrlError, match="holds the features is missing"):
        scorer.predict({"feature": {"site": 7}})


def test_a_file_that_is_not_whole_is_refused(tmp_path):
    data, path = WEIGHTS.read_bytes(), tmp_path / "weights"
    for harmed in (b"", data[:-9], data[:-9] + b"\xff" + data[-8:], b"{}" * 50):
        path.write_bytes(harmed)
        with pytest.raises(StreamFtrlError, match="annot read"):
            Scorer.load(path)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_saved_pickled_or_copied_scorer_is_the_same(path, tmp_path):
    scorer = Scorer.load(path)
    scorer.save(str(tmp_path / "saved"))
    first = source_of(scorer).model
    pickled = pickle.loads(pickle.dumps(scorer))
    for other in (Scorer.load(tmp_path / "saved"), pickled, copy.deepcopy(scorer)):
        model = source_of(other).model
        assert model.header == first.header
        assert model.weights.bias == first.weights.bias
        np.testing.assert_equal(model.weights.tables, first.weights.tables)


def test_saving_where_no_file_can_be_names_the_cause(scorer, tmp_path):
    with pytest.raises(StreamFtrlError, match=r"cannot write .*: No such file"):
        scorer.save(tmp_path / "absent" / "weights")


@pytest.mark.parametrize("event", EVENTS)
def test_the_explanation_adds_up_to_the_logit(scorer, event):
    terms = scorer.explain(event)
    logit = terms["bias"] + sum(terms["fields"].values()) + sum(terms["pairs"].values())
    assert 1 / (1 + math.exp(-logit)) == pytest.approx(scorer.predict(event), abs=1e-6)


def test_the_csr_view_has_the_weights_that_explain_names(scorer):
    keys, matrix = scorer.to_csr()
    terms = scorer.explain(EVENTS[4])
    assert set(terms["fields"]) == {
        "site",
        "user.age",
        "user.new",
        "tags",
        "position",
        "site_by_age",
    }
    assert "site * tags" in terms["pairs"]
    assert not any("position" in pair for pair in terms["pairs"])
    row = keys.tolist().index(key("site", "Köln 😀"))
    assert matrix.shape == (len(keys), 9)
    assert matrix[row, 0] == pytest.approx(terms["fields"]["site"])


def test_following_a_topic_that_never_appears_ends_at_the_timeout(broker, unique_name):
    with pytest.raises(StreamFtrlError, match=f"no weights have been published to {unique_name}"):
        Scorer.follow(unique_name, broker.properties, timeout=0.3)


def test_a_scorer_asks_for_offsets_at_most_twice_a_second(deployment, monkeypatch):
    topic, asked, bounds = f"{deployment.name}.weights", [], TopicLog.bounds
    deployment.configure(weights={"interval": "100ms", "gate": {"enabled": False}})
    deployment.load(2000, events_per_second=1)
    trainer = deployment.start()

    def noted(log):
        asked.append(time.monotonic())
        return bounds(log)

    with Scorer.follow(topic, deployment.broker.properties):
        trainer.stop()
        monkeypatch.setattr(TopicLog, "bounds", noted)
        until(lambda: len(asked) >= 3)
    assert np.diff(asked).min() > 0.49  # a slow machine only widens the gaps


def test_score_answers_every_line_even_a_broken_one():
    lines = [
        json.dumps({"impression_id": "é\n", **EVENTS[0]}),
        "",
        "{oops",
        '{"impression_id":5,"features":{}}',
    ]
    result = cli("score", "--weights", WEIGHTS, "--explain", stdin="\r\n".join(lines))
    first, broken, last = map(json.loads, result.stdout.splitlines())
    assert (first["impression_id"], last["impression_id"], last["fields"]) == ("é\n", 5, {})
    assert first["prediction"] == pytest.approx(VECTORS[0]["prediction"]["float32"])
    assert broken == {
        "impression_id": None,
        "prediction": None,
        "error": "line 3: the record is not one JSON object",
    }


@pytest.mark.parametrize(("encoding", "tolerance"), [("float32", 1e-6), ("q2.13", 1e-3)])
def test_following_through_restarts_evictions_and_compaction(
    deployment, java_scorer, encoding, tolerance, monkeypatch
):
    monkeypatch.setitem(Fork.patches, "stream_ftrl.snapshots.weights.writer._TIME_TO_PIN", 0)
    topic, kafka = f"{deployment.name}.weights", deployment.broker.properties
    quick = {"segment.ms": "300", "min.cleanable.dirty.ratio": "0.01"}
    deployment.cluster.ensure_topic(topic, config=COMPACTED | quick)
    weights = {"encoding": encoding, "interval": "100ms", "keep": 0, "gate": {"enabled": False}}
    # The scales of so young a model would move at every step, and leave no deltas to follow.
    deployment.configure(weights=weights, model={"memory_budget": "1MiB", "self_tuning": False})
    traffic = Traffic(6, events_per_second=5, id_lifetime=20)
    deployment.write(traffic.batches(20_000, drain=False))
    events, trainer = Traffic(6).next(200).impressions.values, deployment.start().reaches("holding")
    java_input = b"\n".join([*events, b""])

    def mixed_versions():
        """Copies of one event in one batch can differ only if versions change within a call."""
        mixed = 0
        while busy:
            mixed += len(set(follower.predict_batch(events[:1] * 300))) > 1
            time.sleep(0.005)
        return mixed

    with Scorer.follow(topic, kafka) as follower, ThreadPoolExecutor() as threads:
        busy = True
        callers = threads.submit(mixed_versions)
        try:
            for step in range(8):
                if step in (2, 5):
                    trainer.kill()
                    trainer = deployment.start().reaches("holding")
                version = follower.version
                deployment.write(traffic.batches(1500, drain=False))
                trainer.until(lambda: follower.version > version)  # noqa: B023
        finally:
            busy = False
        assert callers.result() == 0
        assert trainer.metric("features_removed_total", reason="evicted") > 0
        trainer.reaches("holding").stop()
        until(
            lambda: (
                (b"chunk/1/0", True)
                not in [(m.key(), bool(m.value())) for m in deployment.read(topic)]
            )
        )

        with restoring.checkpoints_log(deployment.settings) as log:
            learner = restoring.restore_learner(
                deployment.settings, Checkpoints(log).load_newest(), ()
            )
        truth = learner.model.predict(Hasher(learner.spec).hash(Blobs.of(events))[0])
        full = deployment.directory / "full"
        deployment.cli(
            "snapshots", "export", full, "--generation", deployment.newest()["generation"]
        )
        loaded = Scorer.load(full).predict_batch(events)
        until(lambda: follower.predict_batch(events).tolist() == loaded.tolist(), 20)
        assert 0 < follower.age < 120
        follower.save(full)
        assert Scorer.load(full).predict_batch(events).tolist() == loaded.tolist()
        with pytest.raises(StreamFtrlError, match="follows a topic cannot be pickled"):
            pickle.dumps(follower)
    assert (
        json.loads(deployment.cli("snapshots", "list", "--weights", "--json").stdout)[-1]["kind"]
        == "delta"
    )
    assert loaded == pytest.approx(truth, abs=tolerance)
    printed = subprocess.check_output(
        [*java_scorer, deployment.broker.address, topic], input=java_input
    )
    assert list(map(float, printed.split())) == pytest.approx(loaded, abs=1e-6)
