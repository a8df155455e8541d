"""Checks one JSON record (RFC 8259) and notes where its values are, without building them.

The notes go on a *tape*: one node for each value, in the order of the text. Node 0 is the record.
A container's first member follows it directly, and `after` leads from any node to its sibling.
NaN and Infinity, which some producers write, are read as null.
"""

from typing import Any, TypeAlias

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_RECORD_BYTES, ParseError
from stream_ftrl.kernels import WIDTH, byte, first, inline, specials, subroutine, word


def _words(*texts: bytes) -> tuple[np.uint64, ...]:
    return tuple(np.uint64(int.from_bytes(text, "little")) for text in texts)


Tape: TypeAlias = Any
NODE = np.dtype(
    [(name, "i8") for name in ("name_start", "name_end", "start", "end")]
    + [("after", "i4"), ("kind", "u1"), ("escaped", "?"), ("name_escaped", "?")],
    align=True,
)
NULL, BOOLEAN, NUMBER, STRING, ARRAY, OBJECT, ALIAS = range(7)
"""An ALIAS is an array that stands for one of its elements, whose node is its `start`."""
QUOTE, BACKSLASH, MINUS, PLUS, POINT, ZERO = b'"\\-+.0'
_SPACE, _COMMA, _COLON, _OPEN_ARRAY, _OPEN_OBJECT, _SMALL_E, _SMALL_U = b" ,:[{eu"
_LOWER_CASE = 0x20
_BYTE_ORDER_MARK = np.uint64(0xBFBBEF)
_TRUE, _FALS, _NULL, _NAN, _INFINITY = _words(b"true", b"fals", b"null", b"NaN", b"Infinity")
_GAPS, _SPACED_GAPS = _words(b'":"', b'","'), _words(b'": "', b'", "')
_SHORT_ESCAPES = tuple(b'"\\/bfnrt')
# A step gives the place after what it read, or else a fault, negated.
_NOT_JSON, _NOT_UTF8 = -int(ParseError.NOT_JSON), -int(ParseError.NOT_UTF8)


