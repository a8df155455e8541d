"""One version of the weights as a safetensors file, on disk or cut up in the weights topic."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import Bytes, State, Weights
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.store.formats import pieces, refuse_newer
from stream_ftrl.weights import fixed_point
from stream_ftrl.weights.header import FORMAT, Header
from stream_ftrl.weights.old_formats import OLD_CHECKED, upgraded
from stream_ftrl.weights.rows import SortedWeights, is_finite, rounded
from stream_ftrl.weights.tables import EMPTY, Rows

_HEADER_KEY = "stream_ftrl.weights"
_OVERFLOW = "overflow_"


class Version(NamedTuple):
    header: Header
    weights: SortedWeights


def encode(version: Version) -> bytes:
    return b"".join(encoded_parts(version))


def encoded_parts(version: Version) -> list[memoryview]:
    """For q2.13 the weights must have been `rounded`, which makes storing them exact."""
    header, weights = version.header, version.weights.flat()
    tensors: State = {
        "bias": np.array([weights.bias], np.float32),
        "linear_keys": weights.linear.keys,
        "linear": weights.linear.values.ravel(),
        "factor_keys": weights.factors.keys,
        "factors": weights.factors.values,
    }
    if header.encoding == "q2.13":
        tensors |= _in_fixed_point("linear", "linear_keys", tensors)
        tensors |= _in_fixed_point("factors", "factor_keys", tensors)
    keys, corrections = weights.corrections
    if len(keys):
        tensors |= {"correction_keys": keys, "corrections": corrections.ravel()}
    if len(weights.evidence.keys):
        tensors["evidence_keys"] = weights.evidence.keys
        tensors["evidence"] = weights.evidence.values.ravel()
    has_overflow = any(name.startswith(_OVERFLOW) for name in tensors)
    text = header.text(has_corrections=len(keys) > 0, has_overflow=has_overflow).decode()
    tensors["crc32"] = np.array([_checksum(text, tensors)], np.uint32)
    return list(pieces(tensors, {_HEADER_KEY: text}))


def _in_fixed_point(name: str, keys_name: str, tensors: State) -> State:
    """A row with a weight that does not fit is stored again, in float32."""
    values = tensors[name]
    clipped = values.clip(fixed_point.LOWEST, fixed_point.HIGHEST)
    clipped /= fixed_point.STEP
    stored: State = {name: clipped.astype(np.int16)}
    if len(rows := np.unique(fixed_point.overflows(values).nonzero()[0])):
        stored |= {_OVERFLOW + each: tensors[each][rows] for each in (keys_name, name)}
    return stored


def decode(data: Bytes) -> Version:
    try:
        return _decode(data)
    except (ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
        raise DamagedError("the layout is not that of stream-ftrl's weights") from error


def _decode(data: Bytes) -> Version:
    """Tensors are views of `data`, and plain bytes at first, since some may be of unknown types."""
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    layout = msgspec.json.decode(data[8:body].data, type=dict[str, Any])
    text = layout.pop("__metadata__")[_HEADER_KEY]
    refuse_newer(text, FORMAT, "weights")
    stored = msgspec.json.decode(text)
    tensors = {name: data[body:][slice(*each["data_offsets"])] for name, each in layout.items()}
    old = stored["format"] < FORMAT
    if tensors.pop("crc32").view(np.uint32)[0] != _checksum(text, tensors, old):
        raise DamagedError("the checksum does not match")
    header = Header.parse(upgraded(stored) if old else stored)

    def rows(keys_name: str, name: str, width: int, fixed: bool) -> Rows:
        keys, raw = tensors[keys_name].view(np.uint64), tensors[name]
        values = fixed_point.decode(raw.view(np.int16)) if fixed else raw.view(np.float32)
        values = values.reshape(len(keys), width)
        if fixed and _OVERFLOW + name in tensors:
            exact = rows(_OVERFLOW + keys_name, _OVERFLOW + name, width, False)
            values[np.searchsorted(keys, exact.keys)] = exact.values
        return Rows(keys, values)

    fixed = header.encoding == "q2.13"
    weights = SortedWeights(
        float(tensors["bias"].view(np.float32)[0]),
        rows("linear_keys", "linear", 1, fixed),
        rows("factor_keys", "factors", layout["factors"]["shape"][1], fixed),
        rows("correction_keys", "corrections", 1, False) if "corrections" in tensors else EMPTY,
        rows("evidence_keys", "evidence", 1, False) if "evidence" in tensors else EMPTY,
    )
    return Version(header, weights)


def _checksum(header: str, tensors: State, old: bool = False) -> int:
    crc = zlib.crc32(header.encode())
    for name in OLD_CHECKED if old else sorted(tensors):
        crc = zlib.crc32(tensors[name].ravel().data, crc if old else zlib.crc32(name.encode(), crc))
    return crc


def write_weights(path: Path, header: Header, weights: Weights) -> None:
    """Write a file that `Scorer.load` reads."""
    if not is_finite(weights):
        raise StreamFtrlError(f"Some weights are not finite, so {path} was not written.")
    header, rows = header.describing(weights), SortedWeights.of(weights)
    data = encode(Version(header, rounded(rows) if header.encoding == "q2.13" else rows))
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StreamFtrlError(f"Cannot write {path}: {error.strerror}.") from error


def read_weights(path: Path) -> Version:
    try:
        version = decode(np.frombuffer(path.read_bytes(), np.uint8))
    except OSError as error:
        raise StreamFtrlError(f"Cannot read {path}: {error.strerror}.") from error
    except DamagedError as error:
        raise DamagedError(f"Cannot read {path}: {error}.") from error
    if version.header.parent is not None:
        raise StreamFtrlError(f"{path} holds a delta, and only a full version can be loaded.")
    return version
