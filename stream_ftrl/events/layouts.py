"""A short cut for the scanner, which learns the text that producers repeat between their values.

A *piece* is the text up to a scalar or through a bracket, such as `,"site":`. The pieces of valid
records are the edges of a graph. Its states are points in an event, such as "after
`features.site`". A state settles which brackets are open, so every walk through the graph is valid
JSON, whichever members it leaves out.

A walk compares each piece at once, and writes the tape that the scanner would. Any record that
leaves the graph goes to the scanner, so what has been learnt changes only the speed. Between
batches, Python adds the pieces of some such records to the graph.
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
    FRAMING_BYTES,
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
_State: TypeAlias = tuple[Member, int]
"""A member, and the kind of container that it has just opened, or _SCALAR once it is over."""

_SCALAR, _CLOSE = range(2)  # an edge's step is one of these, or the kind of container that it opens
_OUTSIDE = -1  # the parent of the value that a walk reads
_START: _State = ((), _OUTSIDE)
_FINISH: _State = ((), _SCALAR)
_NO_NAME = (0, 0)
_EDGE = np.dtype(
    [
        ("mask", "i8"),  # a bit for each byte of the piece
        ("quotes", "i8"),
        ("inside", "i8"),
        ("next", "i2"),  # the state that it leads to
        ("member", "i2"),  # the member's number in `Layouts.members`
        ("size", "u1"),  # of the piece
        ("width", "u1"),
        ("name_start", "u1"),  # within the piece
        ("name_end", "u1"),
        ("step", "u1"),
        ("kept", "?"),  # whether the member goes on the tape
        ("last", "?"),
    ],
    align=True,
)
"""An edge for kernels. A state is the number of its first edge. The others follow, to the `last`.

Where a value has always been text of one `width`, masks cover its `quotes` and what is `inside`.
The processor can then run ahead to the next piece, without waiting to see where the text ends.
"""
_TEXT = rb'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rb"([\s,]*(?:(%s)\s*:\s*)?([][{}])?)(?(3)|(?:(%s)|[^]\s,}]+))" % (_TEXT, _TEXT))
"""A piece and any scalar after it. The groups: the piece, its name, its bracket, a string value."""

_MOST_EDGES = 4096  # a graph that has grown past this is forgotten when it next learns
_MOST_CHOICES = 24  # edges from one state, which a walk tries in turn
_MOST_LEARNT = 32  # records to learn from in a batch
_PAUSE = 500_000  # records to wait, after learning that added nothing or filled the graph


class Graph(NamedTuple):
    """The layouts, in the form that kernels read."""

    edges: Any
    pieces: Bytes
    """WIDTH bytes for each edge."""


class _Edge(NamedTuple):
    """An edge while it is being learnt."""

    member: Member
    step: int
    name: tuple[int, int] = _NO_NAME
    """Where the member's name starts and ends within the piece."""
    width: int = 0
    """The length of the value, with its quotes, if it has always been text of one length."""

    @property
    def target(self) -> _State:
        """The state that it leads to."""
        return self.member, self.step if self.step >= ARRAY else _SCALAR


