"""Python's values as the JSON of a live event, for dicts and for columns of objects alike.

msgspec writes the JSON. It has forms of its own for some values, and asks no hook about them:
bytes become base64, a Decimal becomes text, and a set keeps an order that differs from one process
to the next. So a value that holds any such thing is converted first, member by member.
"""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import MappingProxyType
from typing import Any, TypeAlias
from uuid import UUID

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kernels import kernel
from stream_ftrl.sources.schemas.values import COMMA, put, write_float

BytesForms: TypeAlias = Mapping[str, Callable[[bytes], str]]
"""By a field's name: how to write its bytes, if not as their canonical text."""

_CANONICAL: BytesForms = MappingProxyType({})
_DEEPEST = 250
_CHECKED_AT_ONCE = 64  # the check copies them, and a large copy sets off the garbage collector
_LONGEST_FLOAT32 = 24  # bytes, with its comma
_NEEDS_NO_CHECK = frozenset({float, bool, type(None), datetime, date, UUID})
_NUMPY_TYPES = np.ndarray, np.float64, np.float32, np.int64, np.int32, np.bool_, np.str_
# The encoder writes these as a live event has them, by itself or through its hook.
_LEFT_TO_ENCODER = *_NUMPY_TYPES, datetime, date, UUID


class NoJsonError(StreamFtrlError):
    """The text names the member and its type."""


def is_frame(value: object) -> bool:
    """Return whether it is a table of pandas, Polars or Arrow, none of which need be loaded."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def to_json(value: Any, forms: BytesForms = _CANONICAL) -> bytes:
    with suppress(TypeError, ValueError, RecursionError):
        if _is_plain(value):
            return _ENCODER.encode(value)
    return _ENCODER.encode(_converted(value, "", 0, forms))


def to_blobs(values: list[Any], forms: BytesForms = _CANONICAL) -> Blobs | None:
    """Return the JSON of each value, written in one call, or None if some value has none."""
    try:
        data = np.frombuffer(to_lines(values, forms), np.uint8)
    except NoJsonError:
        return None
    (ends,) = (data == ord("\n")).nonzero()
    starts = np.zeros(len(ends), np.int64)
    starts[1:] = ends[:-1] + 1
    return Blobs(data, starts, ends)


def to_lines(values: list[Any], forms: BytesForms = _CANONICAL) -> bytes:
    with suppress(TypeError, ValueError, RecursionError):
        starts = range(0, len(values), _CHECKED_AT_ONCE)
        if all(_is_plain(values[start : start + _CHECKED_AT_ONCE]) for start in starts):
            return _ENCODER.encode_lines(values)
    return _ENCODER.encode_lines([_converted(value, "", 0, forms) for value in values])


def _is_plain(value: Any) -> bool:
    """Tell whether msgspec would change nothing in a value. It raises on a type that it lacks."""
    held = [value]  # in a list, an array or a NaN equals itself
    return bool(msgspec.to_builtins(held, builtin_types=_LEFT_TO_ENCODER, str_keys=True) == held)


def _converted(value: Any, path: str, depth: int, forms: BytesForms) -> Any:
    """Return a value in the types that the encoder writes as they are, or name what has no JSON."""
    kind = type(value)
    if kind in _NEEDS_NO_CHECK or (kind is str and value.isascii()):
        return value
    if kind is int:  # Python refuses to print an integer of thousands of digits
        return value if value.bit_length() <= 64 else msgspec.Raw(str(Decimal(value)).encode())
    if depth > _DEEPEST:
        raise NoJsonError("it is nested too deeply")
    if isinstance(value, dict):
        prefix = f"{path}." if path else ""
        named = {}
        for key, each in value.items():
            name = key if type(key) is str and key.isascii() else _key(key, path)
            named[name] = _converted(each, prefix + name, depth + 1, forms)
        return named
    if isinstance(value, list | tuple):
        return [_converted(each, path, depth + 1, forms) for each in value]
    if isinstance(value, bytes | bytearray | memoryview):
        for name in forms.keys() & path.split("."):  # a map's name is not the last
            return forms[name](bytes(value))
    try:
        simpler = _simpler(value)
    except UnicodeError:
        raise NoJsonError(f"the text{_within(path)} is not valid Unicode") from None
    except TypeError:
        raise NoJsonError(f"the {kind.__name__}{_within(path)} has no form in JSON") from None
    if type(simpler) is msgspec.Raw:
        return simpler
    return _converted(simpler, path, depth + 1, forms)


def _within(path: str) -> str:
    return f" in {path!r}" if path else ""


def _key(key: Any, path: str) -> str:
    text = _ENCODER.encode(_converted(key, path, 0, _CANONICAL))
    return msgspec.json.decode(text, type=str) if text.startswith(b'"') else text.decode()


def _simpler(value: Any) -> Any:
    """Return a value one step nearer to JSON's own types, or its finished JSON."""
    if isinstance(value, str):  # a subclass, or text that may not be valid Unicode
        return msgspec.Raw(_ENCODER.encode(str.__str__(value)))
    if isinstance(value, np.generic | np.ndarray):
        return _from_numpy(value)
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return str(value, "utf-8")
        except UnicodeDecodeError:
            return b64encode(value).decode()
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas need not be installed
        return None
    if isinstance(value, Decimal):
        return msgspec.Raw(str(value).encode()) if value.is_finite() else None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if is_dataclass(type(value)):
        names = getattr(value, "__dict__", None) or [field.name for field in fields(value)]
        return {name: getattr(value, name) for name in names if not name.startswith("_")}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=to_json)
    if isinstance(value, Sequence):
        return list(value)
    if hasattr(type(value), "to_frame") and hasattr(value, "to_numpy"):  # a Series
        names, items = list(getattr(value, "index", ())), value.to_numpy()
        is_row = names and all(isinstance(name, str) for name in names)
        return dict(zip(names, items, strict=True)) if is_row else items
    if isinstance(value, msgspec.Struct):
        return dict(
            zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        )
    return msgspec.to_builtins(value)


