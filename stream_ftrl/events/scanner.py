"""Checks one JSON record (RFC 8259) and notes where its values are, without building them.

The notes go on a *tape*: one node for each value, in the order of the text. Node 0 is the record.
A container's first member follows it directly, and `after` leads from any node to its sibling.
For `{"a":[1,2],"b":"x"}`:

    node  kind    name  text     after
    0     OBJECT        {...}    5
    1     ARRAY   a     [1,2]    4
    2     NUMBER        1        3
    3     NUMBER        2        4
    4     STRING  b     x        5

NaN and Infinity, which some producers write, are read as null.

A step of the scanner starts at the byte offset `at`. It returns the offset after what it has read,
or else a parse error, negated.
"""

from typing import Any, TypeAlias

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_RECORD_BYTES, ParseError
from stream_ftrl.kernels import WIDTH, byte, first, inline, specials, subroutine, word

Tape: TypeAlias = Any
NODE = np.dtype(
    [
        ("name_start", "i8"),  # the bytes of a member's name, without its quotes
        ("name_end", "i8"),
        ("start", "i8"),  # the bytes of the value: with its brackets, but without its quotes
        ("end", "i8"),
        ("after", "i4"),  # the first node that is not within this one
        ("kind", "u1"),
        ("escaped", "?"),  # whether the value has a backslash
        ("name_escaped", "?"),
    ],
    align=True,
)
NULL, BOOLEAN, NUMBER, STRING, ARRAY, OBJECT, ALIAS = range(7)
"""The kinds of node. Those below ARRAY are scalars.

An ALIAS is an array that stands for one of its elements, whose node is its `start`.
"""

QUOTE = ord('"')
BACKSLASH = ord("\\")
MINUS = ord("-")
PLUS = ord("+")
POINT = ord(".")
ZERO = ord("0")
TO_CLOSING = 2
"""From an opening bracket of either kind to its closing one, in ASCII."""
_SPACE = ord(" ")
_COMMA = ord(",")
_COLON = ord(":")
_OPEN_ARRAY = ord("[")
_OPEN_OBJECT = ord("{")
_SMALL_A = ord("a")
_SMALL_E = ord("e")
_SMALL_U = ord("u")
_LOWER_CASE = 0x20  # the bit that makes an ASCII letter small
_WHITE_SPACE = tuple(b" \t\n\r")
_SHORT_ESCAPES = tuple(b'"\\/bfnrt')

FRAMING_BYTES = 5
"""Confluent's framing before a record: a zero and a schema id."""
_NOT_JSON = -int(ParseError.NOT_JSON)
_NOT_UTF8 = -int(ParseError.NOT_UTF8)


def _as_word(text: bytes) -> np.uint64:
    """Return what `kernels.word` reads from these bytes."""
    return np.uint64(int.from_bytes(text, "little"))


_BYTE_ORDER_MARK = _as_word(b"\xef\xbb\xbf")
_TRUE = _as_word(b"true")
_FALS = _as_word(b"fals")
_NULL = _as_word(b"null")
_NAN = _as_word(b"NaN")
_INFINITY = _as_word(b"Infinity")
# What follows a name, and what follows a text, up to the next opening quote.
_GAPS = (_as_word(b'":"'), _as_word(b'","'))
_SPACED_GAPS = (_as_word(b'": "'), _as_word(b'", "'))


def tape_length(longest: int) -> int:
    """Return how many nodes any record of up to `longest` bytes may take, valid or not."""
    return min(longest, MAX_RECORD_BYTES) // 2 + MAX_DEPTH + 2


def new_tape(longest: int) -> Tape:
    return np.empty(tape_length(longest), NODE)


@inline
def scan(data: Bytes, start: int, end: int, tape: Tape) -> int:
    """Fill the tape, and return the record's parse error: 0 if it is valid."""
    return scan_until(data, start, end, end, tape)


