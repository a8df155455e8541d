"""The safetensors layout, against the library."""

import json

import numpy as np
import pytest
import safetensors.numpy

from stream_ftrl.errors import DamagedError
from stream_ftrl.snapshots.tensors import parse, pieces, views

ARRAYS = {
    kind: np.arange(6).reshape(2, 3).astype(kind)
    for kind in ("bool", "u1", "i2", "u4", "i4", "f4", "u8", "i8", "f8")
} | {"scalar": np.array(1.5), "no rows": np.empty((0, 4), "f4"), "no columns": np.empty((4, 0))}


def described(arrays):
    return {name: (array.dtype, array.shape, array.tolist()) for name, array in arrays.items()}


def file_of(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return np.frombuffer(len(text).to_bytes(8, "little") + text + bytes(8), np.uint8)


def one_tensor(**changes):
    return {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}


def test_the_library_reads_what_is_written_here():
    assert described(safetensors.numpy.load(b"".join(pieces(ARRAYS)))) == described(ARRAYS)


def test_what_the_library_writes_is_read_in_place():
    data = np.frombuffer(safetensors.numpy.save(ARRAYS, {"note": "text"}), np.uint8)
    metadata, arrays = views(data)
    assert metadata == {"note": "text"}
    assert described(arrays) == described(ARRAYS)
    assert all(np.shares_memory(array, data) for array in arrays.values() if array.size)


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        (b"{", "not that of a safetensors file"),
        (b'{"\xff": 1}', "not that of a safetensors file"),
        pytest.param(b'{"a":' + b"[" * 100_000, "not that of a safetensors file", id="deep"),
        ([], "not that of a safetensors file"),
        ({"a": 1}, "not that of a safetensors file"),
        ({"a": {"dtype": "F32"}}, "not that of a safetensors file"),
        ({"__metadata__": {"note": 1}}, "not that of a safetensors file"),
        (one_tensor(shape=[-1]), "not that of a safetensors file"),
        (one_tensor(data_offsets=[-8, 8]), "not that of a safetensors file"),
        (one_tensor(data_offsets=[0]), "not that of a safetensors file"),
        (one_tensor(data_offsets=[8, 0]), "a does not lie within the file"),
        (one_tensor(data_offsets=[4, 12]), "a does not lie within the file"),
        (one_tensor(data_offsets=[0, 7]), "a does not fit its shape"),
        (one_tensor(shape=[3]), "a does not fit its shape"),
        (one_tensor(shape=[2**62, 2**62]), "a does not fit its shape"),
        (one_tensor(dtype="F16"), "a has the wrong type, F16"),
    ],
)
def test_a_malformed_file_is_refused_with_the_reason(header, reason):
    with pytest.raises(DamagedError, match=reason):
        views(file_of(header))


def test_a_file_that_is_cut_short_anywhere_is_refused():
    data = file_of(one_tensor())
    assert views(data)[1]["a"].tolist() == [0, 0]
    for size in range(len(data)):
        with pytest.raises(DamagedError, match=r"ends inside its header|does not lie within"):
            views(data[:size])


def test_a_tensor_of_an_unknown_type_still_has_its_bytes():
    _, tensors = parse(file_of(one_tensor(dtype="BF16", shape=[4])))
    assert tensors["a"].data.tobytes() == bytes(8)
