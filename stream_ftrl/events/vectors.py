"""Reads arrays of numbers, and takes their dot products, for features of the kind `dot`.

A row keeps its vectors in one buffer, a line for each. Field n has line 2n, and line 2n + 1 for
the vector of a ranking's context. A *handle* packs a line and a length into 64 bits, so that a row
can remember a vector where it would remember a key.

Each number is rounded to float32, so a product is exact in float64. The products are summed in
float64 from the first to the last. So every reader gets the same bits, with or without FMA.
"""

import math

import numpy as np

from stream_ftrl.batches import Bytes, Floats
from stream_ftrl.events.canonical import decimal_of, to_float
from stream_ftrl.events.parse_errors import MAX_NUMBER, MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.scanner import ARRAY, NULL, Tape, is_nan_text
from stream_ftrl.kernels import inline, subroutine

_LINE = np.uint64(2**32)  # a handle is its line times this, plus its length


def new_vectors(count: int) -> Floats:
    """Return the buffer for `count` fields. Only the part in use takes memory."""
    return np.empty((2 * count, MAX_RECORD_BYTES // 2), np.float32)


@inline
def handle(line: int, length: int) -> np.uint64:
    """Return the handle of a vector that has been read. It is never 0."""
    return np.uint64(line) * _LINE + np.uint64(length)


@inline
def is_from_context(vector: np.uint64) -> bool:
    return bool(vector & _LINE)  # its line is odd


@subroutine
def read_vector(data: Bytes, tape: Tape, at: int, text: Bytes, out: Floats) -> int:
    """Read the array at node `at` into `out`. Return its length, or a parse error, negated.

    An element that is null, empty text or `"NaN"` becomes NaN.
    """
    if tape[at].kind != ARRAY:
        return -ParseError.BAD_FEATURE.value
    length = np.int64(tape[at].after) - at - 1
    for index in range(length):
        node = tape[np.uint64(at + 1 + index)]
        if node.kind >= ARRAY:
            return -ParseError.BAD_FEATURE.value
        value = math.nan
        if node.kind != NULL and node.start < node.end:
            digits = decimal_of(data, node, text)
            if digits:
                value = to_float(text, digits)
            elif not is_nan_text(data, node):
                return -ParseError.BAD_FEATURE.value
        if abs(value) > MAX_NUMBER:
            return -ParseError.BAD_NUMBER.value
        out[index] = value
    return int(length)


@subroutine
def keep_for_context(vectors: Floats, vector: np.uint64) -> np.uint64:
    """Copy a vector to the context's line, out of the candidates' way. Return its new handle."""
    line = np.int64(vector // _LINE)
    for at in range(np.int64(vector % _LINE)):
        vectors[line + 1, at] = vectors[line, at]
    return vector + _LINE


@inline
def are_equally_long(left: np.uint64, right: np.uint64) -> bool:
    return bool(left % _LINE == right % _LINE)


@subroutine
def dot(vectors: Floats, left: np.uint64, right: np.uint64) -> float:
    """Return the dot product of two equally long vectors, given by their handles."""
    left_values = vectors[left // _LINE]
    right_values = vectors[right // _LINE]
    total = 0.0
    for at in range(np.int64(left % _LINE)):
        total += float(np.float64(left_values[at]) * np.float64(right_values[at]))
    return total
