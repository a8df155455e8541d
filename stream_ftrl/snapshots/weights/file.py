"""One version of the weights as a safetensors file, on disk or cut up in the weights topic.

The file has the weights as tensors, a checksum, and a `Header` in its metadata. The header says
what the version is, and how to turn an event into features. Its list `requires` names all that a
reader must implement, so an older reader refuses by name what it cannot compute, and ignores any
other addition. docs/formats.md specifies the file.

Formats 1 and 2 are still read. They have the tensors of format 3, but no corrections.
"""

import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import Bytes, State, Weights
from stream_ftrl.config.events import NUMERIC, POSITION, FeatureSettings, stored_fields
from stream_ftrl.config.settings import Encoding, Settings
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import array_in
from stream_ftrl.events.schema import Schema
from stream_ftrl.output_files import write_whole
from stream_ftrl.snapshots.tensors import Tensor, parse, pieces, refuse_newer
from stream_ftrl.snapshots.weights import sorted_weights
from stream_ftrl.snapshots.weights.rows import EMPTY, Rows
from stream_ftrl.snapshots.weights.sorted_weights import (
    NO_HISTORY,
    SortedWeights,
    is_finite,
    rounded,
)

FORMAT = 3
_HEADER_KEY = "stream_ftrl.weights"
_OVERFLOW = "overflow_"
"""Begins the names of the tensors with the rows that q2.13 cannot hold."""
_OLD_CHECKED = ("bias", "linear_keys", "linear", "factor_keys", "factors")
"""In formats 1 and 2, the checksum covers the bytes of these, in this order, and no names."""

# The names in `requires` that this release implements.
_KINDS = ("category", "number", "dot", "list", "cross")
_OPTIONS = ("buckets", "separator", "linear_only", "history")
_OTHERS = ("log", "array_paths", "slates", "first_places", "q2.13", "overflow", "corrections")
_KNOWN = (*_KINDS, *_OPTIONS, *_OTHERS, "resolutions", "schema")


class UnknownRequirementError(StreamFtrlError):
    """The weights are whole, but a later release wrote them."""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What a version of the weights says about itself, and what a reader needs to compute it."""

    version: int
    """0 for weights that were written to a file and never published."""
    parent: int | None = None
    """The version that a delta changes. None in a full version."""
    published_at: int
    clock: int | None
    """The watermark: the event time that learning had reached."""
    examples: int
    encoding: Encoding
    spec: FeatureSpec
    first_places: dict[str, int] = {}
    """By a position's name, the key that it gets in an event that lacks it."""
    learnt_fields: tuple[int, ...] = ()
    """With `"*"`, the ids of the model's fields. Empty if they are not known."""
    spreads: dict[str, float] = {}
    """By an explored field's name, the standard deviation of a value that has not been seen."""
    schema: Schema = {}
    """Of the impressions, if they are Avro or Protobuf."""
    history_now: int | None = None
    """The second from which the idle times and the ages of its history are taken."""

    @classmethod
    def of(
        cls, settings: Settings, version: int, clock: int | None, examples: int, now: int
    ) -> Self:
        """Return the header of a full version. `describing` adds what only the model knows."""
        return cls(
            version=version,
            published_at=now,
            clock=clock,
            examples=examples,
            encoding=settings.weights.encoding,
            spec=FeatureSpec.of(settings),
        )

    def describing(self, weights: Weights) -> Self:
        """Return this header with what the model has found in the data."""
        return msgspec.structs.replace(
            self,
            first_places=dict(weights.first_places),
            learnt_fields=tuple(sorted(weights.fields)),
            spreads=dict(weights.spreads),
            schema=dict(weights.schema),
            history_now=weights.history.now if self.spec.with_history else None,
        )

    def is_position(self, name: str) -> bool:
        """Return whether a field says where on the page an item was shown."""
        return name in self.first_places or name.endswith(POSITION)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        """Return the header of decoded JSON. Raises `UnknownRequirementError`.

        Unknown keys are ignored, since whatever changes a prediction is in `requires`.
        """
        if unknown := [name for name in stored["requires"] if name not in _KNOWN]:
            names = msgspec.json.encode(unknown).decode()[1:-1]
            raise UnknownRequirementError(
                f"these weights need {names}, which this release cannot compute. "
                "Upgrade stream-ftrl."
            )
        fields = stored_fields(stored["spec"]["fields"])
        spec = FeatureSpec.model_validate(stored["spec"] | {"fields": fields}, extra="ignore")
        positions = {name: int(key, 16) for name, key in stored.get("first_places", {}).items()}
        return msgspec.convert(stored | {"spec": spec, "first_places": positions}, cls)

    def text(self, has_corrections: bool, has_overflow: bool) -> bytes:
        """Return the header as JSON. The arguments say which optional tensors the file has."""
        fields = {name: _options(field) for name, field in self.spec.fields.items()}
        spec = self.spec.model_dump(exclude={"fields"}) | {"fields": fields}
        stamp = {"format": FORMAT, "requires": self._requires(has_corrections, has_overflow)}
        # As text, since many readers of JSON round 64 bits.
        positions = {name: f"{key:016x}" for name, key in self.first_places.items()}
        own = msgspec.structs.asdict(self) | {"spec": spec, "first_places": positions}
        kept = {name: value for name, value in own.items() if value not in ({}, ())}
        if self.history_now is None:
            del kept["history_now"]
        return msgspec.json.encode(stamp | kept)

    def _requires(self, has_corrections: bool, has_overflow: bool) -> list[str]:
        """Return the names of all that a reader must implement to compute this version."""
        spec = self.spec
        fields = [field for field in spec.fields.values() if field.kind != "ignore"]
        read = spec.fields if ALL_OTHERS in spec.fields else spec.listed
        paths = [spec.path, *read, *(part for field in fields for part in field.of)]
        uses = {
            **{kind: any(field.kind == kind for field in fields) for kind in _KINDS},
            **{name: any(getattr(field, name) for field in fields) for name in _OPTIONS},
            "log": any(field.transform == "log" for field in fields),
            "resolutions": any(field.has_resolutions for field in fields),
            "array_paths": any(map(array_in, paths)),
            "slates": spec.each,
            "first_places": self.first_places,
            "schema": self.schema,
            "q2.13": self.encoding == "q2.13",
            "overflow": has_overflow,
            "corrections": has_corrections,
        }
        return sorted(name for name, used in uses.items() if used)


