"""What a release has stored, every later release opens. See golden/README.md."""

import hashlib
import json
import math
import subprocess
from itertools import combinations

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from stream_ftrl import Scorer
from stream_ftrl.batches import ALL_TIME, Blobs, LabelledRows, Span, unnest
from stream_ftrl.config.loading import load_settings
from stream_ftrl.errors import NewerFormatError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.inputs import json_decoder
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.workers.frames import fields_in_mark, read_headers
from stream_ftrl.join.workers.merger import Merger, decode_frames
from stream_ftrl.join.workers.trimming import StoredFields
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.manifests import Request, decode_request
from stream_ftrl.snapshots.weights.file import read_weights
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.sources.files import FileSource
from stream_ftrl.trainer.restoring import changes_since, restore_learner
from tests.events.reference import cross, key, records
from tests.golden import EVENTS, GOLDEN, SETTINGS, VECTORS, expected, golden_log, json_lines

START = 1_700_000_000_000


def predictions(name):
    return pytest.approx([event["prediction"] for event in json_lines(f"{name}.jsonl")], abs=1e-6)


@pytest.mark.parametrize("vector", VECTORS)
def test_feature_keys_never_change(vector):
    features, _ = Hasher(FeatureSpec.of(SETTINGS)).hash(records(vector["event"]).values)
    assert [f"{key:016x}" for key in features.keys.tolist()] == vector["keys"]
    assert features.values.tolist() == pytest.approx(vector["values"], abs=1e-6)


@pytest.mark.parametrize("encoding", ["float32", "q2.13"])
def test_a_weights_file_in_python_and_in_java(encoding, java_scorer):
    path = GOLDEN / f"weights-1-{encoding}.safetensors"
    assert Scorer.load(path).predict_batch(EVENTS).tolist() == expected(encoding)
    assert safetensors.numpy.load_file(path)["factors"].shape[1] == 8
    lines = "".join(json.dumps(event) + "\n" for event in EVENTS)
    printed = subprocess.check_output([*java_scorer, path], input=lines, text=True)
    assert list(map(float, printed.split())) == expected(encoding)


@pytest.mark.parametrize(
    "name",
    [
        path.stem
        for path in sorted(GOLDEN.glob("weights-*.jsonl"))
        if path.with_suffix(".safetensors").exists()
    ],
)
def test_a_weights_file_gives_the_predictions_beside_it_in_python_and_in_java(name, java_scorer):
    path, lines = GOLDEN / f"{name}.safetensors", (GOLDEN / f"{name}.jsonl").read_text()
    assert Scorer.load(path).predict_batch(lines.splitlines()).tolist() == predictions(name)
    printed = subprocess.check_output([*java_scorer, path], input=lines, text=True)
    assert list(map(float, printed.split())) == predictions(name)


@pytest.mark.parametrize(
    "name",
    [
        "weights-2-numbers",
        "weights-3-float32",
        "weights-3-overflow",
        "weights-3-explored",
        "weights-3-history",
    ],
)
def test_a_weights_topic_gives_the_predictions_beside_it(name):
    served = WeightsReader(golden_log(f"{name}.log")).poll()
    assert served.manifest.parent is not None
    assert Scorer(served.version).predict_batch(
        json_lines(f"{name}.jsonl")
    ).tolist() == predictions(name)


def test_the_evidence_in_a_file_and_after_a_delta():
    ads = {f"a{n}": 2.5 * 4**n for n in range(2, 8)} | {"a1": 11.25, "a8": 0.125}
    written = {key("ad", ad): evidence for ad, evidence in ads.items()}
    written |= {key("tags", tag): 40 + n for n, tag in enumerate("abcde")}
    for header, weights in (
        read_weights(GOLDEN / "weights-3-explored.safetensors"),
        WeightsReader(golden_log("weights-3-explored.log")).poll().version,
    ):
        keys, values = weights.evidence
        assert dict(zip(keys.tolist(), values.ravel().tolist(), strict=True)) == written
        assert header.spreads == {"ad": 0.5, "tags": 0.25}


