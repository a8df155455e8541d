"""What every compiled kernel shares: the decorators, a bit mixer and a prefetch hint."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import unliteral
from numba.extending import intrinsic

_IMPORT = re.compile(r"^from (stream_ftrl[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
Function = TypeVar("Function", bound=Callable[..., Any])
_STEP = {"nogil": True, "error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile on first call, cache on disk if a folder is writable, and run without the GIL."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no such folder
        compiled.enable_caching()
        # Numba would look only at the kernel's own file, and miss the steps inlined from others.
        compiled._cache._cache_file._source_stamp = _fingerprint(function.__module__)
    return cast(Function, compiled)


@cache
def _fingerprint(module: str) -> bytes:
    """Of a module's source, and that of all it imports from this package, however indirectly."""
    modules = [module]
    for each in modules:
        for parent, names in _IMPORT.findall(_source(each)):
            imported = [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
            modules += [name for name in imported if name not in modules and _source(name)]
    return hashlib.sha256("".join(map(_source, modules)).encode()).digest()


@cache
def _source(module: str) -> str:
    path = Path(__file__).parents[1] / f"{module.replace('.', '/')}.py"
    return path.read_text("utf-8") if path.is_file() else ""


def subroutine(function: Function) -> Function:
    """A step of a kernel. It cannot allocate, and so need not count references to its arrays."""
    return cast(Function, _for_all_constants(numba.njit(**_STEP)(function)))


def inline(function: Function) -> Function:
    """A small subroutine. LLVM inlines it, which compiles faster than Numba's inlining."""
    return cast(Function, _for_all_constants(numba.njit(**_STEP, forceinline=True)(function)))


def _for_all_constants(step: Any) -> Any:
    """Numba would compile a step again for each constant that is passed to it."""
    resolve = step.get_call_template
    step.get_call_template = lambda kinds, named: resolve(tuple(map(unliteral, kinds)), named)
    return step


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


@inline
def copy_bytes(source: Any, start: int, end: int, target: Any, at: int) -> int:
    """Returns the place after the copy."""
    for step in range(end - start):
        target[np.uint64(at + step)] = source[np.uint64(start + step)]
    return at + end - start


@kernel
def grown(old: Any, size: int) -> Any:
    new = np.empty(size, old.dtype)
    for at in range(len(old)):
        new[at] = old[at]
    return new


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [address, int32(0), int32(3), int32(1)])  # read, keep, data

    return types.void(array, index), generate


prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""`prefetch(array, i)` starts loading element i of a contiguous array, counted flat."""
