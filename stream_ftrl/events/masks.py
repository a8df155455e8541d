"""Tests WIDTH bytes at once, in SIMD registers. Bit i of a mask stands for byte `at + i`.

All WIDTH bytes must exist.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Bytes
from stream_ftrl.kernels import address_of

WIDTH = 64
_BYTES, _MASK = ir.VectorType(ir.IntType(8), WIDTH), ir.IntType(WIDTH)


def _load(context: Any, builder: Any, kind: Any, data: Any, at: Any) -> Any:
    start = address_of(context, builder, kind, data, at, ir.IntType(64)(WIDTH))
    return builder.load(builder.bitcast(start, _BYTES.as_pointer()), align=1)


def _mask_of(*tests: tuple[str, int]) -> Callable[[Bytes, int], int]:
    """Marks the bytes that pass any of the comparisons. They are signed: non-ASCII is negative."""

    def mask(_typing: Any, data: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            run, marks = _load(context, builder, data, *arguments), _MASK(0)
            for relation, symbol in tests:
                passed = builder.icmp_signed(relation, run, _BYTES([symbol] * WIDTH))
                marks = builder.or_(marks, builder.bitcast(passed, _MASK))
            return marks

        return types.int64(data, types.int64), generate

    compiled: Callable[[Bytes, int], int] = intrinsic(mask)
    return compiled


def _differences(_typing: Any, data: Any, at: Any, other: Any, other_at: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        runs = (
            _load(context, builder, kind, *arguments[place : place + 2])
            for kind, place in ((data, 0), (other, 2))
        )
        return builder.bitcast(builder.icmp_signed("!=", *runs), _MASK)

    return types.int64(data, types.int64, other, types.int64), generate


def _first(_typing: Any, mask: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


specials = _mask_of(("==", ord('"')), ("==", ord("\\")), ("<", 0x20))
"""`specials(data, at)`: what is not plain in a JSON string, non-ASCII bytes included."""
newlines = _mask_of(("==", ord("\n")))
differences: Callable[[Bytes, int, Bytes, int], int] = intrinsic(_differences)
"""`differences(data, at, other, other_at)`"""
first: Callable[[int], int] = intrinsic(_first)
"""The place of a mask's first mark, or WIDTH."""