def _from_numpy(value: Any) -> Any:
    kind, size = value.dtype.kind, value.dtype.itemsize
    if kind == "f" and size != 8:  # the shortest decimal that reads back, so 4.3 gains no digits
        if not value.ndim:
            return float(str(value[()]))
        if value.dtype != np.float32 or type(value) is not np.ndarray or value.ndim > 1:
            return list(value)
        return _float32_list(value)
    if kind in "mM" and np.datetime_data(value.dtype)[0] == "ns":  # or `tolist` gives integers
        value = value.astype(f"{kind}8[us]")
    if kind == "c":
        raise TypeError
    return value.tolist()


def _float32_list(vector: NDArray[np.float32]) -> msgspec.Raw:
    """Return the JSON of a vector. NumPy takes ten times as long to find the shortest decimals."""
    out = np.empty(_LONGEST_FLOAT32 * len(vector), np.uint8)
    size = _write_floats(np.frombuffer(vector.tobytes(), np.int32), out)
    return msgspec.Raw(b"[%b]" % out[:size].tobytes())


@kernel
def _write_floats(bits: NDArray[np.int32], out: Bytes) -> int:
    size = 0
    for at in range(len(bits)):
        if at:
            size = put(COMMA, out, size)
        size = write_float(np.int64(bits[at]), 4, out, size)  # type: ignore[arg-type]
    return size


def _numpy_hook(value: Any) -> Any:
    """Convert NumPy's numbers and text for the encoder. Other arrays may hold bytes or sets."""
    kind = type(value)
    if kind is np.int64:
        return int(value)
    if kind is np.float64:
        return float(value)
    if kind is np.float32:
        return float(str(value))
    if kind is np.str_:
        return str.__str__(value)
    if value.dtype.kind not in "biufU":
        raise TypeError
    return _from_numpy(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_numpy_hook)
