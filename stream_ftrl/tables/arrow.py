"""A query's result as columns, through Arrow's C stream interface, which needs no PyArrow."""

import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs

_NUMBERS = {b"c": "i1", b"i": "i4", b"l": "i8", b"L": "u8", b"g": "f8"}
_BOOLEAN, _TEXTS = b"b", (b"U", b"Z")  # texts with 64-bit offsets
_Release = CFUNCTYPE(None, c_void_p)


class StreamError(Exception):
    """The query failed after it had begun to give rows. The text is DuckDB's."""


class _Schema(Structure):
    pass


class _Array(Structure):
    pass


_Schema._fields_ = [
    *((name, c_char_p) for name in ("format", "name", "metadata")),
    *((name, c_int64) for name in ("flags", "n_children")),
    ("children", POINTER(POINTER(_Schema))),
    ("dictionary", c_void_p),
    ("release", _Release),
    ("private_data", c_void_p),
]
_Array._fields_ = [
    *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(_Array))),
    ("dictionary", c_void_p),
    ("release", _Release),
    ("private_data", c_void_p),
]


class _Stream(Structure):
    _fields_ = (
        ("get_schema", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
    )


_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def column_batches(result: Any, most_rows: int) -> Iterator[list[Any]]:
    """Numbers come as arrays and texts as `Blobs`. No column may hold NULL."""
    # `__arrow_c_stream__` does this with 131,072 rows, which can take hundreds of megabytes.
    capsule = result._submit("stream", most_rows).arrow_capsule()  # it owns the stream
    stream = _Stream.from_address(_pointer_in(capsule, b"arrow_array_stream"))
    schema = _fetched(stream, stream.get_schema, _Schema())
    formats = [schema.children[n].contents.format for n in range(schema.n_children)]
    schema.release(byref(schema))
    while (batch := _fetched(stream, stream.get_next, _Array())).release:
        try:
            columns = [(batch.children[n].contents, form) for n, form in enumerate(formats)]
            for first in range(0, batch.length, most_rows):
                rows = range(first, min(first + most_rows, batch.length))
                yield [_copied(column, form, rows) for column, form in columns]
        finally:
            batch.release(byref(batch))


def _fetched(stream: _Stream, get: Any, out: Any) -> Any:
    if get(byref(stream), byref(out)):
        raise StreamError(stream.get_last_error(byref(stream)).decode(errors="replace"))
    return out


def _copied(column: _Array, form: bytes, rows: range) -> Any:
    def buffer(number: int, kind: str, first: int, stop: int) -> Any:
        width = np.dtype(kind).itemsize
        address = (column.buffers[number] or 0) + first * width
        return np.frombuffer(ctypes.string_at(address, (stop - first) * width), kind)

    if column.null_count:
        raise ValueError("a column of the query holds NULL")
    first, stop = column.offset + rows.start, column.offset + rows.stop
    if form == _BOOLEAN:
        bits = np.unpackbits(buffer(1, "u1", first // 8, (stop + 7) // 8), bitorder="little")
        return bits[first % 8 :][: len(rows)].view(np.bool_)
    if form in _TEXTS:
        places = buffer(1, "i8", first, stop + 1)
        data = buffer(2, "u1", int(places[0]), int(places[-1]))
        return Blobs(data, places[:-1] - places[0], places[1:] - places[0])
    return buffer(1, _NUMBERS[form], first, stop).copy()  # kernels are compiled for writable ones
