"""What every compiled kernel shares: the decorators, a bit mixer and raw access to memory."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from stream_ftrl.compiling import KernelCompiler, StepCompiler, cached, for_all_constants

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INT64 = ir.IntType(64)
_STEP = {**_OPTIONS, "no_cpython_wrapper": True, "pipeline_class": StepCompiler}


def kernel(function: Function) -> Function:
    """Compile on first call, cache on disk if a folder is writable, and run without the GIL.

    It cannot make an array, so it counts no references. Its caller hands it all the room it needs.
    """
    return cast(Function, cached(numba.njit(**_OPTIONS, pipeline_class=KernelCompiler)(function)))


def subroutine(function: Function) -> Function:
    """A step of a kernel. Unless told, Numba would inline it if its first caller is `inline`."""
    return cast(Function, for_all_constants(numba.njit(**_STEP, forceinline=False)(function)))


def inline(function: Function) -> Function:
    """A small subroutine. LLVM inlines it, which compiles faster than Numba's inlining."""
    return cast(Function, for_all_constants(numba.njit(**_STEP, forceinline=True)(function)))


@inline
def mix64(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which every input bit moves every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def unit_interval(bits: np.uint64) -> float:
    """Read well-mixed bits as a uniform draw from [0, 1)."""
    return float(bits >> np.uint64(11)) * 2.0**-53


def address_of(context: Any, builder: Any, kind: Any, array: Any, at: Any, size: Any = None) -> Any:
    """For intrinsics. Under NUMBA_BOUNDSCHECK, `size` elements must exist there."""
    found = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck and size is not None:
        for place in (at, builder.add(at, size)):
            cgutils.do_boundscheck(context, builder, place, builder.add(found.nitems, _INT64(1)))
    return builder.bitcast(builder.gep(found.data, [at]), cgutils.voidptr_t)


def _byte(_typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = address_of(context, builder, data, arguments[0], arguments[1], _INT64(1))
        return builder.zext(builder.load(address), _INT64)

    return types.int64(data, types.int64), generate


def _word(_typing: Any, data: Any, at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = address_of(
            context, builder, data, arguments[0], arguments[1], _INT64(size.literal_value)
        )
        pointer = builder.bitcast(address, ir.IntType(8 * size.literal_value).as_pointer())
        return builder.zext(builder.load(pointer, align=1), _INT64)

    return types.uint64(data, types.int64, size), generate


def _copy_bytes(_typing: Any, source: Any, start: Any, end: Any, target: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        size = builder.sub(arguments[2], arguments[1])
        size = builder.select(cgutils.is_neg_int(builder, size), _INT64(0), size)
        origin = address_of(context, builder, source, arguments[0], arguments[1], size)
        place = address_of(context, builder, target, arguments[3], arguments[4], size)
        cgutils.raw_memcpy(builder, place, origin, size, 1)
        return builder.add(arguments[4], size)

    return types.int64(source, types.int64, types.int64, target, types.int64), generate


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address, int32 = address_of(context, builder, array, *arguments), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [address, int32(0), int32(3), int32(1)])  # read, keep, data

    return types.void(array, index), generate


byte: Callable[[Any, int], int] = intrinsic(_byte)
"""`byte(data, at)`, with no test for a negative place."""
word: Callable[[Any, int, int], np.uint64] = intrinsic(prefer_literal=True)(_word)
"""`word(data, at, size)`: a constant number of bytes, as a little-endian number."""
copy_bytes: Callable[[Any, int, int, Any, int], int] = intrinsic(_copy_bytes)
"""`copy_bytes(source, start, end, target, at)` returns the place after the copy."""
prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""`prefetch(array, i)` starts loading element i of a contiguous array, counted flat."""


# MERGED: Tests WIDTH bytes at once, in SIMD registers. Bit i of a mask stands for byte `at + i`.
#
# All WIDTH bytes must exist.

WIDTH = 64
_BYTES, _MASK = ir.VectorType(ir.IntType(8), WIDTH), ir.IntType(WIDTH)


def _load(context: Any, builder: Any, kind: Any, data: Any, at: Any) -> Any:
    start = address_of(context, builder, kind, data, at, ir.IntType(64)(WIDTH))
    return builder.load(builder.bitcast(start, _BYTES.as_pointer()), align=1)


def _mask_of(*tests: tuple[str, int]) -> Callable[[Any, int], int]:
    """Marks the bytes that pass any of the comparisons. They are signed: non-ASCII is negative."""

    def mask(_typing: Any, data: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            run, marks = _load(context, builder, data, *arguments), _MASK(0)
            for relation, symbol in tests:
                passed = builder.icmp_signed(relation, run, _BYTES([symbol] * WIDTH))
                marks = builder.or_(marks, builder.bitcast(passed, _MASK))
            return marks

        return types.int64(data, types.int64), generate

    compiled: Callable[[Any, int], int] = intrinsic(mask)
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
differences: Callable[[Any, int, Any, int], int] = intrinsic(_differences)
"""`differences(data, at, other, other_at)`"""
first: Callable[[int], int] = intrinsic(_first)
"""The place of a mask's first mark, or WIDTH."""
