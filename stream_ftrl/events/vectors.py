"""Arrays of numbers, and their dot products.

Each number is rounded to float32, so a product is exact in float64. The products are summed in
float64 from the first to the last. So every reader gets the same bits, with or without FMA.
"""

import math

import numpy as np

from stream_ftrl.batches import Bytes, Floats
from stream_ftrl.events.canonical import decimal_of, to_float
from stream_ftrl.events.parse_errors import MAX_NUMBER, MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.scanner import ARRAY, NULL, Tape
from stream_ftrl.kernels import inline, subroutine, word

_NAN = np.uint64(int.from_bytes(b"NaN", "little"))
_SLOT = np.uint64(2**32)


def new_vectors(count: int) -> Floats:
    """Field n has slot 2n, and slot 2n + 1 for a context's. Only the part in use takes memory."""
    return np.empty((2 * count, MAX_RECORD_BYTES // 2), np.float32)


@inline
def handle(slot: int, length: int) -> np.uint64:
    """Stands for a vector that has been read. It is never 0."""
    return np.uint64(slot) * _SLOT + np.uint64(length)


@inline
def is_contexts(vector: np.uint64) -> bool:
    return bool(vector & _SLOT)


@subroutine
def read_vector(data: Bytes, tape: Tape, at: int, text: Bytes, out: Floats) -> int:
    """Returns the length, or a fault, negated. An element that is no number at all is NaN."""
    if tape[at].kind != ARRAY:
        return -ParseError.BAD_FEATURE.value
    length = np.int64(tape[at].after) - at - 1
    for place in range(length):
        node, value = tape[np.uint64(at + 1 + place)], math.nan
        if node.kind >= ARRAY:
            return -ParseError.BAD_FEATURE.value
        if node.kind != NULL and node.start < node.end:
            digits = decimal_of(data, node, text)
            if digits:
                value = to_float(text, digits)
            elif node.end - node.start != 3 or word(data, node.start, 3) != _NAN:
                return -ParseError.BAD_FEATURE.value
        if abs(value) > MAX_NUMBER:
            return -ParseError.BAD_NUMBER.value
        out[place] = value
    return int(length)


@subroutine
def keep_as_contexts(vectors: Floats, vector: np.uint64) -> np.uint64:
    """Moves it out of the candidates' way."""
    slot = np.int64(vector // _SLOT)
    for at in range(np.int64(vector % _SLOT)):
        vectors[slot + 1, at] = vectors[slot, at]
    return vector + _SLOT


@inline
def are_equally_long(left: np.uint64, right: np.uint64) -> bool:
    return bool(left % _SLOT == right % _SLOT)


@subroutine
def dot(vectors: Floats, left: np.uint64, right: np.uint64) -> float:
    ours, theirs, total = vectors[left // _SLOT], vectors[right // _SLOT], 0.0
    for at in range(np.int64(left % _SLOT)):
        total += float(np.float64(ours[at]) * np.float64(theirs[at]))
    return total
