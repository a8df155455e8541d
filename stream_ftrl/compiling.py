"""How Numba compiles and caches kernels: with no needless work, and never from stale code.

This leans on Numba's internals, which is why its version has an upper bound.
"""

import ast
import gc
import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite.binding import Linkage
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.typed_passes import IRLegalization, NopythonRewrites
from numba.core.types.misc import unliteral
from numba.core.untyped_passes import InlineClosureLikes

_PACKAGE = Path(__file__).parent
_DEFINITION = re.compile(rb"\n\n\n(?:def |class |@)")
_NEEDLESS = InlineClosureLikes, NopythonRewrites, IRLegalization
"""For closures, array expressions and the release of references, of which kernels have none."""


class _Compiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        self.state.targetctx = self.state.targetctx.subtarget(get_abi_sizeof=_size_of)
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0] not in _NEEDLESS]
        pipeline.finalize()
        return [pipeline]


@cache
def _size_of(kind: Any) -> int:
    """Numba would have LLVM parse a module for each variable."""
    return int(cpu_target.target_context.get_abi_sizeof(kind))


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Numba would set up LLVM's passes for each mere declaration too."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                builder = self._codegen._pass_builder()
                builder.getFunctionPassManager().run(function, builder)


class StepCompiler(_Compiler):
    """Leaves optimising and machine code to the kernels that call a step.

    Numba would do both for each step, and again for each step that calls it.
    """

    def __init__(self, typing: Any, target: Any, _library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _StepLibrary(target.codegen(), "step"), *rest)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_no_entry)


class _StepLibrary(_Library):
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


class KernelCompiler(_Compiler):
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


class _KernelLibrary(_Library):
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
        self._cache_file._source_stamp = _fingerprint(Path(inspect.getfile(function)))

    def load_overload(self, signature: Any, target: Any) -> Any:
        """Numba would first import all that it can compile, which takes half a second."""
        return self._load_overload(signature, target)


@cache
def _fingerprint(file: Path) -> bytes:
    """Of a module's source, and that of all it imports from this package, however indirectly."""
    files = {file}
    while new := {imported for each in files for imported in _imports(each)} - files:
        files |= new
    return hashlib.sha256(b"\0".join(each.read_bytes() for each in sorted(files))).digest()


@cache
def _imports(file: Path) -> list[Path]:
    modules = []
    for node in _statements(_parse_imports(file.read_bytes())):
        if isinstance(node, ast.Import):  # `import a.b` also binds `a`
            for parts in (alias.name.split(".") for alias in node.names):
                modules += [_PACKAGE.parent.joinpath(*parts[: n + 1]) for n in range(len(parts))]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else _PACKAGE.parent
            parent = base.joinpath(*(node.module or "").split("."))
            modules += [parent, *(parent / alias.name for alias in node.names if parent.is_dir())]
    own = (module for module in modules if module.is_relative_to(_PACKAGE))
    files = (file for module in own for file in (module.with_suffix(".py"), module / "__init__.py"))
    return list(filter(Path.is_file, files))


def _parse_imports(source: bytes) -> ast.AST:
    """The definitions after the last `import` have none, and would take most of the time."""
    if rest := _DEFINITION.search(source, source.rfind(b"import")):
        with suppress(SyntaxError):  # the cut fell inside a string
            return ast.parse(source[: rest.start()])
    return ast.parse(source)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. `ast.walk` would spend most of its time in expressions."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, block, ()):
            yield statement
            yield from _statements(statement)
