"""The hash function of keys and ids: XXH64, after the xxHash specification by Yann Collet.

It is written out here so that kernels can inline it.
"""

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.kernels import inline, kernel, subroutine, word

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
NO_SEED = np.uint64(0)


@inline
def _rotate(bits: np.uint64, by: int) -> np.uint64:
    return (bits << np.uint64(by)) | (bits >> np.uint64(64 - by))


@inline
def _round(accumulator: np.uint64, lane: np.uint64) -> np.uint64:
    """Mix 8 bytes of input, a lane in the specification's words, into an accumulator."""
    return _rotate(accumulator + lane * _PRIME_2, 31) * _PRIME_1


@subroutine
def _stripes(data: Bytes, at: int, end: int, seed: np.uint64) -> np.uint64:
    """Hash the input's whole stripes of 32 bytes in four accumulators, and merge those."""
    a = seed + _PRIME_1 + _PRIME_2
    b = seed + _PRIME_2
    c = seed
    d = seed - _PRIME_1
    while at + 32 <= end:
        a = _round(a, word(data, at, 8))
        b = _round(b, word(data, at + 8, 8))
        c = _round(c, word(data, at + 16, 8))
        d = _round(d, word(data, at + 24, 8))
        at += 32
    bits = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for accumulator in (a, b, c, d):
        bits = (bits ^ _round(NO_SEED, accumulator)) * _PRIME_1 + _PRIME_4
    return bits


@inline
def xxh64(data: Bytes, start: int, end: int, seed: np.uint64) -> np.uint64:
    """Return the hash of the bytes from `start` up to `end`."""
    at = end - ((end - start) & 31)  # after the last whole stripe
    bits = _stripes(data, start, end, seed) if at > start else seed + _PRIME_5
    bits += np.uint64(end - start)
    while at + 8 <= end:
        bits = _rotate(bits ^ _round(NO_SEED, word(data, at, 8)), 27) * _PRIME_1 + _PRIME_4
        at += 8
    if at + 4 <= end:
        bits = _rotate(bits ^ word(data, at, 4) * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
        at += 4
    while at < end:
        bits = _rotate(bits ^ word(data, at, 1) * _PRIME_5, 11) * _PRIME_1
        at += 1
    bits = (bits ^ (bits >> np.uint64(33))) * _PRIME_2
    bits = (bits ^ (bits >> np.uint64(29))) * _PRIME_3
    return bits ^ (bits >> np.uint64(32))


@kernel
def _hash_all(data: Bytes, seed: np.uint64) -> np.uint64:
    return xxh64(data, 0, len(data), seed)


def hash_text(text: str | bytes, seed: int = 0) -> int:
    """Return the hash of bytes, or of a string's UTF-8, for callers in Python."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return int(_hash_all(np.frombuffer(data, np.uint8), np.uint64(seed)))
