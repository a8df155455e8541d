"""One version of the weights as a safetensors file, on disk or cut up in the weights topic."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import safetensors.numpy

from stream_ftrl.batches import Bytes, State
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.weights import Encoding
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.model.model import Model
from stream_ftrl.store.formats import refuse_newer, views
from stream_ftrl.weights import fixed_point
from stream_ftrl.weights.rows import Rows, SortedWeights, is_finite, rounded

FORMAT = 2
"""The newest that can be read. A model is written in the first that can express its features."""
_HEADER_KEY = "stream_ftrl.weights"
_CHECKED = ("bias", "linear_keys", "linear", "factor_keys", "factors")


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    version: int
    """0 for weights that were written to a file and never published."""
    parent: int | None = None
    """The version that a delta changes. None in a full version."""
    published_at: int
    clock: int | None
    """The event time that learning had reached."""
    examples: int
    encoding: Encoding
    spec: dict[str, Any]
    each: str | None = None
    """The path of a slate's array. A scorer that ignores it can still score one item at a time."""
    id: tuple[str, ...] = ()
    """The paths of the id's parts."""

    @classmethod
    def of(
        cls, settings: Settings, version: int, clock: int | None, examples: int, now: int
    ) -> Self:
        spec, events = FeatureSpec.of(settings), settings.impressions
        return cls(
            format=spec.format,
            version=version,
            published_at=now,
            clock=clock,
            examples=examples,
            encoding=settings.weights.encoding,
            spec=spec.model_dump(mode="json"),
            each=events.each,
            id=events.id_parts,
        )


class Version(NamedTuple):
    header: Header
    weights: SortedWeights


def encode(version: Version) -> bytes:
    """For q2.13 the weights must have been `rounded`, which makes storing them exact."""
    header, weights = version
    tensors: State = {
        "bias": np.array([weights.bias], np.float32),
        "linear_keys": weights.linear.keys,
        "linear": weights.linear.values.ravel(),
        "factor_keys": weights.factors.keys,
        "factors": weights.factors.values,
    }
    if header.encoding == "q2.13":
        for name in ("linear", "factors"):
            tensors[name] = (tensors[name] / fixed_point.STEP).astype(np.int16)
    text = msgspec.json.encode(header).decode()
    tensors["crc32"] = np.array([_checksum(text, tensors)], np.uint32)
    return safetensors.numpy.save(tensors, {_HEADER_KEY: text})


def decode(data: Bytes) -> Version:
    try:
        metadata, tensors = views(data)
        text = metadata[_HEADER_KEY]
        refuse_newer(text, FORMAT, "weights")
        if _checksum(text, tensors) != tensors["crc32"][0]:
            raise DamagedError("the checksum does not match")
        header = msgspec.json.decode(text, type=Header)
    except (ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
        raise DamagedError("the layout is not that of stream-ftrl's weights") from error
    linear, factors = tensors["linear"].reshape(-1, 1), tensors["factors"]
    if header.encoding == "q2.13":
        linear, factors = fixed_point.decode(linear), fixed_point.decode(factors)
    weights = SortedWeights(
        float(tensors["bias"][0]),
        Rows(tensors["linear_keys"], linear),
        Rows(tensors["factor_keys"], factors),
    )
    return Version(header, weights)


def _checksum(header: str, tensors: State) -> int:
    crc = zlib.crc32(header.encode())
    for name in _CHECKED:
        crc = zlib.crc32(tensors[name].ravel().data, crc)
    return crc


def write_weights(
    path: Path, model: Model, settings: Settings, clock: int | None, now: int
) -> None:
    """Write a file that `Scorer.load` reads."""
    weights = model.weights()
    if not is_finite(weights):
        raise StreamFtrlError(f"Some weights are not finite, so {path} was not written.")
    rows = SortedWeights.of(weights)
    header = Header.of(settings, 0, clock, model.stats().examples, now)
    data = encode(Version(header, rounded(rows)[0] if header.encoding == "q2.13" else rows))
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StreamFtrlError(f"Cannot write {path}: {error.strerror}.") from error


def read_weights(path: Path) -> Version:
    try:
        version = decode(np.frombuffer(bytearray(path.read_bytes()), np.uint8))
    except OSError as error:
        raise StreamFtrlError(f"Cannot read {path}: {error.strerror}.") from error
    except DamagedError as error:
        raise DamagedError(f"Cannot read {path}: {error}.") from error
    if version.header.parent is not None:
        raise StreamFtrlError(f"{path} holds a delta, and only a full version can be loaded.")
    return version