@subroutine
def scan_until(data: Bytes, start: int, until: int, end: int, tape: Tape) -> int:
    """Scan a record as if it ended with the top-level member that has the byte at `until`.

    It needs no stack: until a container closes, its `after` holds the node of its parent.
    """
    if end - start > MAX_RECORD_BYTES:
        return ParseError.TOO_LARGE.value
    at = start
    if end - start >= 3 and word(data, start, 3) == _BYTE_ORDER_MARK:
        at = start + 3
    if end - start > FRAMING_BYTES and byte(data, start) == 0:
        at = start + FRAMING_BYTES
    at, symbol = next_symbol(data, at, end)
    if symbol != _OPEN_OBJECT:
        return ParseError.EMPTY.value if at == end else ParseError.NOT_JSON.value
    count = 0
    parent = 0
    depth = 0
    in_object = False
    while True:
        if in_object and symbol == QUOTE:
            at, count = _plain_members(data, at, until, tape, count)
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
            node.kind = OBJECT if in_object else ARRAY
            node.start = at
            node.after = parent
            parent = count - 1
            depth += 1
            closing = symbol + TO_CLOSING
            at, symbol = next_symbol(data, at + 1, end)
            if symbol != closing:
                continue
        else:
            node.after = count
            at = scan_scalar(data, at, end, symbol, node)
            if at < 0:
                return -at
            at, symbol = next_symbol(data, at, end)
        while symbol != _COMMA:  # only a closing bracket may stand here
            if symbol != (_OPEN_OBJECT if in_object else _OPEN_ARRAY) + TO_CLOSING:
                return ParseError.NOT_JSON.value
            closed = tape[np.uint64(parent)]
            parent = closed.after
            closed.after = count
            closed.end = at + 1
            depth -= 1
            at, symbol = next_symbol(data, at + 1, end)
            if depth == 0:
                return ParseError.NONE.value if at == end else ParseError.NOT_JSON.value
            in_object = tape[np.uint64(parent)].kind == OBJECT
        if at > until and depth == 1:
            tape[0].after = count
            tape[0].end = end
            return ParseError.NONE.value
        at, symbol = next_symbol(data, at + 1, end)


@inline
def peek(data: Bytes, at: int, end: int) -> int:
    """Return the byte at `at`, or 0 from `end` on."""
    return byte(data, at) if at < end else 0


@inline
def is_digit(symbol: int) -> bool:
    return ZERO <= symbol <= ZERO + 9


@inline
def hex_digit(symbol: int) -> int:
    """Return the value of a hexadecimal digit, or -1 for any other byte."""
    if is_digit(symbol):
        return symbol - ZERO
    letter = (symbol | _LOWER_CASE) - _SMALL_A
    return letter + 10 if 0 <= letter < 6 else -1


@inline
def is_nan_text(data: Bytes, node: Any) -> bool:
    """Return whether a value's text is `NaN`."""
    return bool(node.end - node.start == 3 and word(data, node.start, 3) == _NAN)


@inline
def number_end(data: Bytes, at: int, end: int) -> int:
    """Read a number: its sign, whole part, fraction and exponent."""
    at += peek(data, at, end) == MINUS
    at = at + 1 if peek(data, at, end) == ZERO else _digits_end(data, at, end)
    if at >= 0 and peek(data, at, end) == POINT:
        at = _digits_end(data, at + 1, end)
    if at >= 0 and peek(data, at, end) | _LOWER_CASE == _SMALL_E:
        signed = peek(data, at + 1, end) in (PLUS, MINUS)
        at = _digits_end(data, at + 1 + signed, end)
    return at


@inline
def _digits_end(data: Bytes, start: int, end: int) -> int:
    """Read one or more digits."""
    at = start
    while is_digit(peek(data, at, end)):
        at += 1
    return at if at > start else _NOT_JSON