def history_keys(name, past, now):
    """Return the keys of a past's six parts, as docs/formats.md gives them."""
    first_seen, last_seen, counted = past
    b0, b1, b2, b3 = counted.to_bytes(4, "little")
    idle = (now - last_seen) // 60
    age = (now - first_seen) // 60
    hours = min(idle // 60, 2)
    categories = 256 * hours + b0, b1, 256 * hours + b2, b3, idle.bit_length(), age.bit_length()
    return [
        key(f"history of {name}", (category | part << 24).to_bytes(4, "little"))
        for part, category in enumerate(categories)
    ]


def documented_prediction(path, event):
    """Score categories and crosses in q2.13 by docs/formats.md, with none of the package's code."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["stream_ftrl.weights"])
    tensors = safetensors.numpy.load_file(path)
    linear = dict(zip(tensors["linear_keys"].tolist(), tensors["linear"] / 8192, strict=True))
    factors = dict(zip(tensors["factor_keys"].tolist(), tensors["factors"] / 8192, strict=True))
    pasts = dict(zip(tensors["history_keys"].tolist(), tensors["history"].tolist(), strict=True))

    values, paired, m = {}, [], 0
    for name, field in header["spec"]["fields"].items():
        if parts := field.get("of"):
            is_whole = event.keys() >= set(parts)
            keys = [cross(name, *(key(part, event[part]) for part in parts))] if is_whole else []
        else:
            items = event[name] if isinstance(event.get(name), list) else [event.get(name)]
            keys = [key(name, item) for item in items if item is not None]
        values |= {each: 1 / math.sqrt(len(keys)) for each in keys}
        if not field.get("linear_only"):
            paired += keys
            m += len(keys)
        if field.get("history") and keys and keys[0] in pasts:
            six = history_keys(name, pasts[keys[0]], header["history_now"])
            values |= dict.fromkeys(six, 1)
            paired += six

    vectors = [factors[each] * values[each] for each in paired if each in factors]
    logit = tensors["bias"].item() + sum(linear.get(each, 0) * x for each, x in values.items())
    logit += sum(one @ other for one, other in combinations(vectors, 2)) / max(m, 1)
    return 1 / (1 + math.exp(-logit))


def test_history_is_as_documented():
    path = GOLDEN / "weights-3-history.safetensors"
    events = [line["features"] for line in json_lines("weights-3-history.jsonl")]
    assert [documented_prediction(path, event) for event in events] == predictions(path.stem)

    example = history_keys("ad", (1700000000, 1700006000, 0x7E830905), 1700010000)
    assert f"`{example[2]:016x}`" in (GOLDEN.parents[1] / "docs/formats.md").read_text()


def test_a_weights_topic_with_a_delta():
    served = WeightsReader(golden_log("weights-1.log")).poll()
    assert served.manifest.parent == 1
    assert Scorer(served.version).predict_batch(EVENTS).tolist() == expected()


def test_a_request():
    request = decode_request(golden_log("checkpoints-1.log").entries[-1].value)
    assert request == Request("rollback", 1, [Span(START, START + 5)])


def checkpoint_predictions(format):
    if format == 1:
        return expected()
    return pytest.approx(json.loads((GOLDEN / f"checkpoints-{format}.json").read_text()), abs=1e-6)


def stored_digest(state, format):
    """Over the arrays that it stored, without what an upgrade has added to them."""
    names = sorted(state.keys() - {"clicks"})
    state = state | {"counts": state["counts"][:8]}
    if format == 1:
        state = state | {"bias": state["bias"][:2], "rows": state["rows"][:, :28]}
        names = "counts", "bias", "rows", "vectors", "filter", "filter_raised"
    elif format == 2:
        state = state | {"rows": state["rows"][:, :29], "scales": state["scales"][:, :10]}
    return hashlib.sha256(b"".join(state[name].tobytes() for name in names)).hexdigest()[:32]


def finished_join(settings, checkpoint, first_offset=1):
    """Go on from a checkpoint to the end of the golden events. A topic's offsets start at 0."""
    joiner = Joiner(settings, state=unnest("join", checkpoint.state))
    for side in settings.sides:
        source, decode = FileSource(GOLDEN / f"{side.label}.jsonl"), json_decoder(settings, side)
        lines = source.read(0)
        lines = lines._replace(offsets=np.arange(lines.size) + first_offset)
        joiner.add(side, *decode(lines.take(lines.offsets >= joiner.queues[side].resume_offsets())))
        joiner.queues[side].finish(np.array([True]))
        source.close()
    assert joiner.release().size
    return joiner


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_checkpoint_opens_whole_and_goes_on_with_the_rest_of_its_input(format):
    checkpoint = Checkpoints(golden_log(f"checkpoints-{format}.log")).load_newest()
    learner = restore_learner(SETTINGS, checkpoint, ())
    digest = stored_digest(learner.model.state(), format)
    assert digest == checkpoint.manifest.model_digest
    assert learner.evaluator.overall().examples == checkpoint.manifest.info.examples
    assert checkpoint.manifest.info.examples > 0
    features, _ = Hasher(learner.spec).hash(records(*EVENTS).values)
    assert learner.model.predict(features).tolist() == checkpoint_predictions(format)

    joiner = finished_join(SETTINGS, checkpoint)
    stats, clicks = joiner.stats(), len((GOLDEN / "clicks.jsonl").read_text().splitlines())
    assert (sum(stats.impressions.values()), stats.impressions["positive"]) == (120, clicks)


@pytest.mark.parametrize("format", [1, 2])
def test_a_released_plain_number_starts_afresh_and_all_else_stays(format, caplog):
    checkpoint = Checkpoints(golden_log(f"checkpoints-{format}.log")).load_newest()
    kept = restore_learner(SETTINGS, checkpoint, ())
    assert "afresh" not in caplog.text
    anew = restore_learner(load_settings(GOLDEN / "config.yaml"), checkpoint, ())
    assert caplog.text.count("starts afresh") == caplog.text.count("score starts afresh") == 1
    assert set(kept.model.keys().tolist()) ^ set(anew.model.keys().tolist()) == {key("score")}


def test_examples_and_a_mark():
    frames = [entry.value for entry in golden_log("examples-1.log").entries]
    merger = Merger(SETTINGS, ALL_TIME)
    merger.queue.extend(np.zeros(1, int))
    merger.add(0, *decode_frames(records(*frames)))
    examples, lines = merger.release(), (GOLDEN / "impressions.jsonl").read_bytes().splitlines()
    clicked = {
        json.loads(line)["impression_id"]
        for line in (GOLDEN / "clicks.jsonl").read_text().splitlines()
    }
    assert (examples.size, merger.wait().watermark) == (3, START + 9000)
    for row, line in enumerate((examples.offsets - 1).tolist()):
        assert examples.values.item(row) == lines[line]
        assert (examples.watermarks[row], examples.labels[row]) == (
            START + 1000 * line,
            line in clicked,
        )
        assert examples.weights[row] == (1 if examples.draws[row] < 0 else 2)

    with pytest.raises(NewerFormatError, match="examples in format 2"):
        decode_frames(records(b"")._replace(values=Blobs.of([b"sftx\x02" + frames[0][5:]])))


@pytest.mark.parametrize("format", [1, 2])
def test_an_upgrade_is_no_change_of_features(format):
    info = Checkpoints(golden_log(f"checkpoints-{format}.log")).load_newest().manifest.info
    changes = str(changes_since(info, SETTINGS))
    assert "features." not in changes


def test_a_checkpoint_with_confirmations_and_a_forgotten_value():
    settings = load_settings(GOLDEN / "config.yaml", ["only_if.topic=seen"])
    checkpoint = Checkpoints(golden_log("checkpoints-3-funnel.log")).load_newest()
    learner = restore_learner(settings, checkpoint, ())
    assert stored_digest(learner.model.state(), 3) == checkpoint.manifest.model_digest
    assert learner.forgotten == {"site": [key("site", "7")]}
    features, _ = Hasher(learner.spec).hash(records(*EVENTS).values)
    assert learner.model.predict(features).tolist() == checkpoint_predictions("3-funnel")

    outcomes = finished_join(settings, checkpoint).stats().impressions
    clicked = {click["impression_id"] for click in json_lines("clicks.jsonl")}
    confirmed = {event["impression_id"] for event in json_lines("only_if.jsonl")}
    assert sum(outcomes.values()) == 120
    assert outcomes["unconfirmed"] == 120 - len(confirmed)
    assert outcomes["positive"] == len(clicked & confirmed)


def test_a_checkpoint_with_history():
    history = "features.site={history: true}", "features.site_by_age.history=true"
    settings = load_settings(GOLDEN / "config.yaml", history)
    checkpoint = Checkpoints(golden_log("checkpoints-4.log")).load_newest()
    learner = restore_learner(settings, checkpoint, ())
    assert learner.model.digest() == checkpoint.manifest.model_digest
    features, _ = Hasher(learner.spec).hash(records(*EVENTS).values)
    rows = learner.model.history.as_served(LabelledRows.unlabelled(features))
    assert learner.model.predict(rows.features).tolist() == checkpoint_predictions(4)

    outcomes = finished_join(settings, checkpoint, first_offset=0).stats().impressions
    assert (sum(outcomes.values()), outcomes["positive"]) == (120, len(json_lines("clicks.jsonl")))


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_released_checkpoint_keeps_its_predictions_when_history_is_turned_on(format):
    score = "features.score={kind: number, transform: none}"
    settings = load_settings(GOLDEN / "config.yaml", [score, "features.site={history: true}"])
    checkpoint = Checkpoints(golden_log(f"checkpoints-{format}.log")).load_newest()
    learner = restore_learner(settings, checkpoint, ())
    features, _ = Hasher(learner.spec).hash(records(*EVENTS).values)
    rows = learner.model.history.as_served(LabelledRows.unlabelled(features))
    assert learner.model.predict(rows.features).tolist() == checkpoint_predictions(format)


def test_trimmed_examples_and_the_mark_that_lists_their_fields():
    stored = [entry.value for entry in golden_log("examples-1-trimmed.log").entries]
    settings = load_settings(GOLDEN / "config.yaml", ["features.ad=ignore"])
    listed = msgspec.json.decode(fields_in_mark(stored[-1]), type=StoredFields)
    assert listed == StoredFields.of(settings)
    assert listed.lacks(StoredFields.of(SETTINGS)) == ["ad"]
    assert read_headers(Blobs.of(stored[:-1]))[0]["item"].tolist() == [listed.tag] * 3

    merger = Merger(SETTINGS, ALL_TIME)
    merger.queue.extend(np.zeros(1, int))
    merger.add(0, *decode_frames(records(*stored)))
    examples = merger.release()
    lines = (GOLDEN / "impressions.jsonl").read_bytes().splitlines()
    whole = Blobs.of(
        [lines[(watermark - START) // 1000] for watermark in examples.watermarks.tolist()]
    )
    hasher = Hasher(FeatureSpec.of(settings))
    assert examples.size == 3
    assert hasher.hash(examples.values)[0].keys.tolist() == hasher.hash(whole)[0].keys.tolist()
