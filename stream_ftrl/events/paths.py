"""Finds values on the tape of a scanned record: one by its path, or all by a walk.

`find` follows a path, as settings write them:

    site.domain                  a member of a member. Dots may also be part of a member's name.
    imp.0.banner, imp[0].banner  one element of an array
    params[key=page].value       the first element whose member `key` is `page`
    items[*].sku, items.*.sku    all elements. Such a path is first cut in two by `split_at_all`.

`next_field` steps through an object's members, and into those objects that its caller chooses:

    walk = first_field(tape, root)
    while walk.at < walk.stop:
        node = tape[walk.at]
        walk = next_field(tape, walk, stack, node.kind == OBJECT, inner_prefix)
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
_OPEN = ord("[")
_CLOSE = ord("]")
_EQUALS = ord("=")
_PAST_ANY_INDEX = 2**40  # where an index stops growing, so that it cannot overflow


def array_in(path: str) -> str | None:
    """Return the path of the first array that a path goes into, if it goes into one."""
    step = _INTO_ARRAY.search(path)
    return path[: step.start()] if step else None


def member_names(path: str) -> list[str]:
    """Return the names that a path goes through, without its steps into arrays."""
    return _INTO_ARRAY.sub("", path).split(".")


def is_within(path: str, parent: str) -> bool:
    """Return whether a path is `parent`, or leads into it."""
    return path == parent or path.startswith((f"{parent}.", f"{parent}["))


def split_at_all(path: str) -> list[str]:
    """Cut a path at its first `[*]`, if any: into those of an array and of a value in each item."""
    return _ALL_ELEMENTS.split(path, maxsplit=1)


def packed(paths: Sequence[str]) -> Blobs:
    """Return paths in the form that kernels read."""
    return Blobs.of([path.encode() for path in paths])


@inline
def find_nth(data: Bytes, tape: Tape, paths: Blobs, number: int, text: Bytes) -> int:
    """Return the node at one of the `packed` paths, from the top of the record, or NOWHERE."""
    return find(data, tape, 0, paths.data[paths.starts[number] : paths.ends[number]], text)


@subroutine
def find(data: Bytes, tape: Tape, root: int, path: Bytes, text: Bytes) -> int:
    """Return the node at a path from `root`, or NOWHERE."""
    found = root
    done = 0  # bytes of the path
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
    """Take one step of a path into an object. Return the member or NOWHERE, and the new `done`.

    It is the member with the longest name that the rest of the path starts with. Of two, the last.
    """
    found = NOWHERE
    longest = 0
    member = parent + 1
    while member < tape[parent].after:
        size = _leading_name(data, tape[member], path, done, text)
        if size >= longest:
            found = member
            longest = size
        member = tape[member].after
    return found, done + longest


@inline
def _leading_name(data: Bytes, node: Any, path: Bytes, done: int, text: Bytes) -> int:
    """Return the length of the node's name if the rest of the path starts with it, or NOWHERE."""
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
    """Take one step of a path into an array. Return the element or NOWHERE, and the new `done`.

    The step is an index or a `key=value`, with or without brackets.
    """
    bracketed = byte(path, done) == _OPEN
    enders = (_CLOSE, _CLOSE) if bracketed else (POINT, _OPEN)
    start = done + bracketed
    end = start
    equals = NOWHERE
    index = 0
    while end < len(path) and byte(path, end) not in enders:
        symbol = byte(path, end)
        if symbol == _EQUALS and equals == NOWHERE:
            equals = end
        if is_digit(symbol) and index >= 0:
            index = min(10 * index + symbol - ZERO, _PAST_ANY_INDEX)
        else:
            index = NOWHERE
        end += 1
    wanted = xxh64(path, equals + 1, end, NO_SEED)
    element = array + 1
    while element < tape[array].after and end > start:
        if equals == NOWHERE:
            if index == 0:
                return element, end + bracketed
            index -= 1
        elif tape[element].kind == OBJECT:
            key, size = member_at(data, tape, element, path[start:equals], 0, text)
            named = key != NOWHERE and size == equals - start and tape[key].kind < ARRAY
            if named and hash_value(data, tape[key], text, NO_SEED) == wanted:
                return element, end + bracketed
        element = tape[element].after
    return NOWHERE, end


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