def _options(field: FeatureSettings) -> dict[str, Any]:
    """Return a field's options as they are stored: those that differ from their defaults.

    The kind and the transform are always stored, so that a file does not hang on their defaults.
    """
    always: dict[str, str] = {"kind": field.kind}
    if field.kind in NUMERIC:
        always["transform"] = "none" if field.buckets else field.transform
    return always | field.model_dump(exclude_defaults=True)


def _upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """Return a stored header of format 1 or 2 in the shape of format 3.

    Its spec had only the id's last part. `each` and all the parts stood beside it, if at all.
    """
    spec = header["spec"]
    events = {"id": header.get("id") or [spec["id"]], "each": header.get("each")}
    return header | {"requires": [], "spec": spec | events}


class Version(NamedTuple):
    """What a weights file holds. If the header names a parent, the weights are a delta."""

    header: Header
    weights: SortedWeights

    @classmethod
    def of(cls, header: Header, weights: Weights) -> Self:
        """Return a model's weights as a full version, rounded as the header says."""
        if not is_finite(weights):
            raise StreamFtrlError("some weights are not finite, so the model cannot be served.")
        rows = SortedWeights.of(weights)
        if header.encoding == "q2.13":
            rows = rounded(rows)
        return cls(header.describing(weights), rows)


def encode(version: Version) -> bytes:
    """Return a version's file, in one piece."""
    return b"".join(encoded_parts(version))


def encoded_parts(version: Version) -> list[memoryview]:
    """Return a version's file, in pieces that are views of the weights where they can be.

    For q2.13 the weights must have been `rounded`, which makes storing them exact.
    """
    header = version.header
    weights = version.weights.flat()
    tensors: State = {
        "bias": np.array([weights.bias], np.float32),
        "linear_keys": weights.linear.keys,
        "linear": weights.linear.values.ravel(),
        "factor_keys": weights.factors.keys,
        "factors": weights.factors.values,
    }
    if header.encoding == "q2.13":
        tensors |= _in_fixed_point("linear_keys", "linear", tensors)
        tensors |= _in_fixed_point("factor_keys", "factors", tensors)
    has_corrections = len(weights.corrections.keys) > 0
    if has_corrections:
        tensors["correction_keys"] = weights.corrections.keys
        tensors["corrections"] = weights.corrections.values.ravel()
    if len(weights.evidence.keys):
        tensors["evidence_keys"] = weights.evidence.keys
        tensors["evidence"] = weights.evidence.values.ravel()
    if len(weights.history.keys):
        tensors["history_keys"] = weights.history.keys
        tensors["history"] = weights.history.values
    has_overflow = any(name.startswith(_OVERFLOW) for name in tensors)
    text = header.text(has_corrections, has_overflow).decode()
    tensors["crc32"] = np.array([_checksum(text, tensors)], np.uint32)
    return list(pieces(tensors, {_HEADER_KEY: text}))


