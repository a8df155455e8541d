"""What schemas are turned into: a table of nodes that a kernel walks, and text that it copies."""

from typing import Any, TypeAlias

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.faults import MAX_RECORD_BYTES, Fault
from stream_ftrl.kernels import copy_bytes, inline

Nodes: TypeAlias = Any
NODE = np.dtype(
    [(name, "i4") for name in ("text_start", "text_size", "target", "count", "number", "oneof")]
    + [(name, "u1") for name in ("kind", "wire", "closer", "after")]
    + [(name, "?") for name in ("repeated", "optional", "quoted", "closed", "flat")],
    align=True,
)
"""Avro uses a node's kind, text, target and count. The rest describes a Protobuf field."""
MAX_NESTING = 256  # a level of JSON can take three of Protobuf
ROOM = 8 * MAX_RECORD_BYTES
"""For one record. Its size is checked between values, and escapes make text six times longer."""
# A step gives the size of the output, or else a fault, negated.
BROKEN, TOO_LARGE, TOO_DEEP = -int(Fault.UNDECODABLE), -int(Fault.TOO_LARGE), -int(Fault.TOO_DEEP)
NO_SCHEMA, UNREAD = -1, -2
"""In place of a record's first node. The decoder names the fault of an UNREAD record."""
_STRIDE = 32


class Table:
    def __init__(self) -> None:
        self.nodes: list[dict[str, int]] = []
        self._text = bytearray()

    def add(self, kind: int, text: str = "", **members: int) -> int:
        """`text` is JSON that goes before the node's value. Returns the node's place."""
        if len(encoded := text.encode()) > MAX_RECORD_BYTES:
            raise ValueError("a name is longer than a record may be")
        place = {"text_start": len(self._text), "text_size": len(encoded)}
        self.nodes.append({"kind": kind, **place, **members})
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
    """The size after a record. One that gave no JSON keeps its bytes, for the dead letters."""
    return result if result > 0 else copy_bytes(data, start, end, out, size)