@inline
def next_symbol(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the offset of the next byte that is not white space, and that byte."""
    symbol = peek(data, at, end)
    while symbol <= _SPACE and symbol in _WHITE_SPACE:
        at += 1
        symbol = peek(data, at, end)
    return at, symbol


@inline
def _plain_members(data: Bytes, at: int, end: int, tape: Tape, count: int) -> tuple[int, int]:
    """Read a run of members such as `"site":"news",`. Return the new offset and count of nodes.

    It is a short cut: one SIMD mask finds the quotes of two members. It stops at any other member.
    """
    spaced = byte(data, at - 1) == _SPACE  # as some producers write after each comma and colon
    gap = 3 + spaced
    gap_bits = np.uint64(0xFFFFFFFF if spaced else 0xFFFFFF)
    colon, comma = _SPACED_GAPS if spaced else _GAPS
    while at + WIDTH + 5 <= len(data):  # a quote, the mask's bytes, and a gap
        window = at + 1
        quotes = specials(data, window)  # any other special byte fails the test of the gaps
        for member in range(2):
            name_end = window + first(quotes)
            quotes &= quotes - 1  # drops the lowest bit: the name's closing quote
            quotes &= quotes - 1  # and the text's opening one
            stop = window + first(quotes)
            whole = quotes != 0 and stop + gap <= end
            if not (
                whole
                and word(data, name_end, 4) & gap_bits == colon
                and word(data, stop, 4) & gap_bits == comma
            ):
                if member == 0:
                    return at, count
                break
            node = tape[np.uint64(count)]
            node.name_start = at + 1
            node.name_end = name_end
            node.start = name_end + gap
            node.end = stop
            node.after = count + 1
            node.kind = STRING
            node.escaped = False
            node.name_escaped = False
            at = stop + gap - 1
            count += 1
            quotes &= quotes - 1
            quotes &= quotes - 1
    return at, count


@inline
def _name(data: Bytes, at: int, end: int, node: Any) -> int:
    """Read a member's name and its colon, and note the name in the node."""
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
    """Read the string, number, boolean or null whose first byte is `symbol` into the node."""
    if symbol == QUOTE:
        stop, node.escaped = _string_end(data, at + 1, end)
        node.kind = STRING
        node.start = at + 1
        node.end = stop - 1
        return stop
    letters = word(data, at, 4) if at + 4 <= end else np.uint64(0)
    after_sign = at + (symbol == MINUS)
    if letters in (_TRUE, _NULL):
        node.kind = NULL if letters == _NULL else BOOLEAN
        stop = at + 4
    elif letters == _FALS and peek(data, at + 4, end) == _SMALL_E:
        node.kind = BOOLEAN
        stop = at + 5
    elif at + 3 <= end and word(data, at, 3) == _NAN:
        node.kind = NULL
        stop = at + 3
    elif after_sign + 8 <= end and word(data, after_sign, 8) == _INFINITY:
        node.kind = NULL
        stop = after_sign + 8
    else:
        node.kind = NUMBER
        stop = number_end(data, at, end)
    node.start = at
    node.end = stop
    node.escaped = False
    return stop


@inline
def _string_end(data: Bytes, at: int, end: int) -> tuple[int, bool]:
    """Read a string through its closing quote. Also return whether it has escapes."""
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
            at = _escape_end(data, at + 1, end)
            escaped = True
        elif symbol >= 0x80:
            at = _character_end(data, at, end)
        else:
            at = at + 1 if symbol >= _SPACE else _NOT_JSON  # control characters need an escape
    return at, escaped


@inline
def _escape_end(data: Bytes, at: int, end: int) -> int:
    """Read what follows a backslash."""
    if peek(data, at, end) != _SMALL_U:
        return at + 1 if peek(data, at, end) in _SHORT_ESCAPES else _NOT_JSON
    for digit in range(at + 1, at + 5):
        if hex_digit(peek(data, digit, end)) < 0:
            return _NOT_JSON
    return at + 5


@inline
def _character_end(data: Bytes, at: int, end: int) -> int:
    """Read a character of two to four bytes.

    The ranges are from table 3-7 of the Unicode Standard: well-formed UTF-8 byte sequences.
    """
    lead = byte(data, at)
    if not 0xC2 <= lead <= 0xF4:
        return _NOT_UTF8
    low = 0x80
    high = 0xBF
    if lead == 0xE0:  # four leads narrow the range of the second byte
        low = 0xA0
    elif lead == 0xED:
        high = 0x9F
    elif lead == 0xF0:
        low = 0x90
    elif lead == 0xF4:
        high = 0x8F
    stop = at + 2 + (lead >= 0xE0) + (lead >= 0xF0)
    for following in range(at + 1, stop):
        if not low <= peek(data, following, end) <= high:
            return _NOT_UTF8
        low = 0x80
        high = 0xBF
    return stop
