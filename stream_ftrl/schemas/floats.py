"""Floats as the shortest decimals that read back the same, by Giulietti's Schubfach method.

So a `float` of 0.1 has the key of JSON's 0.1, and not that of 0.10000000149011612.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Bytes
from stream_ftrl.kernels import inline, subroutine
from stream_ftrl.schemas.scalars import (
    MINUS,
    POINT,
    SMALL_E,
    TENS,
    put,
    write_digits,
    write_integer,
    write_null,
)

_LOWEST_POWER = -292


def _leading_bits(power: int) -> tuple[int, int]:
    """The first 128 bits of a power of ten, rounded up."""
    shift = 127 - (power * 1741647 >> 19)
    above, below = 10 ** max(power, 0) << max(shift, 0), 10 ** max(-power, 0) << max(-shift, 0)
    bits: int = -(-above // below)
    return divmod(bits, 2**64)


_POWERS = np.array([_leading_bits(power) for power in range(_LOWEST_POWER, 325)], np.uint64)


def _high_half(_typing: Any, _one: Any, _other: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


_product_high: Callable[[Any, Any], Any] = intrinsic(_high_half)


@subroutine
def write_float(bits: int, width: int, out: Bytes, size: int) -> int:
    """An IEEE 754 number of 4 or 8 bytes. NaN and the infinities are null."""
    places, top = (23, 0xFF) if width == 4 else (52, 0x7FF)
    fraction, exponent = bits & (1 << places) - 1, bits >> places & top
    if exponent == top:
        return write_null(out, size)
    put(MINUS, out, size)
    size += bits >> 8 * width - 1 & 1
    digits = power = 0
    if fraction or exponent:
        significand, twos = fraction | (exponent > 0) << places, max(exponent, 1) - top // 2
        digits, power = _shortest(significand, twos - places, fraction == 0 and exponent > 1)
    while power < 0 and digits % 10 == 0:
        digits, power = digits // 10, power + 1
    if not -18 <= power <= 0:
        return write_integer(power, out, put(SMALL_E, out, write_digits(digits, 1, out, size)))
    size = put(POINT, out, write_digits(digits // TENS[-power], 1, out, size))
    return write_digits(digits % TENS[-power], max(-power, 1), out, size)


@inline
def _shortest(significand: int, twos: int, nearer_below: bool) -> tuple[int, int]:
    """Digits and a power of ten. The number and its rounding interval are counted in quarters."""
    power = twos * 1262611 - 524031 * nearer_below >> 22
    shift, odd = twos + (-power * 1741647 >> 19) + 1, significand & 1
    lower = _scaled(4 * significand - 2 + nearer_below << shift, -power) + odd
    upper = _scaled(4 * significand + 2 << shift, -power) - odd
    exact = _scaled(4 * significand << shift, -power)
    digits, fewer = exact >> 2, exact // 40
    down, up = lower <= 40 * fewer, 40 * fewer + 40 <= upper
    if digits >= 10 and down != up:
        return fewer + up, power + 1
    down, up = lower <= 4 * digits, 4 * digits + 4 <= upper
    if down == up:
        up = exact + (digits & 1) > 4 * digits + 2  # to the nearest, and a tie to the even
    return digits + up, power


@inline
def _scaled(number: int, power: int) -> Any:
    """Times a power of ten's leading bits, and odd if that is not exact."""
    high, low = _POWERS[power - _LOWEST_POWER, 0], _POWERS[power - _LOWEST_POWER, 1]
    factor = np.uint64(number)
    carried = _product_high(low, factor)
    middle = high * factor + carried
    return np.int64(_product_high(high, factor)) + (middle < carried) | (middle > np.uint64(1))
