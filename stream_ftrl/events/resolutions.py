"""A number at any scale: five categories, which are its float32's bits cut off at five places.

The steps run from a factor of 4 down to 0.2%. That takes no state, sample or logarithm, so every
scorer gets the same keys. The five entries are of one field, and stand from coarse to fine.
"""

import numpy as np

from stream_ftrl.batches import RESOLUTIONS, Bools, Bytes, Features
from stream_ftrl.events.xxh64 import hash_text, xxh64
from stream_ftrl.kernels import inline, kernel

SHIFTS = (24, 22, 20, 17, 14)
GROUPING = 1
"""The resolution of crosses and slices: 16, 24, 32, 48, 64 and so on."""


@inline
def cell_of(value: float, shift: int) -> int:
    bits = int(np.int64(np.float32(value).view(np.uint32)))
    return bits >> shift if bits & 0x7FFFFFFF else 0


@inline
def key_of(cell: int, shift: int, name: np.uint64, text: Bytes) -> np.uint64:
    text[0], text[1], text[2], text[3] = cell & 0xFF, cell >> 8 & 0xFF, cell >> 16, shift
    return xxh64(text, 0, 4, name)


def at_resolution(features: Features, resolution: int) -> Bools:
    """Marks all entries but those of a number's other resolutions."""
    follows = np.zeros(len(features.keys) + RESOLUTIONS, np.bool_)
    fields, size = features.fields, len(features.keys)
    follows[1:size] = (fields[1:] == fields[:-1]) & (features.values[1:] == 1)
    follows[features.starts] = False
    firsts = ~follows[:size]
    for later in range(1, RESOLUTIONS):
        firsts &= follows[later : size + later]
    kept, others = np.ones(size, np.bool_), np.delete(np.arange(RESOLUTIONS), resolution)
    kept[np.flatnonzero(firsts)[:, None] + others] = False
    return kept


def range_of(name: str, key: int) -> str | None:
    """Such as `16..24`. There are few enough categories to try them all."""
    seed, text = np.uint64(hash_text(name)), np.empty(4, np.uint8)
    for shift in SHIFTS:
        if (cell := _cell_with(np.uint64(key), shift, seed, text)) >= 0:
            ends = (np.array([cell, cell + 1], np.uint32) << shift).view(np.float32).tolist()
            return "..".join(f"{end:g}" for end in sorted(ends)) if cell else "0"
    return None


@kernel
def _cell_with(key: np.uint64, shift: int, name: np.uint64, text: Bytes) -> int:
    for cell in range(1 << 32 - shift):
        if key_of(cell, shift, name, text) == key:
            return cell
    return -1
