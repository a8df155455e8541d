"""Format 3, against files that the safetensors library reads and writes as docs/formats.md says."""

import json
import zlib

import numpy as np
import pytest
import safetensors.numpy

from stream_ftrl import Scorer, StreamFtrlError
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import DamagedError, NewerFormatError
from stream_ftrl.snapshots.weights.file import Header, Version, decode, encode, read_weights
from stream_ftrl.snapshots.weights.rows import EMPTY
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.golden import GOLDEN, json_lines

VALID, EVENTS = GOLDEN / "weights-3-float32.safetensors", json_lines("weights-3-float32.jsonl")
KEY = "stream_ftrl.weights"


def opened(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[KEY]), safetensors.numpy.load_file(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def save(path, header, tensors):
    text = json.dumps(header)
    covered = (
        name.encode() + tensors[name].tobytes() for name in sorted(tensors.keys() - {"crc32"})
    )
    crc = np.uint32([zlib.crc32(text.encode() + b"".join(covered))])
    safetensors.numpy.save_file(tensors | {"crc32": crc}, path, {KEY: text})


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        ({"features": {"a": "category", "b.0": "ignore"}}, "category"),
        ({"features": {"*": "category", "b.0": "ignore"}}, "array_paths category"),
        (
            {"features": {"a": "number"}, "weights": {"encoding": "q2.13"}},
            "number q2.13 resolutions",
        ),
        ({"features": {"a": {"kind": "number", "transform": "log"}}}, "log number"),
        ({"features": {"a": {"kind": "number", "buckets": [0]}}}, "buckets number"),
        ({"features": {"a": {"kind": "list", "separator": ","}}}, "list separator"),
        ({"features": {"a": {"kind": "cross", "of": ["b", "c[0]"]}}}, "array_paths cross"),
        ({"features": {"a": {"linear_only": True}}}, "category linear_only"),
        ({"features": {"a": "list"}, "impressions": {"each": "features.a"}}, "list slates"),
    ],
)
def test_a_file_requires_what_its_model_uses_and_keeps_its_header(path, tree, names):
    header = Header.of(build_settings({"name": "m", **tree}), 1, None, 0, 0)
    path.write_bytes(encode(Version(header, SortedWeights(0.0, EMPTY, EMPTY))))
    stored, _ = opened(path)
    assert stored["format"] == 3
    assert stored["requires"] == names.split()
    assert read_weights(path).header == header


def test_corrections_are_required_and_stored_only_if_there_are_some(path):
    header, weights = read_weights(VALID)
    path.write_bytes(encode(Version(header, weights)))
    assert "corrections" in opened(path)[0]["requires"]
    path.write_bytes(encode(Version(header, weights._replace(corrections=EMPTY))))
    assert "corrections" not in opened(path)[0]["requires"]
    assert "corrections" not in opened(path)[1]


def test_what_is_unknown_and_not_required_is_ignored(path):
    header, tensors = opened(VALID)
    for part in (header, header["spec"], header["spec"]["fields"]["price"]):
        part["novel"] = 1
    save(path, header, tensors | {"novel": np.ones(3, np.float16)})
    wanted = Scorer.load(VALID).predict_batch(EVENTS).tolist()
    assert Scorer.load(path).predict_batch(EVENTS).tolist() == wanted


def test_what_is_unknown_and_required_is_refused_by_name(path):
    header, tensors = opened(VALID)
    header["spec"]["fields"]["price"]["kind"] = "novel"
    save(path, header | {"requires": ["novel"]}, tensors | {"linear": np.ones(1, np.int8)})
    with pytest.raises(StreamFtrlError, match='these weights need "novel", which this release'):
        Scorer.load(path)


def test_a_newer_format_is_refused_by_its_number(path):
    header, tensors = opened(VALID)
    save(path, header | {"format": 4}, tensors)
    with pytest.raises(NewerFormatError, match="weights in format 4"):
        Scorer.load(path)


def test_no_damaged_byte_changes_a_prediction_unnoticed(path):
    header, tensors = opened(VALID)
    save(path, header, tensors | {"novel": np.ones(3, np.float16)})
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            version = read_weights(path)
        except DamagedError:
            continue
        assert at < 8 + int.from_bytes(data[:8], "little")
        assert encode(version) == encode(read_weights(VALID))


@pytest.mark.parametrize(
    "old", sorted(GOLDEN.glob("weights-[12]*.safetensors")), ids=lambda p: p.stem
)
def test_an_old_file_is_written_again_as_format_3_with_all_that_it_held(path, old):
    path.write_bytes(encode(read_weights(old)))
    (before, old_tensors), (after, tensors) = opened(old), opened(path)
    assert after["format"] == 3
    assert after["spec"]["id"] == before.get("id", [before["spec"]["id"]])
    assert after["spec"]["each"] == before.get("each")
    assert read_weights(path).header == read_weights(old).header
    for name in old_tensors.keys() - {"crc32"}:
        assert np.array_equal(tensors[name], old_tensors[name])


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors | {"linear": tensors["linear"].view(np.int32)},
        lambda tensors: tensors | {"linear_keys": tensors["linear_keys"].view(np.float64)},
        lambda tensors: tensors | {"linear": tensors["linear"][1:]},
        lambda tensors: tensors | {"factors": tensors["factors"].ravel()},
        lambda tensors: {name: each for name, each in tensors.items() if name != "bias"},
    ],
    ids=["type of weights", "type of keys", "too few weights", "flat factors", "no bias"],
)
def test_wrong_tensors_are_refused_though_their_checksum_is_right(path, change):
    header, tensors = opened(VALID)
    save(path, header, change(tensors))
    with pytest.raises(DamagedError, match=r"Cannot read .*not that of stream-ftrl's weights"):
        read_weights(path)


@pytest.mark.parametrize(
    "data",
    [b"", b"slot,click\n1,0\n", safetensors.numpy.save({"embedding": np.ones(3)})],
    ids=["empty", "a table", "another program's"],
)
def test_a_foreign_file_is_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(DamagedError, match=r"Cannot read .*not that of stream-ftrl's weights"):
        read_weights(path)


@pytest.mark.parametrize("encoding", ["float32", "q2.13"])
def test_a_file_that_is_cut_short_anywhere_is_refused(encoding):
    data = np.fromfile(GOLDEN / f"weights-3-{encoding}.safetensors", np.uint8)
    for size in range(len(data)):
        with pytest.raises(DamagedError):
            decode(data[:size])
