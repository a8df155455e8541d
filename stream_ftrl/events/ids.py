"""The hash of an id. It is that of the id's canonical form, with a UUID in lower case.

A UUID is 32 hexadecimal digits, bare or in groups of 8-4-4-4-12. Clients such as iOS send it back
in upper case. In any other id, such as one in base64, case matters.
"""

import re
from string import hexdigits
from typing import Any

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.canonical import hash_buffer, plain_decimal, unescape
from stream_ftrl.events.scanner import MINUS, NUMBER
from stream_ftrl.events.xxh64 import xxh64
from stream_ftrl.kernels import byte, inline, subroutine, word

_UUID = re.compile(r"[0-9a-fA-F]{32}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_BARE = 32  # bytes
_GROUPED = 36
_HYPHENS = (8, 13, 18, 23)
_IS_HEX = np.array([chr(code) in hexdigits for code in range(256)], np.uint8)
_LOWER_CASE = 0x20  # a bit that digits, hyphens and small letters have, and capitals lack
_ALL_LOWER_CASE = np.uint64(0x2020202020202020)


def canonical_id(text: str) -> str:
    """Return the text that an id is hashed as, for callers in Python."""
    return text.lower() if _UUID.fullmatch(text) else text


@inline
def hash_id(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    """Return the hash of the id in a scanned number or string."""
    if node.kind == NUMBER or node.escaped:
        return _hash_rewritten(data, node, text, seed)
    return hash_id_bytes(data, node.start, node.end, text, seed)


@inline
def hash_id_bytes(data: Bytes, start: int, end: int, text: Bytes, seed: np.uint64) -> np.uint64:
    """Return the hash of the id from `start` up to `end`. `data` may be `text` itself."""
    if _may_need_lowering(data, start, end) and _is_uuid(data, start, end):
        return _hash_lowered(data, start, end, text, seed)
    return xxh64(data, start, end, seed)


@subroutine
def _hash_rewritten(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    if node.kind == NUMBER:
        return xxh64(text, 0, plain_decimal(data, node.start, node.end, text), seed)
    return hash_id_bytes(text, 0, unescape(data, node.start, node.end, text, 0), text, seed)


@inline
def _may_need_lowering(data: Bytes, start: int, end: int) -> bool:
    """Return whether the bytes are as many as a UUID's, and may have a capital among them."""
    if end - start != _BARE and end - start != _GROUPED:
        return False
    common_bits = word(data, end - 8, 8)
    for at in range(0, _BARE, 8):
        common_bits &= word(data, start + at, 8)
    return bool(common_bits & _ALL_LOWER_CASE != _ALL_LOWER_CASE)


@subroutine
def _is_uuid(data: Bytes, start: int, end: int) -> bool:
    """Return whether 32 or 36 bytes are a UUID."""
    if _count_hex(data, start, 4) < 4:  # nearly every other id is known by its start
        return False
    if end - start == _BARE:
        return _count_hex(data, start, _BARE) == _BARE
    for place in _HYPHENS:
        if byte(data, start + place) != MINUS:
            return False
    return _count_hex(data, start, _GROUPED) == _BARE


@inline
def _count_hex(data: Bytes, start: int, size: int) -> int:
    """Count the hexadecimal digits. It does not branch, since digits and letters come at random."""
    count = 0
    for place in range(size):
        count += byte(_IS_HEX, byte(data, start + place))
    return count


@subroutine
def _hash_lowered(data: Bytes, start: int, end: int, text: Bytes, seed: np.uint64) -> np.uint64:
    for place in range(end - start):
        text[np.uint64(place)] = byte(data, start + place) | _LOWER_CASE
    return hash_buffer(text, end - start, seed)
