"""What the stored formats share: a version number, and arrays in the safetensors layout.

A safetensors file is 8 bytes that give the header's length, the header, and then the body. The
header is JSON, with each tensor's type, shape and range of the body, and optional text metadata.

The safetensors library copies every array, under the GIL. That would double a checkpoint's memory
and stall an ad server's threads, so this module lays arrays out, and finds them again, in place.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from stream_ftrl.batches import Bytes, State
from stream_ftrl.errors import DamagedError, NewerFormatError

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "U8": np.dtype("u1"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_ALIGNMENT = 8  # bytes, of the widest type

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _Stamp(msgspec.Struct):
    format: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class Tensor(NamedTuple):
    """A stored array, still as bytes, since a later release may add one of a type unknown here."""

    name: str
    code: str
    """Its type, such as `F32`."""
    shape: tuple[int, ...]
    data: Bytes

    def array(self, expected: DTypeLike | None = None) -> NDArray[Any]:
        """Return it as a view. Raises `DamagedError` if its type or its shape is wrong."""
        dtype = _DTYPES.get(self.code)
        if dtype is None or (expected is not None and dtype != expected):
            raise DamagedError(f"the tensor {self.name} has the wrong type, {self.code}")
        try:
            return self.data.view(dtype).reshape(self.shape)
        except ValueError:
            raise DamagedError(f"the tensor {self.name} does not fit its shape") from None


def refuse_newer(document: bytes | str, known: int, what: str) -> None:
    """Raise `NewerFormatError` if a JSON document's `format` is above `known`.

    It reads nothing else, since the rest of a newer document may have any shape.
    """
    found = msgspec.json.decode(document, type=_Stamp).format
    if found > known:
        raise NewerFormatError(what, found, known)


def pieces(arrays: State, metadata: dict[str, str] | None = None) -> Iterator[memoryview]:
    """Yield a safetensors file, piece by piece. Wider types come first, which keeps all aligned."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    entries: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    start = 0
    for name in names:
        array = arrays[name]
        end = start + array.nbytes
        entries[name] = _HeaderEntry(_CODES[array.dtype], array.shape, (start, end))
        start = end
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % _ALIGNMENT)
    yield memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for name in names:
        yield arrays[name].ravel().view(np.uint8).data


def parse(data: Bytes) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Return a safetensors file's metadata, and its tensors by name. Raises `DamagedError`."""
    header_end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    if header_end > len(data):
        raise DamagedError("the file ends inside its header")
    try:
        header = msgspec.json.decode(data[_LENGTH_BYTES:header_end].data, type=dict[str, Any])
        metadata = msgspec.convert(header.pop(_METADATA, {}), dict[str, str])
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError("the header is not that of a safetensors file") from error
    body = data[header_end:]
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        if not start <= end <= len(body):
            raise DamagedError(f"the tensor {name} does not lie within the file")
        tensors[name] = Tensor(name, entry.dtype, entry.shape, body[start:end])
    return metadata, tensors


def views(data: Bytes) -> tuple[dict[str, str], State]:
    """Return a safetensors file's metadata, and its arrays as views. Raises `DamagedError`."""
    metadata, tensors = parse(data)
    return metadata, {name: tensor.array() for name, tensor in tensors.items()}