def new_tape(longest: int) -> Tape:
    return np.empty(min(longest, MAX_RECORD_BYTES) // 2 + MAX_DEPTH + 2, NODE)


@subroutine
def scan(data: Bytes, start: int, end: int, tape: Tape) -> int:
    """Fill the tape, and return the record's fault: 0 if it is sound."""
    if end - start > MAX_RECORD_BYTES:
        return ParseError.TOO_LARGE.value
    at = start + 3 if end - start >= 3 and word(data, start, 3) == _BYTE_ORDER_MARK else start
    if end - start > 5 and byte(data, start) == 0:  # Confluent's framing: a zero and a schema id
        at = start + 5
    at, symbol = next_symbol(data, at, end)
    if symbol != _OPEN_OBJECT:
        return ParseError.EMPTY.value if at == end else ParseError.NOT_JSON.value
    count, parent, depth, in_object = 0, 0, 0, False
    while True:
        if in_object and symbol == QUOTE:
            at, count = _plain_members(data, at, end, tape, count)
        node = tape[np.uint64(count)]
        if in_object:
            at = _name(data, at, end, node)
            if at < 0:
                return -at
            at, symbol = next_symbol(data, at, end)
        count += 1
        if symbol == _OPEN_OBJECT or symbol == _OPEN_ARRAY:  # noqa: SIM109 - `in` would be a loop
            if depth == MAX_DEPTH:
                return ParseError.TOO_DEEP.value
            in_object = symbol == _OPEN_OBJECT
            node.kind, node.start = OBJECT if in_object else ARRAY, at
            node.after, parent, depth = parent, count - 1, depth + 1  # the way out, until it closes
            closing = symbol + 2
            at, symbol = next_symbol(data, at + 1, end)
            if symbol != closing:
                continue
        else:
            node.after = count
            at = scan_scalar(data, at, end, symbol, node)
            if at < 0:
                return -at
            at, symbol = next_symbol(data, at, end)
        while symbol != _COMMA:
            if symbol != (_OPEN_OBJECT if in_object else _OPEN_ARRAY) + 2:
                return ParseError.NOT_JSON.value
            closed = tape[np.uint64(parent)]
            parent, closed.after, closed.end, depth = closed.after, count, at + 1, depth - 1
            at, symbol = next_symbol(data, at + 1, end)
            if depth == 0:
                return ParseError.NONE.value if at == end else ParseError.NOT_JSON.value
            in_object = tape[np.uint64(parent)].kind == OBJECT
        at, symbol = next_symbol(data, at + 1, end)


@inline
def peek(data: Bytes, at: int, end: int) -> int:
    return byte(data, at) if at < end else 0


@inline
def is_digit(symbol: int) -> bool:
    return ZERO <= symbol <= ZERO + 9


@inline
def hex_digit(symbol: int) -> int:
    """Its value, or -1."""
    letter = (symbol | _LOWER_CASE) - 0x61
    return symbol - ZERO if is_digit(symbol) else letter + 10 if 0 <= letter < 6 else -1


@inline
def number_end(data: Bytes, at: int, end: int) -> int:
    at += peek(data, at, end) == MINUS
    at = at + 1 if peek(data, at, end) == ZERO else _digits_end(data, at, end)
    if at >= 0 and peek(data, at, end) == POINT:
        at = _digits_end(data, at + 1, end)
    if at >= 0 and peek(data, at, end) | _LOWER_CASE == _SMALL_E:
        at = _digits_end(data, at + 1 + (peek(data, at + 1, end) in (PLUS, MINUS)), end)
    return at


@inline
def _digits_end(data: Bytes, start: int, end: int) -> int:
    at = start
    while is_digit(peek(data, at, end)):
        at += 1
    return at if at > start else _NOT_JSON


@inline
def next_symbol(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The next byte that is not white space, and its place."""
    symbol = peek(data, at, end)
    while symbol <= _SPACE and symbol in (_SPACE, 0x09, 0x0A, 0x0D):
        at += 1
        symbol = peek(data, at, end)
    return at, symbol


@inline
def _plain_members(data: Bytes, at: int, end: int, tape: Tape, count: int) -> tuple[int, int]:
    """A short cut through members such as `"site":"news",`: one mask finds the quotes of two."""
    spaced = byte(data, at - 1) == _SPACE  # as some producers write after each comma and colon
    gap, kept = 3 + spaced, np.uint64(0xFFFFFFFF if spaced else 0xFFFFFF)
    colon, comma = _SPACED_GAPS if spaced else _GAPS
    while at + WIDTH + 5 <= len(data):
        window, marks = at + 1, specials(data, at + 1)
        for member in range(2):
            name_end = window + first(marks)
            marks &= marks - 1
            marks &= marks - 1
            stop = window + first(marks)
            whole = marks != 0 and stop + gap <= end
            if not (
                whole
                and word(data, name_end, 4) & kept == colon
                and word(data, stop, 4) & kept == comma
            ):
                if member == 0:
                    return at, count
                break
            node = tape[np.uint64(count)]
            node.name_start, node.name_end, node.start, node.end = (
                at + 1,
                name_end,
                name_end + gap,
                stop,
            )
            node.after, node.kind, node.escaped, node.name_escaped = count + 1, STRING, False, False
            at, count = stop + gap - 1, count + 1
            marks &= marks - 1
            marks &= marks - 1
    return at, count


@inline
def _name(data: Bytes, at: int, end: int, node: Any) -> int:
    if peek(data, at, end) != QUOTE:
        return _NOT_JSON
    node.name_start = at + 1
    at, node.name_escaped = _string_end(data, at + 1, end)
    if at < 0:
        return at
    node.name_end = at - 1
    at, symbol = next_symbol(data, at, end)
    return at + 1 if symbol == _COLON else _NOT_JSON


@inline
def scan_scalar(data: Bytes, at: int, end: int, symbol: int, node: Any) -> int:
    if symbol == QUOTE:
        stop, node.escaped = _string_end(data, at + 1, end)
        node.kind, node.start, node.end = STRING, at + 1, stop - 1
        return stop
    letters = word(data, at, 4) if at + 4 <= end else np.uint64(0)
    if letters in (_TRUE, _NULL):
        node.kind, stop = NULL if letters == _NULL else BOOLEAN, at + 4
    elif letters == _FALS and peek(data, at + 4, end) == _SMALL_E:
        node.kind, stop = BOOLEAN, at + 5
    elif at + 3 <= end and word(data, at, 3) == _NAN:
        node.kind, stop = NULL, at + 3
    elif at + 8 + (symbol == MINUS) <= end and word(data, at + (symbol == MINUS), 8) == _INFINITY:
        node.kind, stop = NULL, at + 8 + (symbol == MINUS)
    else:
        node.kind, stop = NUMBER, number_end(data, at, end)
    node.start, node.end, node.escaped = at, stop, False
    return stop


@inline
def _string_end(data: Bytes, at: int, end: int) -> tuple[int, bool]:
    """The place after the closing quote, and whether there were escapes."""
    escaped = False
    while at >= 0:
        if at + WIDTH <= len(data):  # past `end`, the string is found to be unclosed
            plain = first(specials(data, at))
            at += plain
            if plain == WIDTH:
                continue
        symbol = peek(data, at, end)
        if symbol == QUOTE:
            return at + 1, escaped
        if symbol == BACKSLASH:
            at, escaped = _escape_end(data, at + 1, end), True
        elif symbol >= 0x80:
            at = _character_end(data, at, end)
        else:
            at = at + 1 if symbol >= 0x20 else _NOT_JSON
    return at, escaped


@inline
def _escape_end(data: Bytes, at: int, end: int) -> int:
    if peek(data, at, end) != _SMALL_U:
        return at + 1 if peek(data, at, end) in _SHORT_ESCAPES else _NOT_JSON
    for place in range(at + 1, at + 5):
        if hex_digit(peek(data, place, end)) < 0:
            return _NOT_JSON
    return at + 5


@inline
def _character_end(data: Bytes, at: int, end: int) -> int:
    """Table 3-7 of the Unicode Standard: well-formed UTF-8 byte sequences."""
    lead = byte(data, at)
    if not 0xC2 <= lead <= 0xF4:
        return _NOT_UTF8
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    stop = at + 2 + (lead >= 0xE0) + (lead >= 0xF0)
    for place in range(at + 1, stop):
        if not low <= peek(data, place, end) <= high:
            return _NOT_UTF8
        low, high = 0x80, 0xBF
    return stop
