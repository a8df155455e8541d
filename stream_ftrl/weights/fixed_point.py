"""q2.13: a weight in 16 bits (McMahan et al. 2013, section 4.2).

A sign, two bits before the point and thirteen after it cover -4 to 4 in steps of 2^-13. Rounding is

    code = floor(2^13 w + R),    R uniform on [0, 1)

so its error has mean zero. R is drawn from a salt, and the same value and salt give the same code.
"""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Hashes
from stream_ftrl.kernels import inline, kernel, mix64, unit_interval

STEP = 2.0**-13
LOWEST, HIGHEST = -(2**15) * STEP, (2**15 - 1) * STEP


def encode(values: Floats, salts: Hashes) -> NDArray[np.int16]:
    """The codes of values of any shape, each with its own salt."""
    if values.size != salts.size:
        raise ValueError("every value needs one salt")
    codes = np.empty(values.shape, np.int16)
    _encode(values.ravel(), salts.ravel(), codes.reshape(-1))
    return codes


def decode(codes: NDArray[np.int16]) -> Floats:
    return codes.astype(np.float32) * np.float32(STEP)


def overflows(values: Floats) -> Bools:
    return (values < LOWEST) | (values > HIGHEST)


@inline
def is_clipped(value: float) -> bool:
    return not LOWEST <= value <= HIGHEST


@inline
def encode_one(value: float, salt: np.uint64) -> np.int16:
    rounded = np.floor(value / STEP + unit_interval(mix64(salt)))
    return np.int16(min(max(rounded, LOWEST / STEP), HIGHEST / STEP))


@kernel
def _encode(values: Floats, salts: Hashes, codes: NDArray[np.int16]) -> None:
    for at in range(len(values)):
        codes[at] = encode_one(values[at], salts[at])
