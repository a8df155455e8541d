"""Puts an event that was given bare where the log has it.

A flat row lacks the object that holds the features, and a bare item lacks the slate around it:

    {"site": "a"}   becomes   {"features": {"site": "a"}}
    {"sku": 7}      becomes   {"items": {"sku": 7}}

An event's *depth* is how many steps of that path it lacks: all before the first that it has.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.canonical import NOWHERE, new_text, unescape
from stream_ftrl.events.features import field_id
from stream_ftrl.events.paths import array_in, packed
from stream_ftrl.events.scanner import MINUS, POINT, QUOTE, TO_CLOSING, Tape, is_digit, peek
from stream_ftrl.events.schema import names_along
from stream_ftrl.kernels import byte, copy_bytes, inline, kernel
from stream_ftrl.snapshots.weights.file import Header

_OPEN = ord("{")


class _Path(NamedTuple):
    """The way to a slate's item, whose first steps lead to the features."""

    names: Blobs
    """All that its steps are called, in order."""
    steps: Ints
    """The step of each name."""
    openers: Blobs
    """For each depth: the text that goes before such an event."""
    feature_steps: int
    item_steps: int
    has_plain_items: bool
    has_defaults: bool
    """Whether an empty event may be one that has only its schema's defaults."""


class Shapes:
    """Finds how deep a model's events must be put, and puts them there."""

    def __init__(self, header: Header) -> None:
        spec = header.spec
        features = [] if spec.path == WHOLE_EVENT or array_in(spec.path) else spec.path.split(".")
        item = "" if array_in(spec.each or "") else spec.item
        steps = [*features, *item.split(".")] if item else features
        self.has_plain_items = bool(item) and (
            item in spec.inputs or field_id(item) in header.learnt_fields
        )
        """Whether the model reads a slate's items as values, such as ids, and not as objects."""
        names = names_along(header.schema, steps)
        self._path = _Path(
            names=packed([name for of_step in names for name in of_step]),
            steps=np.repeat(np.arange(len(names)), [len(of_step) for of_step in names]),
            openers=Blobs.of([_opener(steps[:depth]) for depth in range(len(steps) + 1)]),
            feature_steps=len(features),
            item_steps=len(steps),
            has_plain_items=self.has_plain_items,
            has_defaults=any(own.defaults for own in header.schema.values()),
        )
        self._first_member = np.frombuffer(_opener(features[:1])[1:], np.uint8)

    def may_be_flat(self, events: Blobs) -> bool:
        """Return whether some event may lack the object of the features. It scans none."""
        return bool(self._path.feature_steps) and not _all_begin_with(events, self._first_member)

    def depths(self, request: Scanned, has_candidates: bool) -> Ints:
        """Return the depth of each event. Without candidates, each is a whole event."""
        depths = np.zeros(request.events.size, np.int64)
        if self._path.item_steps:
            text = new_text(len(request.events.data))
            _measure(request, self._path, has_candidates, text, depths)
        return depths

    def wrapped(self, events: Blobs, depths: Ints) -> Blobs:
        """Return a copy of the events, each within as many objects as its depth says."""
        openers = self._path.openers
        sizes = events.ends - events.starts + (openers.ends - openers.starts)[depths] + depths
        ends = np.cumsum(sizes)
        out = np.empty(sizes.sum(), np.uint8)
        _wrap(events, depths, openers, out)
        out.flags.writeable = False
        return Blobs(out, ends - sizes, ends)


def _opener(steps: Sequence[str]) -> bytes:
    return b"".join(b"{%b:" % msgspec.json.encode(step) for step in steps)


@kernel
def _all_begin_with(events: Blobs, member: Bytes) -> bool:
    """Return whether each event has this name and colon before any inner object."""
    for record in range(len(events.starts)):
        at = events.starts[record] + 1
        end = events.ends[record]
        while not _has_at(events.data, at, end, member):
            if at >= end or byte(events.data, at) == _OPEN:
                return False
            at += 1
    return True


@inline
def _has_at(data: Bytes, at: int, end: int, text: Bytes) -> bool:
    same = 0
    while same < len(text) and peek(data, at + same, end) == text[same]:
        same += 1
    return same == len(text)


@kernel
def _measure(
    request: Scanned,
    path: _Path,
    has_candidates: bool,
    text: Bytes,
    depths: Ints,
) -> None:
    """Write each event's depth."""
    events = request.events
    for record in range(len(depths)):
        is_context = has_candidates and request.is_context[record]
        is_candidate = has_candidates and not is_context
        limit = path.item_steps if is_candidate else path.feature_steps
        root = request.roots[record]
        if root != NOWHERE and request.tape[root].after == 1:
            depths[record] = limit if path.has_defaults and not is_context else 0
        elif root != NOWHERE:
            depths[record] = _depth(events.data, request.tape[root:], path, limit, text)
        elif is_candidate and path.has_plain_items:
            symbol = peek(events.data, events.starts[record], events.ends[record])
            is_plain = symbol in (QUOTE, MINUS) or is_digit(symbol)
            depths[record] = limit if is_plain else 0


@inline
def _depth(data: Bytes, tape: Tape, path: _Path, limit: int, text: Bytes) -> int:
    """Return the first step that one of an event's members is, or starts with. Else the limit."""
    depth = limit
    member = 1
    while member < tape[0].after and depth:
        size = unescape(data, tape[member].name_start, tape[member].name_end, text, 0)
        for number in range(len(path.steps)):
            name = path.names.data[path.names.starts[number] : path.names.ends[number]]
            is_whole = size == len(name) or peek(text, len(name), size) == POINT
            if is_whole and _has_at(text, 0, size, name):
                depth = min(depth, path.steps[number])
        member = tape[member].after
    return depth


@kernel
def _wrap(events: Blobs, depths: Ints, openers: Blobs, out: Bytes) -> None:
    size = 0
    for record in range(len(depths)):
        depth = depths[record]
        size = copy_bytes(openers.data, openers.starts[depth], openers.ends[depth], out, size)
        size = copy_bytes(events.data, events.starts[record], events.ends[record], out, size)
        for _ in range(depth):
            out[size] = _OPEN + TO_CLOSING
            size += 1
