"""A short cut for the scanner: producers repeat the text between their values.

A *piece* is the text up to a scalar or through a bracket, such as `,"site":`. The pieces of sound
records form a graph, whose states are places in an event, such as "after `features.site`". A place
settles which brackets are open, so every walk through the graph is sound JSON, whichever members it
leaves out. A walk compares each piece at once, and writes the tape that the scanner would. Any
record that leaves the graph goes to the scanner, so what has been learnt changes only the speed.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.events.scanner import (
    ARRAY,
    OBJECT,
    STRING,
    Tape,
    next_symbol,
    peek,
    scan,
    scan_scalar,
)
from stream_ftrl.kernels import WIDTH, differences, inline, specials

Member: TypeAlias = tuple[bytes | None, ...]
"""The names that lead to a value. None stands for any element of an array."""

_SCALAR, _CLOSE = 0, 1  # an edge's step is one of these, or the kind of container that it opens
_END = -1
_EDGE = np.dtype(
    [(name, "i8") for name in ("mask", "quotes", "inside")]
    + [(name, "i2") for name in ("next", "member")]
    + [(name, "u1") for name in ("size", "width", "name_start", "name_end", "step")]
    + [("kept", "?"), ("last", "?")],
    align=True,
)
"""A state is the number of its first edge. Its others follow, up to the `last`.

