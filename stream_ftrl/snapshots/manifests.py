"""The small entries of a checkpoints log: manifests, and the operator's requests."""

import zlib
from typing import Any, Literal, TypeAlias

import msgspec

from stream_ftrl.batches import Span
from stream_ftrl.snapshots.tensors import refuse_newer

FORMAT, REQUEST_FORMAT = 3, 1
MANIFEST, CHUNK, REQUEST = b"manifest/", b"chunk/", b"request/"

Forgotten: TypeAlias = dict[str, list[int]]
"""The keys of forgotten features, by their field's name."""


def united(first: Forgotten, second: Forgotten) -> Forgotten:
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in first | second}


class Change(msgspec.Struct, frozen=True):
    """Settings that differed at a restart, and from where the new ones applied."""

    clock: int | None
    examples: int
    settings: dict[str, tuple[Any, Any]]


class CheckpointInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint holds beside its arrays."""

    clock: int | None
    examples: int
    features: int
    settings: dict[str, Any]
    inputs: list[tuple[str, str | None]]
    """Name and id of each topic that was read. Empty if the input was files."""
    scales: dict[str, tuple[float, float]] = {}
    """Of each field's linear weights and factors, by its name."""
    half_lives: dict[str, float] = {}
    """In seconds, where they are learnt."""
    readings: dict[str, str] = {}
    """How each field was last read, those that are left out just now too."""
    rewound_from: int | None = None
    """A later time than `clock` that the model has learnt up to, before `--from` took it back."""
    skips: list[Span] = []
    forgotten: Forgotten = {}
    """They are out of the arrays, and are never learnt again."""
    forgotten_since: Forgotten = {}
    """Set on loading: they were forgotten later, so the arrays may still hold them."""
    changes: list[Change] = []
    frozen: bool = False
    accepted_at: int | None = None
    """The version that was served at `snapshots resume`. Until the next, the gate is to accept."""
    new_at: int | None = None
    """The version that was served when this model was new. Until the next, it must be no worse."""
    promoted: str | None = None
    """What `--promote` last named, so that a restart with the same flag does not repeat it."""
    requests_done: int = 0
    """The requests before this offset of the log have been applied."""
    refusals: dict[int, str] = {}
    """Why a recent request could not be applied, by its offset."""

    @property
    def learnt_until(self) -> int | None:
        return latest(self.clock, self.rewound_from)


def latest(*clocks: int | None) -> int | None:
    return max((clock for clock in clocks if clock is not None), default=None)


class Chunks(msgspec.Struct, frozen=True):
    """The keys `chunk/WRITER/GENERATION/INDEX`. No key is ever written twice."""

    writer: str
    generation: int
    count: int

    def key(self, index: int) -> bytes:
        return b"%s%s/%d/%d" % (CHUNK, self.writer.encode(), self.generation, index)

    def keys(self) -> list[bytes]:
        return [self.key(index) for index in range(self.count)]


class KeptCheckpoint(msgspec.Struct, frozen=True):
    """Where an earlier checkpoint's manifest is."""

    offset: int
    written_at: int
    chunks: Chunks
    replaced_by: str | None = None
    """What `--promote` named, if this was the last checkpoint before a promotion."""


class CheckpointManifest(msgspec.Struct, frozen=True, kw_only=True):
    written_at: int
    chunks: Chunks
    offsets: list[int]
    size: int
    crc32: int
    model_digest: str
    info: CheckpointInfo
    kept: list[KeptCheckpoint]
    """The earlier checkpoints that stay, so that listing them needs no scan of the log."""
    retired: list[Chunks]
    """Chunks that lost their manifest with this checkpoint, and go with the next."""

    @property
    def generation(self) -> int:
        return self.chunks.generation


class Request(msgspec.Struct, frozen=True):
    action: Literal["pin", "freeze", "resume", "rollback", "unskip", "forget"]
    target: int = 0
    """The version to pin, or the generation to go back to."""
    skips: list[Span] = []
    format: int = REQUEST_FORMAT
    features: Forgotten = {}


class _Envelope(msgspec.Struct):
    format: int
    crc32: int
    manifest: msgspec.Raw


def manifest_key(generation: int) -> bytes:
    return b"%s%d" % (MANIFEST, generation)


def encode_manifest(manifest: CheckpointManifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Envelope(FORMAT, zlib.crc32(body), msgspec.Raw(body)))


def decode_manifest(value: bytes) -> CheckpointManifest | None:
    """None if it is damaged."""
    try:
        refuse_newer(value, FORMAT, "a checkpoint")
        envelope = msgspec.json.decode(value, type=_Envelope)
        if zlib.crc32(envelope.manifest) == envelope.crc32:
            return msgspec.json.decode(envelope.manifest, type=CheckpointManifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    return None


def decode_request(value: bytes) -> Request | None:
    """None if this release does not understand it."""
    try:
        request = msgspec.json.decode(value, type=Request)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return request if request.format <= REQUEST_FORMAT else None
