"""What the stored formats share: a version number, and arrays in the safetensors layout.

The safetensors library copies every array, under the GIL. That would double a checkpoint's memory
and stall an ad server's threads, so large arrays are laid out, and found again, in place.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from stream_ftrl.batches import Bytes, State
from stream_ftrl.errors import NewerFormatError

_DTYPES = {
    "BOOL": np.dtype(np.bool_),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "uif" for size in (4, 8)
    },
    "I16": np.dtype("<i2"),
    "U8": np.dtype("u1"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class _Stamp(msgspec.Struct):
    format: int


def refuse_newer(document: bytes | str, known: int, what: str) -> None:
    """Look at a JSON document's format number before anything else in it."""
    found = msgspec.json.decode(document, type=_Stamp).format
    if found > known:
        raise NewerFormatError(what, found, known)


def pieces(arrays: State, metadata: dict[str, str] | None = None) -> Iterator[memoryview]:
    """A safetensors file, piece by piece. Wider types come first, which keeps all aligned."""
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    layout: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    size = 0
    for name, array in ordered:
        span = [size, size := size + array.nbytes]
        layout[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
    header = msgspec.json.encode(layout)
    header += b" " * (-len(header) % 8)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for _, array in ordered:
        yield array.ravel().view(np.uint8).data


def views(data: Bytes) -> tuple[dict[str, str], State]:
    """A safetensors file's metadata, and its arrays as views of `data`."""
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    layout = msgspec.json.decode(data[8 : min(body, len(data))].data, type=dict[str, Any])
    metadata, arrays = layout.pop("__metadata__", {}), {}
    for name, tensor in layout.items():
        shape, start = tensor["shape"], body + tensor["data_offsets"][0]
        flat = np.frombuffer(data.data, _DTYPES[tensor["dtype"]], math.prod(shape), start)
        arrays[name] = flat.reshape(shape)
    return metadata, arrays
