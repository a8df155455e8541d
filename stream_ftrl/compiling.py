"""How Numba compiles and caches kernels: with no needless work, and never from stale code.

This leans on Numba's internals, which is why its version has an upper bound.
"""

import gc
import hashlib
import re
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite.binding import Linkage
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.types.misc import unliteral

_IMPORT = re.compile(r"^from (stream_ftrl[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class StepCompiler(Compiler):  # type: ignore[misc]
    """Leaves optimising and machine code to the kernels that call a step.

    Numba would do both for each step, and again for each step that calls it.
    """

    def __init__(self, typing: Any, target: Any, _library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _StepLibrary(target.codegen(), "step"), *rest)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_no_entry)


class _StepLibrary(JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        """LLVM would copy subroutines into their callers, which only makes compiling slow."""
        for function in module.functions:
            own = not function.is_declaration and __package__ in function.name
            if own and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _no_entry(library: Any, *_: Any) -> Any:
    """Numba needs a distinct built-in function to know a step by. This one takes no arguments."""
    library.finalize()
    return object().__sizeof__


class KernelCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, _library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _KernelLibrary(target.codegen(), "kernel"), *rest)
        self.state.library.enable_object_caching()

    def compile_extra(self, function: Any) -> Any:
        """Collecting garbage among the compiler's objects would take a tenth of its time."""
        with ExitStack() as afterwards:
            if gc.isenabled():
                gc.disable()
                afterwards.callback(gc.enable)
            return super().compile_extra(function)


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """An array is passed as seven numbers, and LLVM drops the unused ones of a private step."""
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr and __package__ in function.name:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


def for_all_constants(step: Any) -> Any:
    """Numba would compile a step again for each constant that is passed to it."""
    resolve = step.get_call_template
    step.get_call_template = lambda kinds, named: resolve(tuple(map(unliteral, kinds)), named)
    return step


def cached(kernel: Any) -> Any:
    with suppress(RuntimeError):  # no folder is writable
        kernel._cache = _KernelCache(kernel.py_func)
    return kernel


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Numba would look only at the kernel's own file, and miss the steps inlined from others.
        self._cache_file._source_stamp = _fingerprint(function.__module__)

    def load_overload(self, signature: Any, target: Any) -> Any:
        """Numba would first import all that it can compile, which takes half a second."""
        return self._load_overload(signature, target)


@cache
def _fingerprint(module: str) -> bytes:
    """Of a module's source, and that of all it imports from this package, however indirectly."""
    modules = [module]
    for each in modules:
        modules += [name for name in _imports(each) if name not in modules]
    return hashlib.sha256("".join(map(_source, modules)).encode()).digest()


@cache
def _imports(module: str) -> list[str]:
    imported = []
    for parent, names in _IMPORT.findall(_source(module)):
        imported += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return list(filter(_source, dict.fromkeys(imported)))


@cache
def _source(module: str) -> str:
    path = Path(__file__).parents[1] / f"{module.replace('.', '/')}.py"
    return path.read_text("utf-8") if path.is_file() else ""
