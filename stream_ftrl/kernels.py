"""What every compiled kernel shares: the decorators, a bit mixer and raw access to memory.

The hot loops are Python functions that Numba compiles to machine code. Python calls a `@kernel`,
and a kernel calls its steps, each a `@subroutine` or `@inline`. None of them allocates.

The rest are *intrinsics*: operations that Python cannot express, written in LLVM's IR, for compiled
code to call. Each is a function that takes the arguments' types, and returns a signature and a
`generate` that emits the instructions. They check bounds only under NUMBA_BOUNDSCHECK.

Some test a SIMD vector of WIDTH bytes at once, all of which must exist. They return a *mask*, whose
bit i stands for the byte at `at + i`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from stream_ftrl.compiling import KernelCompiler, StepCompiler, cached, for_all_constants

Function = TypeVar("Function", bound=Callable[..., Any])

WIDTH = 64
"""The bytes in a SIMD vector, and so the bits in a mask."""

_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_STEP = {**_OPTIONS, "no_cpython_wrapper": True, "pipeline_class": StepCompiler}
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.IntType(8), WIDTH)
_MASK = ir.IntType(WIDTH)


def kernel(function: Function) -> Function:
    """Compile on first call, cache on disk if a folder is writable, and run without the GIL.

    A kernel cannot make an array, so it counts no references. Its caller hands it every buffer.
    """
    return cast(Function, cached(numba.njit(**_OPTIONS, pipeline_class=KernelCompiler)(function)))


def subroutine(function: Function) -> Function:
    """Compile a step that kernels call, and do not copy into themselves.

    Unless told, Numba would inline it if its first caller is `inline`.
    """
    return cast(Function, for_all_constants(numba.njit(**_STEP, forceinline=False)(function)))


def inline(function: Function) -> Function:
    """Compile a small step into each caller. LLVM inlines it, which is faster than Numba."""
    return cast(Function, for_all_constants(numba.njit(**_STEP, forceinline=True)(function)))


@inline
def mix64(bits: np.uint64) -> np.uint64:
    """Return SplitMix64's finaliser: a bijection in which each input bit moves all output bits."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def unit_interval(bits: np.uint64) -> float:
    """Read well-mixed bits as a uniform draw from [0, 1)."""
    return float(bits >> np.uint64(11)) * 2.0**-53


def address_of(context: Any, builder: Any, kind: Any, array: Any, at: Any, size: Any = None) -> Any:
    """Emit the address of `array[at]`, for an intrinsic.

    Under NUMBA_BOUNDSCHECK, `size` elements must exist there.
    """
    found = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck and size is not None:
        for index in (at, builder.add(at, size)):
            cgutils.do_boundscheck(context, builder, index, builder.add(found.nitems, _INT64(1)))
    return builder.bitcast(builder.gep(found.data, [at]), cgutils.voidptr_t)


