"""Python's values as the JSON of a live event, for dicts and for columns of objects alike."""

from base64 import b64encode
from collections.abc import Mapping, Sequence, Set
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import orjson

from stream_ftrl.batches import Blobs

_LINE_END = orjson.Fragment(b"\n")
_DEEPEST = 250  # the encoder's own limit is just above


class NoJsonError(Exception):
    """The text names the member and its type."""


def to_json(value: Any) -> bytes:
    try:
        return _encode(value)
    except TypeError:
        return _encode(_spelled(value, "", 0))


def to_blobs(values: Sequence[Any]) -> Blobs | None:
    """All in one call, or None if some value needs `to_json`."""
    spaced = [_LINE_END] * (2 * len(values) + 1)
    spaced[1::2] = values
    try:
        data = np.frombuffer(_encode(spaced), np.uint8)
    except TypeError:
        return None
    (marks,) = (data == ord("\n")).nonzero()  # a comma stands on each inner side of one
    return Blobs(data, marks[:-1] + 2, marks[1:] - 1)


def _encode(value: Any) -> bytes:
    # Not msgspec, which writes bytes as base64 without asking.
    return orjson.dumps(value, _plain, orjson.OPT_UTC_Z)


def _plain(value: Any) -> Any:
    """One step towards what the encoder knows."""
    if isinstance(value, np.generic | np.ndarray):
        return _from_numpy(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas need not be installed
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return str(value, "utf-8")
        except UnicodeDecodeError:
            return b64encode(value).decode()
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value)) if value.is_finite() else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):  # its own order differs from one process to the next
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
        if value.dtype != np.float32 or type(value) is not np.ndarray:
            return list(value)
        vector = np.ascontiguousarray(value)
        return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
    if kind in "mM" and np.datetime_data(value.dtype)[0] == "ns":  # or `tolist` gives integers
        value = value.astype(f"{kind}8[us]")
    if kind == "c":
        raise TypeError
    return value.tolist()


def _spelled(value: Any, path: str, depth: int) -> Any:
    """The slow way, which takes any key and any integer, and finds the member at fault."""
    if depth > _DEEPEST:
        raise NoJsonError("it is nested too deeply")
    if isinstance(value, dict):
        named = {_key(key, path): each for key, each in value.items()}
        prefix = f"{path}." if path else ""
        return {name: _spelled(each, prefix + name, depth + 1) for name, each in named.items()}
    if isinstance(value, list | tuple):
        return [_spelled(each, path, depth + 1) for each in value]
    if type(value) is int:
        return orjson.Fragment(str(Decimal(value)))
    try:
        return orjson.Fragment(_encode(value))
    except TypeError:
        place = f" in {path!r}" if path else ""
    if isinstance(value, str):
        raise NoJsonError(f"the text{place} is not valid Unicode")
    try:
        plain = _plain(value)
    except TypeError:
        raise NoJsonError(f"the {type(value).__name__}{place} has no form in JSON") from None
    return _spelled(plain, path, depth + 1)


def _key(key: Any, path: str) -> str:
    text = _encode(_spelled(key, path, 0))
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()