Where a value has always been text of one `width`, masks mark its `quotes` and what is `inside`.
The processor can then run ahead to the next piece, without waiting to see where the text ends.
"""
_TEXT = rb'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rb"([\s,]*(?:(%s)\s*:\s*)?([][{}])?)(?(3)|(?:(%s)|[^]\s,}]+))" % (_TEXT, _TEXT))
_MOST_EDGES, _MOST_CHOICES = 4096, 24
_LESSONS, _REST = 32, 500_000  # records to learn from in a batch, and to wait if that was in vain


class Graph(NamedTuple):
    edges: Any
    pieces: Bytes
    """WIDTH bytes for each edge."""


class _Edge(NamedTuple):
    member: Member
    step: int
    name: tuple[int, int]
    width: int = 0


class Layouts:
    def __init__(self, paths: Sequence[str] | None = None) -> None:
        """With `paths`, the tape leaves out members that cannot be on any of them."""
        self._paths = None if paths is None else "\0".join(paths).encode()
        self._rest = 0
        self._forget()

    def learn(self, records: Blobs, missed: Bools) -> bool:
        """From some of the sound records that have left the graph. Returns whether it grew."""
        self._rest -= records.size
        if self._rest > 0 or not len(rows := np.flatnonzero(missed)):
            return False
        if self._size > _MOST_EDGES:
            self._forget()
        before = self._size
        for row in rows[:: len(rows) // _LESSONS + 1].tolist():
            self._add(records.item(row))
        self._rest = 0 if before < self._size <= _MOST_EDGES else _REST
        self.graph = self._graph()
        return True

    def _forget(self) -> None:
        self._states = defaultdict[tuple[Member, int], dict[bytes, _Edge]](dict)
        self.members: dict[Member, int] = {}
        self._size = 0
        self.graph = self._graph()

    def _add(self, record: bytes) -> None:
        start = record.index(b"{", 0 if record[0] else 5) + 1  # past Confluent's framing
        state: tuple[Member, int] = ((), _END)
        piece, edge, parent = record[:start], _Edge((), OBJECT, (0, 0)), Member()
        tokens = _TOKEN.finditer(record, start)
        while self._note(state, piece, edge) and (edge.member or edge.step != _CLOSE):
            state, token = _after(edge), next(tokens)
            parent = edge.member if edge.step >= ARRAY else edge.member[:-1]
            piece, name, bracket, text = token.groups()
            if bracket in (b"]", b"}"):
                edge = _Edge(parent, _CLOSE, (0, 0))
            else:
                step = {b"[": ARRAY, b"{": OBJECT}.get(bracket, _SCALAR)
                span = token.start(2) + 1 - token.start(), token.end(2) - 1 - token.start()
                member, width = (*parent, name and name[1:-1]), len(text or b"")
                edge = _Edge(member, step, span if name else (0, 0), width)

    def _note(self, state: tuple[Member, int], piece: bytes, edge: _Edge) -> bool:
        known = self._states.get(state, {})
        if piece not in known:
            escaped = b"\\" in piece[slice(*edge.name)]
            full = len(known) == _MOST_CHOICES or self._size > _MOST_EDGES
            if escaped or full or len(piece) >= WIDTH:
                return False
            self._states[state][piece], self._size = edge, self._size + 1
            self.members.setdefault(edge.member, len(self.members))
        elif known[piece].width != edge.width:
            known[piece] = edge._replace(width=0)
        return True

    def _graph(self) -> Graph:
        """The last edge stands for the states that have no edge yet."""
        sizes = np.cumsum([0, *map(len, self._states.values())]).tolist()
        firsts = {**dict(zip(self._states, sizes, strict=False)), ((), _SCALAR): _END}
        edges, pieces = list[Any](), []
        for choices in self._states.values():
            # A piece that another begins with, as `"a":{` does with `"a":`, must come after it.
            order = sorted(choices, key=lambda own: sum(each.startswith(own) for each in choices))
            for piece in order:
                member, step, name, width = edge = choices[piece]
                size, width = len(piece), width if len(piece) + width < WIDTH else 0
                quotes = (1 << size | 1 << size + width - 1) if width else 0
                inside = (1 << width - 2) - 1 << size + 1 if width else 0
                numbers = firsts.get(_after(edge), self._size), self.members[member], size, width
                flags = self._keeps(member), piece is order[-1]
                edges.append(((1 << size) - 1, quotes, inside, *numbers, *name, step, *flags))
                pieces.append(piece.ljust(WIDTH, b'"'))
        edges.append(np.zeros((), _EDGE).item())
        return Graph(np.array(edges, _EDGE), np.frombuffer(b"".join(pieces), np.uint8))

    def _keeps(self, member: Member) -> bool:
        names = member[: member.index(None)] if None in member else member
        return self._paths is None or all(name is None or name in self._paths for name in names)


def _after(edge: _Edge) -> tuple[Member, int]:
    return edge.member, edge.step if edge.step >= ARRAY else _SCALAR


@inline
def scan_by_layout(
    data: Bytes, start: int, end: int, tape: Tape, graph: Graph, members: NDArray[np.int16]
) -> tuple[int, bool]:
    """The record's fault, and whether it was walked. If so, `members` has each node's."""
    if _has_room(data, end) and end - start <= MAX_RECORD_BYTES:  # noqa: SIM102
        if _walk(data, start, end, tape, graph, members):
            return 0, True
    return scan(data, start, end, tape), False


@inline
def is_missed(data: Bytes, end: int, parse_error: int, walked: bool) -> bool:
    return not (parse_error or walked) and _has_room(data, end)


@inline
def _has_room(data: Bytes, end: int) -> bool:
    return end + WIDTH <= len(data)


@inline
def _walk(
    data: Bytes, at: int, end: int, tape: Tape, graph: Graph, members: NDArray[np.int16]
) -> bool:
    number = count = parent = 0
    while number != _END:
        if number == len(graph.edges) - 1:
            return False
        edge = graph.edges[np.uint64(number)]
        different, special = differences(data, at, graph.pieces, number * WIDTH), specials(data, at)
        if different & edge.mask:
            if edge.last:
                return False
            number += 1
            continue
        began, at, number = at, at + edge.size, int(edge.next)
        node = tape[np.uint64(count)]
        if edge.width and not different & edge.quotes | special & edge.inside:
            node.kind, node.escaped = STRING, False
            node.start, node.end, at = at + 1, at + edge.width - 1, at + edge.width
        elif edge.step == _SCALAR:
            at = scan_scalar(data, at, end, peek(data, at, end), node)
        if not 0 <= at <= end:
            return False
        if not edge.kept:
            continue
        if edge.step == _CLOSE:
            closed = tape[np.uint64(parent)]
            parent, closed.after, closed.end = closed.after, count, at
            continue
        node.name_start, node.name_end = began + edge.name_start, began + edge.name_end
        node.name_escaped, node.after, members[np.uint64(count)] = False, count + 1, edge.member
        if edge.step != _SCALAR:
            node.kind, node.start, node.after, parent = edge.step, at - 1, parent, count
        count += 1
    return next_symbol(data, at, end)[0] == end
