"""Finds the value at a path in a scanned record.

site.domain                  a member of a member. Dots may also be part of a member's name.
imp.0.banner, imp[0].banner  one element of an array
params[key=page].value       the first element whose member `key` is `page`
items[*].sku, items.*.sku    all elements, for a feature that is a list
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.events.canonical import NOWHERE, hash_value, unescape
from stream_ftrl.events.parse_errors import MAX_DEPTH
from stream_ftrl.events.scanner import ALIAS, ARRAY, OBJECT, POINT, ZERO, Tape, is_digit, peek
from stream_ftrl.events.xxh64 import NO_SEED, xxh64
from stream_ftrl.kernels import byte, inline, subroutine

_INTO_ARRAY = re.compile(r"\[(\d+|\*|[^]=]+=[^]]*)\]|\.(\d+|\*)(?=[.[]|$)")
_ALL_ELEMENTS = re.compile(r"(?:\[\*\]|\.\*)(?:\.|(?=\[)|$)")
_OPEN, _CLOSE, _EQUALS = b"[]="


def array_in(path: str) -> str | None:
    """The path of the first array that a path goes into, if it goes into one."""
    return path[: step.start()] if (step := _INTO_ARRAY.search(path)) else None


def is_within(path: str, parent: str) -> bool:
    return path == parent or path.startswith((f"{parent}.", f"{parent}["))


def split_at_all(path: str) -> list[str]:
    """The path alone, or those of an array and of a value in each of its elements."""
    return _ALL_ELEMENTS.split(path, maxsplit=1)


def packed(paths: Sequence[str]) -> Blobs:
    return Blobs.of([path.encode() for path in paths])


@inline
def find_nth(data: Bytes, tape: Tape, paths: Blobs, number: int, text: Bytes) -> int:
    return find(data, tape, 0, paths.data[paths.starts[number] : paths.ends[number]], text)


@subroutine
def find(data: Bytes, tape: Tape, root: int, path: Bytes, text: Bytes) -> int:
    """The node at a path from `root`, or NOWHERE."""
    found, done = root, 0
    while done < len(path) and found != NOWHERE:
        if tape[found].kind == OBJECT:
            found, done = member_at(data, tape, found, path, done, text)
        elif tape[found].kind == ARRAY:
            found, done = element_at(data, tape, found, path, done, text)
        else:
            return NOWHERE
        done += peek(path, done, len(path)) == POINT
        if found != NOWHERE and tape[found].kind == ALIAS:
            found = tape[found].start
    return found


@inline
def member_at(
    data: Bytes, tape: Tape, parent: int, path: Bytes, done: int, text: Bytes
) -> tuple[int, int]:
    """The member with the longest name that the rest of the path starts with, and the new rest."""
    member, found, longest = parent + 1, NOWHERE, 0
    while member < tape[parent].after:
        size = _leading_name(data, tape[member], path, done, text)
        if size >= longest:
            found, longest = member, size
        member = tape[member].after
    return found, done + longest


@inline
def _leading_name(data: Bytes, node: Any, path: Bytes, done: int, text: Bytes) -> int:
    """The length of the node's name if the rest of the path starts with it, else NOWHERE."""
    size: int = node.name_end - node.name_start
    if node.name_escaped:
        size = unescape(data, node.name_start, node.name_end, text, 0)
    if done + size != len(path) and peek(path, done + size, len(path)) not in (POINT, _OPEN):
        return NOWHERE
    for at in range(size):
        symbol = byte(text, at) if node.name_escaped else byte(data, node.name_start + at)
        if symbol != byte(path, done + at):
            return NOWHERE
    return size


@subroutine
def element_at(
    data: Bytes, tape: Tape, array: int, path: Bytes, done: int, text: Bytes
) -> tuple[int, int]:
    bracketed = byte(path, done) == _OPEN
    first = last = done + bracketed
    equals, index = NOWHERE, 0
    while last < len(path) and byte(path, last) not in (
        (_CLOSE, _CLOSE) if bracketed else (POINT, _OPEN)
    ):
        symbol = byte(path, last)
        equals = last if symbol == _EQUALS and equals == NOWHERE else equals
        index = min(10 * index + symbol - ZERO, 2**40) if is_digit(symbol) and index >= 0 else -1
        last += 1
    element, stop = array + 1, tape[array].after
    wanted = xxh64(path, equals + 1, last, NO_SEED)
    while element < stop and last > first:
        if equals == NOWHERE:
            if index == 0:
                return element, last + bracketed
            index -= 1
        elif tape[element].kind == OBJECT:
            key, size = member_at(data, tape, element, path[first:equals], 0, text)
            named = key != NOWHERE and size == equals - first and tape[key].kind < ARRAY
            if named and hash_value(data, tape[key], text, NO_SEED) == wanted:
                return element, last + bracketed
        element = tape[element].after
    return NOWHERE, last


class Walk(NamedTuple):
    """How far a walk through an object's members has come. It is over once `at` reaches `stop`."""

    at: int
    """The node of the current member."""
    stop: int
    """The node after the object that it is in."""
    prefix: int
    """What the walker knows that object by, such as the length of its dotted name. 0 at the top."""
    depth: int


def new_stack() -> Ints:
    """Return the buffer in which a walk keeps the `stop` and `prefix` of each outer object."""
    return np.empty((MAX_DEPTH + 1, 2), np.int64)


@inline
def first_field(tape: Tape, root: int) -> Walk:
    """Begin a walk at the first member of the object `root`."""
    return Walk(at=root + 1, stop=int(np.int64(tape[root].after)), prefix=0, depth=0)


@inline
def next_field(tape: Tape, walk: Walk, stack: Ints, enter: bool, inner_prefix: int) -> Walk:
    """Step over the current member, or `enter` it, and leave each object that has then ended.

    Only an object may be entered. Its members get `inner_prefix` as their `prefix`.
    """
    at = int(np.int64(tape[np.uint64(walk.at)].after))
    stop = walk.stop
    prefix = walk.prefix
    depth = walk.depth
    if enter:
        stack[depth, 0] = stop
        stack[depth, 1] = prefix
        depth += 1
        stop = at
        prefix = inner_prefix
        at = walk.at + 1
    while at == stop and depth:
        depth -= 1
        stop = stack[depth, 0]
        prefix = stack[depth, 1]
    return Walk(at, stop, prefix, depth)
