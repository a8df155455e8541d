"""The small entries of a checkpoints log, in JSON: manifests, and the operator's requests.

A *manifest* completes a checkpoint: it says where the chunks are, and holds all that is not an
array. A *request* is how a command such as `snapshots pin` reaches the running trainer. The names
of these structs' fields are stored, so they cannot change.
"""

import zlib
from typing import Any, Literal, TypeAlias

import msgspec

from stream_ftrl.batches import Span
from stream_ftrl.metrics.outcomes import LabelHistory
from stream_ftrl.snapshots.tensors import refuse_newer

FORMAT = 4
REQUEST_FORMAT = 1

# What the log's keys begin with.
MANIFEST = b"manifest/"
CHUNK = b"chunk/"
REQUEST = b"request/"

Forgotten: TypeAlias = dict[str, list[int]]
"""The keys of forgotten features, by their field's name."""


def united(first: Forgotten, second: Forgotten) -> Forgotten:
    """Return the features that are forgotten in either."""
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in first | second}


class Change(msgspec.Struct, frozen=True):
    """Settings that differed at a restart, and from where the new ones applied."""

    clock: int | None
    """The watermark at the restart."""
    examples: int
    settings: dict[str, tuple[Any, Any]]
    """By a setting's name, its old value and its new one."""


class CheckpointInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint holds beside its arrays."""

    clock: int | None
    """The watermark: the event time that learning had reached."""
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
    """The later watermark that the model had reached, before `--from` took it back."""
    skips: list[Span] = []
    """The spans of event time that are not to be learnt."""
    forgotten: Forgotten = {}
    """Features that are out of the arrays, and are never learnt again."""
    forgotten_since: Forgotten = {}
    """Set on loading: features that were forgotten later, so the arrays may still hold them."""
    changes: list[Change] = []
    frozen: bool = False
    accepted_at: int | None = None
    """The version that was served at `snapshots accept`. The next is judged as a first one."""
    new_at: int | None = None
    """The version that was served when this model was new. Until the next, it must be no worse."""
    labels: LabelHistory = LabelHistory()
    refusal: str | None = None
    """The reason for which the gate last held a version back, unless one has passed since."""
    held_since: int | None = None
    """The watermark since which surprising labels have delayed the next version."""
    changed_at: int | None = None
    """The watermark at which the traffic changed. The gate does not judge by earlier examples."""
    leaks: tuple[int, ...] = ()
    """The ids of the fields that surely gave the label away at the gate's last look."""
    promoted: str | None = None
    """What `--promote` last named, so that a restart with the same flag does not repeat it."""
    abandoned: list[int] = []
    """The generations that rollbacks have gone back past."""
    requests_done: int = 0
    """The requests before this offset of the log have been applied."""
    refusals: dict[int, str] = {}
    """Why a recent request could not be applied, by its offset."""

    @property
    def learnt_until(self) -> int | None:
        """The highest watermark that the model has ever reached."""
        return latest(self.clock, self.rewound_from)

    @property
    def is_seed(self) -> bool:
        """Whether a replay or a fit wrote it. A live trainer has always looked for requests."""
        return self.requests_done == 0


def latest(*watermarks: int | None) -> int | None:
    """Return the highest of the watermarks that are known, or None."""
    return max((watermark for watermark in watermarks if watermark is not None), default=None)


class Chunks(msgspec.Struct, frozen=True):
    """A checkpoint's keys, `chunk/WRITER/GENERATION/INDEX`. No key is ever written twice."""

    writer: str
    """A random id, which tells these chunks from those of a writer that crashed."""
    generation: int
    """The checkpoint's number, from 1."""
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
    """The entry that completes a checkpoint. `offsets`, `size` and `crc32` are of its file."""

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
    """What an operator has asked the trainer to do."""

    action: Literal[
        "checkpoint", "pin", "freeze", "resume", "accept", "rollback", "unskip", "forget"
    ]
    """A checkpoint answers every request, so `checkpoint` asks for nothing more."""
    target: int = 0
    """The version to pin, or the generation to go back to."""
    skips: list[Span] = []
    format: int = REQUEST_FORMAT
    features: Forgotten = {}


class _Envelope(msgspec.Struct):
    """A manifest as it is stored, with its format and a checksum of its text."""

    format: int
    crc32: int
    manifest: msgspec.Raw


def manifest_key(generation: int) -> bytes:
    return b"%s%d" % (MANIFEST, generation)


def encode_manifest(manifest: CheckpointManifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Envelope(FORMAT, zlib.crc32(body), msgspec.Raw(body)))


def decode_manifest(value: bytes) -> CheckpointManifest | None:
    """Return the manifest, or None if it is damaged. Raises `NewerFormatError`."""
    try:
        refuse_newer(value, FORMAT, "a checkpoint")
        envelope = msgspec.json.decode(value, type=_Envelope)
        if zlib.crc32(envelope.manifest) == envelope.crc32:
            return msgspec.json.decode(envelope.manifest, type=CheckpointManifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    return None


def decode_request(value: bytes) -> Request | None:
    """Return the request, or None if this release does not understand it."""
    try:
        request = msgspec.json.decode(value, type=Request)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return request if request.format <= REQUEST_FORMAT else None
