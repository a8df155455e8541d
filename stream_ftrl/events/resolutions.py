"""A number at any scale: five categories, which are its float32's bits cut off at five places.

The steps run from a factor of 4 down to 0.2%. That takes no state, sample or logarithm, so every
scorer gets the same keys. The five entries are of one field, and stand from coarse to fine.
"""

import numpy as np

from stream_ftrl.batches import RESOLUTIONS, Bools, Features
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import inline

SHIFTS = (24, 22, 20, 17, 14)
GROUPING = 1
"""The resolution of crosses and slices: 16, 24, 32, 48, 64 and so on."""


@inline
def cell_of(value: float, shift: int) -> int:
    """The four bytes that spell a category: the bits that are kept, and the shift above them."""
    bits = int(np.int64(np.float32(value).view(np.uint32)))
    return (bits >> shift if bits & 0x7FFFFFFF else 0) | shift << 24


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


def range_of(value: float, name: str, key: int) -> str | None:
    """The range, such as `16..24`, if one of the value's resolutions has this key."""
    with np.errstate(over="ignore"):
        bits = int(np.float32(value or 0).view(np.uint32))
    for shift in SHIFTS:
        cell = bits >> shift
        if hash_text((cell | shift << 24).to_bytes(4, "little"), hash_text(name)) == key:
            ends = (np.array([cell, cell + 1], np.uint32) << shift).view(np.float32).tolist()
            return "..".join(f"{end:g}" for end in sorted(ends)) if cell else "0"
    return None
