"""One version of the weights as a safetensors file, on disk or cut up in the weights topic."""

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
from stream_ftrl.snapshots.tensors import pieces, refuse_newer
from stream_ftrl.snapshots.weights import sorted_weights
from stream_ftrl.snapshots.weights.rows import EMPTY, Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights, is_finite, rounded

# MERGED: What a version of the weights says about itself, and what a reader needs to compute it.

FORMAT = 3
_KINDS = ("category", "number", "dot", "list", "cross")
_OPTIONS = ("buckets", "separator", "linear_only")
_OTHERS = ("log", "array_paths", "slates", "first_places", "q2.13", "overflow", "corrections")
_KNOWN = (*_KINDS, *_OPTIONS, *_OTHERS, "resolutions")


class UnknownRequirementError(StreamFtrlError):
    """The weights are whole, but a later release wrote them."""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    """0 for weights that were written to a file and never published."""
    parent: int | None = None
    """The version that a delta changes. None in a full version."""
    published_at: int
    clock: int | None
    """The event time that learning had reached."""
    examples: int
    encoding: Encoding
    spec: FeatureSpec
    first_places: dict[str, int] = {}
    """By a position's name, the key that it gets in an event that lacks it."""
    learnt_fields: tuple[int, ...] = ()
    """With `"*"`, the ids of the model's fields. Empty if they are not known."""
    spreads: dict[str, float] = {}
    """By an explored field's name, the standard deviation of a value that has no evidence."""

    @classmethod
    def of(
        cls, settings: Settings, version: int, clock: int | None, examples: int, now: int
    ) -> Self:
        return cls(
            version=version,
            published_at=now,
            clock=clock,
            examples=examples,
            encoding=settings.weights.encoding,
            spec=FeatureSpec.of(settings),
        )

    def describing(self, weights: Weights) -> Self:
        """With what was found in the data."""
        places, fields = dict(weights.first_places), tuple(sorted(weights.fields))
        return msgspec.structs.replace(
            self, first_places=places, learnt_fields=fields, spreads=dict(weights.spreads)
        )

    def is_position(self, name: str) -> bool:
        return name in self.first_places or name.endswith(POSITION)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        """Unknown keys are ignored, since whatever changes a prediction is in `requires`."""
        if unknown := [name for name in stored["requires"] if name not in _KNOWN]:
            names = msgspec.json.encode(unknown).decode()[1:-1]
            raise UnknownRequirementError(
                f"these weights need {names}, which this release cannot compute. "
                "Upgrade stream-ftrl."
            )
        fields = stored_fields(stored["spec"]["fields"])
        spec = FeatureSpec.model_validate(stored["spec"] | {"fields": fields}, extra="ignore")
        places = {name: int(key, 16) for name, key in stored.get("first_places", {}).items()}
        return msgspec.convert(stored | {"spec": spec, "first_places": places}, cls)

    def text(self, has_corrections: bool, has_overflow: bool) -> bytes:
        fields = {name: _options(field) for name, field in self.spec.fields.items()}
        spec = self.spec.model_dump(exclude={"fields"}) | {"fields": fields}
        stamp = {"format": FORMAT, "requires": self._requires(has_corrections, has_overflow)}
        # As text, since many readers of JSON round 64 bits.
        places = {name: f"{key:016x}" for name, key in self.first_places.items()}
        own = msgspec.structs.asdict(self) | {"spec": spec, "first_places": places}
        kept = {name: value for name, value in own.items() if value not in ({}, ())}
        return msgspec.json.encode(stamp | kept)

    def _requires(self, has_corrections: bool, has_overflow: bool) -> list[str]:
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
            "q2.13": self.encoding == "q2.13",
            "overflow": has_overflow,
            "corrections": has_corrections,
        }
        return sorted(name for name, used in uses.items() if used)


def _options(field: FeatureSettings) -> dict[str, Any]:
    """The kind and the transform are spelt out, so that a file does not hang on their defaults."""
    always: dict[str, str] = {"kind": field.kind}
    if field.kind in NUMERIC:
        always["transform"] = "none" if field.buckets else field.transform
    return always | field.model_dump(exclude_defaults=True)


# MERGED: Weights of formats 1 and 2, which have the tensors of format 3 but no corrections.

OLD_CHECKED = ("bias", "linear_keys", "linear", "factor_keys", "factors")
"""Their checksum covers the bytes of these, in this order, and no names."""


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """The spec had only the id's last part. `each` and all the parts stood beside it, if at all."""
    spec = header["spec"]
    events = {"id": header.get("id") or [spec["id"]], "each": header.get("each")}
    return header | {"requires": [], "spec": spec | events}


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
    clipped = values.clip(sorted_weights.LOWEST, sorted_weights.HIGHEST)
    clipped /= sorted_weights.STEP
    stored: State = {name: clipped.astype(np.int16)}
    if len(rows := np.unique(sorted_weights.overflows(values).nonzero()[0])):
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
        values = (
            sorted_weights.decode_fixed_point(raw.view(np.int16)) if fixed else raw.view(np.float32)
        )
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