def _byte(_typing: Any, data_type: Any, _at_type: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data, at = arguments
        address = address_of(context, builder, data_type, data, at, _INT64(1))
        return builder.zext(builder.load(address), _INT64)

    return types.int64(data_type, types.int64), generate


def _word(_typing: Any, data_type: Any, _at_type: Any, size_type: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data, at, _ = arguments
        size = size_type.literal_value
        address = address_of(context, builder, data_type, data, at, _INT64(size))
        pointer = builder.bitcast(address, ir.IntType(8 * size).as_pointer())
        return builder.zext(builder.load(pointer, align=1), _INT64)

    return types.uint64(data_type, types.int64, size_type), generate


def _copy_bytes(
    _typing: Any,
    source_type: Any,
    _start_type: Any,
    _end_type: Any,
    target_type: Any,
    _at_type: Any,
) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source, start, end, target, at = arguments
        size = builder.sub(end, start)
        size = builder.select(cgutils.is_neg_int(builder, size), _INT64(0), size)
        origin = address_of(context, builder, source_type, source, start, size)
        destination = address_of(context, builder, target_type, target, at, size)
        cgutils.raw_memcpy(builder, destination, origin, size, 1)
        return builder.add(at, size)

    return types.int64(source_type, types.int64, types.int64, target_type, types.int64), generate


def _prefetch(_typing: Any, array_type: Any, index_type: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        array, index = arguments
        address = address_of(context, builder, array_type, array, index)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [address, _INT32(0), _INT32(3), _INT32(1)])  # read, keep, data

    return types.void(array_type, index_type), generate


byte: Callable[[Any, int], int] = intrinsic(_byte)
"""`byte(data, at)` returns `data[at]`, with no test for a negative index."""
word: Callable[[Any, int, int], np.uint64] = intrinsic(prefer_literal=True)(_word)
"""`word(data, at, size)` returns a constant number of bytes as a little-endian number."""
copy_bytes: Callable[[Any, int, int, Any, int], int] = intrinsic(_copy_bytes)
"""`copy_bytes(source, start, end, target, at)` copies, and returns the index after the copy."""
prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""`prefetch(array, i)` starts loading element i of a contiguous array, counted flat."""


def _load_vector(context: Any, builder: Any, kind: Any, data: Any, at: Any) -> Any:
    start = address_of(context, builder, kind, data, at, _INT64(WIDTH))
    return builder.load(builder.bitcast(start, _VECTOR.as_pointer()), align=1)


def _mask_of(*tests: tuple[str, int]) -> Callable[[Any, int], int]:
    """Return an intrinsic whose mask has the bytes that pass any of the comparisons.

    They are signed, so a non-ASCII byte is negative.
    """

    def mask(_typing: Any, data_type: Any, _at_type: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            data, at = arguments
            vector = _load_vector(context, builder, data_type, data, at)
            bits = _MASK(0)
            for relation, symbol in tests:
                passed = builder.icmp_signed(relation, vector, _VECTOR([symbol] * WIDTH))
                bits = builder.or_(bits, builder.bitcast(passed, _MASK))
            return bits

        return types.int64(data_type, types.int64), generate

    compiled: Callable[[Any, int], int] = intrinsic(mask)
    return compiled


def _differences(
    _typing: Any, data_type: Any, _at_type: Any, other_type: Any, _other_at_type: Any
) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data, at, other, other_at = arguments
        vector = _load_vector(context, builder, data_type, data, at)
        other_vector = _load_vector(context, builder, other_type, other, other_at)
        return builder.bitcast(builder.icmp_signed("!=", vector, other_vector), _MASK)

    return types.int64(data_type, types.int64, other_type, types.int64), generate


def _first(_typing: Any, _mask_type: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (mask,) = arguments
        return builder.cttz(mask, ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _equals(_typing: Any, data_type: Any, _at_type: Any, _symbol_type: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data, at, symbol = arguments
        vector = _load_vector(context, builder, data_type, data, at)
        one = builder.insert_element(vector, builder.trunc(symbol, _VECTOR.element), _INT32(0))
        everywhere = builder.shuffle_vector(one, one, ir.VectorType(_INT32, WIDTH)(None))
        return builder.bitcast(builder.icmp_signed("==", vector, everywhere), _MASK)

    return types.int64(data_type, types.int64, types.int64), generate


def _last(_typing: Any, _mask_type: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (mask,) = arguments
        return builder.sub(_MASK(WIDTH - 1), builder.ctlz(mask, ir.IntType(1)(0)))

    return types.int64(types.int64), generate


def _count_bits(_typing: Any, _mask_type: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(*arguments)

    return types.int64(types.int64), generate


specials = _mask_of(("==", ord('"')), ("==", ord("\\")), ("<", 0x20))
"""`specials(data, at)` returns the mask of what is not plain in a JSON string, non-ASCII too."""
equals: Callable[[Any, int, int], int] = intrinsic(_equals)
"""`equals(data, at, symbol)` returns the mask of the bytes that are `symbol`."""
differences: Callable[[Any, int, Any, int], int] = intrinsic(_differences)
"""`differences(data, at, other, other_at)` returns the mask of the bytes that differ."""
first: Callable[[int], int] = intrinsic(_first)
"""`first(mask)` returns the index of the lowest bit that is set, or WIDTH if none is."""
last: Callable[[int], int] = intrinsic(_last)
"""`last(mask)` returns the index of the highest bit that is set, or -1 if none is."""
count_bits: Callable[[int], int] = intrinsic(_count_bits)