class Layouts:
    """Learns the graph of one stream, and numbers the members that it meets."""

    def __init__(self, paths: Sequence[str] | None = None) -> None:
        """With `paths`, the tape leaves out members that cannot be on any of them."""
        self._paths = None if paths is None else "\0".join(paths).encode()
        self._pause = 0
        self._forget()

    def learn(self, records: Blobs, missed: Bools) -> bool:
        """Learn from some of the valid records that have left the graph.

        Returns whether `graph` and `members` may have changed.
        """
        self._pause -= records.size
        if self._pause > 0:
            return False
        rows = np.flatnonzero(missed)
        if not len(rows):
            return False
        if self._size > _MOST_EDGES:
            self._forget()
        before = self._size
        for row in rows[:: len(rows) // _MOST_LEARNT + 1].tolist():
            self._add(records.item(row))
        fullness = self._size / _MOST_EDGES if before < self._size else 1
        self._pause = int(_PAUSE * fullness**2)  # a large graph is slow to pack
        self.graph = self._graph()
        return True

    def _forget(self) -> None:
        self._states = defaultdict[_State, dict[bytes, _Edge]](dict)
        self.members: dict[Member, int] = {}
        self._size = 0
        self.graph = self._graph()

    def _add(self, record: bytes) -> None:
        """Add the pieces of a valid record, up to the first that the graph cannot take."""
        start = record.index(b"{", 0 if record[0] else FRAMING_BYTES) + 1
        state = _START
        piece = record[:start]
        edge = _Edge((), OBJECT)
        tokens = _TOKEN.finditer(record, start)
        while self._note(state, piece, edge):
            state = edge.target
            if state == _FINISH:
                return
            parent = edge.member if edge.step >= ARRAY else edge.member[:-1]
            piece, edge = _edge_of(next(tokens), parent)

    def _note(self, state: _State, piece: bytes, edge: _Edge) -> bool:
        """Add an edge from a state, unless it is there. Return False if it cannot be added."""
        known = self._states.get(state, {})
        if piece not in known:
            escaped = b"\\" in piece[slice(*edge.name)]
            full = len(known) == _MOST_CHOICES or self._size > _MOST_EDGES
            if escaped or full or len(piece) >= WIDTH:
                return False
            self._states[state][piece] = edge
            self._size += 1
            self.members.setdefault(edge.member, len(self.members))
        elif known[piece].width != edge.width:
            known[piece] = edge._replace(width=0)
        return True

    def _graph(self) -> Graph:
        """Pack the edges into arrays. One more edge stands for the states that have none yet."""
        starts = np.cumsum([0, *map(len, self._states.values())]).tolist()
        first_edges = dict(zip(self._states, starts, strict=False))
        edges: list[Any] = []
        pieces = []
        for choices in self._states.values():
            # A piece that another begins with, as `"a":{` does with `"a":`, must come after it.
            order = sorted(choices, key=lambda own: sum(each.startswith(own) for each in choices))
            for piece in order:
                edge = choices[piece]
                target = first_edges.get(edge.target, self._size)
                edges.append(self._packed(edge, len(piece), target, last=piece is order[-1]))
                pieces.append(
                    piece.ljust(WIDTH, b'"')
                )  # so that any byte can be tested for a quote
        edges.append(np.zeros((), _EDGE).item())
        return Graph(np.array(edges, _EDGE), np.frombuffer(b"".join(pieces), np.uint8))

    def _packed(self, edge: _Edge, size: int, target: int, last: bool) -> tuple[int, ...]:
        """Return the fields of an `_EDGE`, for a piece of `size` bytes."""
        width = edge.width if size + edge.width < WIDTH else 0
        mask = (1 << size) - 1
        quotes = (1 << size) | (1 << (size + width - 1)) if width else 0
        inside = ((1 << (width - 2)) - 1) << (size + 1) if width else 0
        member = self.members[edge.member]
        kept = self._keeps(edge.member)
        return mask, quotes, inside, target, member, size, width, *edge.name, edge.step, kept, last

    def _keeps(self, member: Member) -> bool:
        """Return whether a member may be on one of the paths, by its names outside any array."""
        names = member[: member.index(None)] if None in member else member
        return self._paths is None or all(name is None or name in self._paths for name in names)


def _edge_of(token: re.Match[bytes], parent: Member) -> tuple[bytes, _Edge]:
    """Return the piece and the edge of a token within the container `parent`."""
    piece, name, bracket, text = token.groups()
    if bracket in (b"]", b"}"):
        return piece, _Edge(parent, _CLOSE)
    step = {b"[": ARRAY, b"{": OBJECT}.get(bracket, _SCALAR)
    width = len(text or b"")
    if name is None:
        return piece, _Edge((*parent, None), step, _NO_NAME, width)
    name_start = token.start(2) + 1 - token.start()
    name_end = token.end(2) - 1 - token.start()
    return piece, _Edge((*parent, name[1:-1]), step, (name_start, name_end), width)


@inline
def scan_by_layout(
    data: Bytes, start: int, end: int, tape: Tape, graph: Graph, edges: NDArray[np.int16]
) -> tuple[int, bool]:
    """Fill the tape. Return the record's parse error, and whether it followed the graph.

    If it did, `edges` has the number of each node's edge.
    """
    if is_walkable(data, start, end) and walk(data, start, end, tape, graph, edges, 0):
        return 0, True
    return scan(data, start, end, tape), False


@inline
def is_missed(data: Bytes, end: int, parse_error: int, walked: bool) -> bool:
    """Return whether a record is one to learn from: it is valid, and it left the graph."""
    return not (parse_error or walked) and _can_read_past(data, end)


@inline
def is_walkable(data: Bytes, start: int, end: int) -> bool:
    return _can_read_past(data, end) and end - start <= MAX_RECORD_BYTES


@inline
def _can_read_past(data: Bytes, end: int) -> bool:
    """Return whether a SIMD load at a record's end stays within the buffer."""
    return end + WIDTH <= len(data)


@inline
def walk(
    data: Bytes, at: int, end: int, tape: Tape, graph: Graph, edges: NDArray[np.int16], number: int
) -> bool:
    """Fill the tape with the one value before `end`. Return False if that leaves the graph.

    `number` is the first edge to try: 0 for a record, or that of a member whose piece is at `at`.
    """
    count = 0
    parent = _OUTSIDE
    while parent != _OUTSIDE or not count:
        if number == len(graph.edges) - 1:
            return False
        edge = graph.edges[np.uint64(number)]
        different = differences(data, at, graph.pieces, number * WIDTH)
        special = specials(data, at)
        if different & edge.mask:
            if edge.last:
                return False
            number += 1
            continue
        began = at
        at += edge.size
        taken = number
        number = int(edge.next)
        node = tape[np.uint64(count)]
        if edge.width and not (different & edge.quotes) | (special & edge.inside):
            node.kind = STRING
            node.escaped = False
            stop = at + edge.width
            node.start = at + 1
            node.end = stop - 1
            at = stop
        elif edge.step == _SCALAR:
            at = scan_scalar(data, at, end, peek(data, at, end), node)
        if not 0 <= at <= end:
            return False
        if not edge.kept:
            continue
        if edge.step == _CLOSE:
            closed = tape[np.uint64(parent)]
            parent = closed.after
            closed.after = count
            closed.end = at
            continue
        name_start = began + edge.name_start  # both first: a write makes LLVM read `edge` again
        name_end = began + edge.name_end
        node.name_start = name_start
        node.name_end = name_end
        node.name_escaped = False
        node.after = count + 1
        edges[np.uint64(count)] = taken
        if edge.step != _SCALAR:
            node.kind = edge.step
            node.start = at - 1
            node.after = parent  # until it closes, as in `scan`
            parent = count
        count += 1
    at, _ = next_symbol(data, at, end)
    return at == end
