"""What schemas are turned into: a table of nodes that a kernel walks, and text that it copies.

Also what the Avro and Protobuf kernels have in common: their results, and a table of a record's map
keys. A map may give a key again, and then its last value counts. Blanks replace the earlier member.
"""

from typing import Any, TypeAlias

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.kernels import byte, copy_bytes, inline, mix64, subroutine
from stream_ftrl.sources.schemas.values import COMMA, QUOTE

Nodes: TypeAlias = Any
NODE = np.dtype(
    [(name, "i4") for name in ("text_start", "text_size", "target", "count", "number", "oneof")]
    + [(name, "u1") for name in ("kind", "wire", "closer", "after")]
    + [(name, "?") for name in ("repeated", "optional", "quoted", "closed", "flat")],
    align=True,
)
"""Avro uses a node's kind, text, target and count. The rest describes a Protobuf field."""
MAX_NESTING = 256  # a level of JSON can take three of Protobuf
RECORD_CAPACITY = 8 * MAX_RECORD_BYTES
"""The output that one record may need.
Its size is checked between values, and escapes make text six times longer."""
BATCH_BYTES = 16 * 2**20  # of JSON: the record that passes this is a batch's last
# A step gives the size of the output, or else a parse error, negated.
BROKEN, TOO_LARGE, TOO_DEEP = (
    -int(ParseError.UNDECODABLE),
    -int(ParseError.TOO_LARGE),
    -int(ParseError.TOO_DEEP),
)
NO_SCHEMA, UNREAD = -1, -2
"""In place of a record's first node. The decoder names the parse error of an UNREAD record."""
_STRIDE = 32
_KEY = np.dtype([("record", "i8"), ("owner", "i8"), ("start", "i8")])
_BUCKETS = MAX_RECORD_BYTES // 2  # a member takes five bytes or more, so most buckets stay free
_SPACE, _BACKSLASH, _OPEN, _CLOSE = b" \\{}"


class Table:
    def __init__(self) -> None:
        self.nodes: list[dict[str, int]] = []
        self._text = bytearray()

    def add(self, kind: int, text: str = "", **members: int) -> int:
        """`text` is JSON that goes before the node's value. Returns the node's index."""
        if len(encoded := text.encode()) > MAX_RECORD_BYTES:
            raise ValueError("a name is longer than a record may be")
        literal = {"text_start": len(self._text), "text_size": len(encoded)}
        self.nodes.append({"kind": kind, **literal, **members})
        self._text += encoded
        return len(self.nodes) - 1

    def arrays(self) -> tuple[Nodes, Bytes]:
        rows = [tuple(node.get(name, 0) for name in NODE.names or ()) for node in self.nodes]
        return np.array(rows, NODE), np.frombuffer(bytes(self._text + bytes(_STRIDE)), np.uint8)


@inline
def write_literal(node: Any, text: Bytes, out: Bytes, size: int) -> int:
    start, length = np.int64(node.text_start), np.int64(node.text_size)
    if length > _STRIDE:
        return copy_bytes(text, start, start + length, out, size)  # type: ignore[arg-type]
    copy_bytes(text, start, start + _STRIDE, out, size)  # type: ignore[arg-type]
    return size + length  # type: ignore[return-value]


@inline
def settle(data: Bytes, start: int, end: int, out: Bytes, size: int, result: int) -> int:
    """Return the size after a record. One that gave no JSON keeps its bytes, for the dead letters.

    Of one that is too large, just enough is kept to show that.
    """
    if result > 0:
        return result
    return copy_bytes(data, start, min(end, start + MAX_RECORD_BYTES + 1), out, size)


@inline
def is_full(out: Bytes, size: int, too_large: int) -> bool:
    """Return whether a batch ends here. A record that grew too large left only its time spent."""
    return size + too_large * MAX_RECORD_BYTES >= len(out) - RECORD_CAPACITY


def new_keys() -> Any:
    """A hash table of the keys of one record. Its last row has the number of that record."""
    return np.zeros(_BUCKETS + 1, _KEY)


@inline
def forget_keys(keys: Any) -> None:
    keys[_BUCKETS].record += 1


@subroutine
def note_key(keys: Any, owner: int, out: Bytes, start: int, end: int) -> None:
    """The key has just been written, in quotes. `owner` tells the record's maps apart."""
    bits, record = mix64(np.uint64(owner)), keys[_BUCKETS].record
    for at in range(start + 1, end - 1):
        bits = (bits ^ np.uint64(byte(out, at))) * np.uint64(0x100000001B3)
    bucket = np.int64(mix64(bits)) & _BUCKETS - 1
    while keys[bucket].record == record:
        earlier, same = keys[bucket].start, 0
        while start + same < end and byte(out, earlier + same) == byte(out, start + same):
            same += 1
        if keys[bucket].owner == owner and start + same == end:
            _blank_member(out, earlier)
            break
        bucket = bucket + 1 & _BUCKETS - 1
    key = keys[bucket]
    key.record, key.owner, key.start = record, owner, start


@inline
def _blank_member(out: Bytes, at: int) -> None:
    """Up to its comma, and with it."""
    symbol, depth, in_text, escaped = 0, 0, False, False
    while in_text or depth or symbol != COMMA:
        symbol = byte(out, at)
        out[at], at = _SPACE, at + 1
        if not in_text:  # brackets are braces in upper case
            depth += (symbol | 0x20 == _OPEN) - (symbol | 0x20 == _CLOSE)
        in_text ^= symbol == QUOTE and not escaped
        escaped = symbol == _BACKSLASH and not escaped