def _in_fixed_point(keys_name: str, name: str, tensors: State) -> State:
    """Return the tensor `name` in q2.13, and again in float32 any rows that do not fit."""
    values = tensors[name]
    clipped = values.clip(sorted_weights.LOWEST, sorted_weights.HIGHEST)
    clipped /= sorted_weights.STEP
    stored: State = {name: clipped.astype(np.int16)}
    rows = np.unique(sorted_weights.overflows(values).nonzero()[0])
    if len(rows):
        stored[_OVERFLOW + keys_name] = tensors[keys_name][rows]
        stored[_OVERFLOW + name] = values[rows]
    return stored


def decode(data: Bytes) -> Version:
    """Return the version that a file holds. Its keys and float32 weights are views of `data`.

    Raises `DamagedError`, or for a later release's file `NewerFormatError` or
    `UnknownRequirementError`.
    """
    try:
        metadata, tensors = parse(data)
        text = metadata[_HEADER_KEY]
        refuse_newer(text, FORMAT, "weights")
        stored = msgspec.json.decode(text)
        is_old = stored["format"] < FORMAT
        crc32 = tensors.pop("crc32").array(np.uint32).item()
        contents = {name: tensor.data for name, tensor in tensors.items()}
        if crc32 == _checksum(text, contents, is_old):
            header = Header.parse(_upgraded(stored) if is_old else stored)
            return Version(header, _weights_in(tensors, fixed_point=header.encoding == "q2.13"))
    except (DamagedError, ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
        raise DamagedError("the layout is not that of stream-ftrl's weights") from error
    raise DamagedError("the checksum does not match")


def _weights_in(tensors: dict[str, Tensor], fixed_point: bool) -> SortedWeights:
    """Return the weights among a file's tensors. Those with unknown names are ignored."""

    def exact_rows(keys_name: str, name: str, width: int = 1, kind: Any = np.float32) -> Rows:
        keys = tensors[keys_name].array(np.uint64)
        return Rows(keys, tensors[name].array(kind).reshape(len(keys), width))

    def fixed_point_rows(keys_name: str, name: str, width: int = 1) -> Rows:
        keys = tensors[keys_name].array(np.uint64)
        codes = tensors[name].array(np.int16).reshape(len(keys), width)
        values = sorted_weights.decode_fixed_point(codes)
        if _OVERFLOW + name in tensors:
            exact = exact_rows(_OVERFLOW + keys_name, _OVERFLOW + name, width)
            values[np.searchsorted(keys, exact.keys)] = exact.values
        return Rows(keys, values)

    def optional_rows(keys_name: str, name: str, absent: Rows = EMPTY) -> Rows:
        if name not in tensors:
            return absent
        return exact_rows(keys_name, name, absent.width, absent.values.dtype)

    rows = fixed_point_rows if fixed_point else exact_rows
    _, factor_count = tensors["factors"].shape
    return SortedWeights(
        bias=tensors["bias"].array(np.float32).item(),
        linear=rows("linear_keys", "linear"),
        factors=rows("factor_keys", "factors", factor_count),
        corrections=optional_rows("correction_keys", "corrections"),
        evidence=optional_rows("evidence_keys", "evidence"),
        history=optional_rows("history_keys", "history", NO_HISTORY),
    )


def _checksum(header: str, tensors: State, is_old: bool = False) -> int:
    """Return the CRC-32 of the header's text, and then of each tensor's name and bytes."""
    crc = zlib.crc32(header.encode())
    for name in _OLD_CHECKED if is_old else sorted(tensors):
        if not is_old:
            crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].ravel().data, crc)
    return crc


def write_weights(path: Path, header: Header, weights: Weights) -> None:
    """Write a file that `Scorer.load` reads."""
    write_version(path, Version.of(header, weights))


def write_version(path: Path, version: Version) -> None:
    """Write whole weights as a full version, even if the last of them came in a delta."""
    header = msgspec.structs.replace(version.header, parent=None)
    write_whole(path, encode(version._replace(header=header)))


def read_weights(path: Path) -> Version:
    """Return the full version in a file, or raise a `StreamFtrlError` that says why not."""
    try:
        version = decode(np.frombuffer(path.read_bytes(), np.uint8))
    except OSError as error:
        raise StreamFtrlError(f"Cannot read {path}: {error.strerror}.") from error
    except DamagedError as error:
        raise DamagedError(f"Cannot read {path}: {error}.") from error
    if version.header.parent is not None:
        raise StreamFtrlError(f"{path} holds a delta, and only a full version can be loaded.")
    return version
