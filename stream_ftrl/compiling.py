"""How Numba compiles and caches kernels: with no needless work, and never from stale code.

This is the one module that leans on Numba's private internals, which is why Numba's version has an
upper bound. The rest of the package uses the decorators of `kernels.py`.

**Compiling.** A *kernel* is called from Python, and a *step* only from compiled code. Numba would
optimise each step and make machine code for it. Here that is done once, for the whole kernel.

**Caching.** Each signature of a kernel is kept in one file, in the folder that Numba would choose:

    MODULE.KERNEL.BUILD.VARIANT.kernel

BUILD is a hash of the source and of the libraries that compile it. VARIANT is a hash of what may
differ among the users of one build: the signature, the CPU, Python and Numba's options. The file
begins with a SHA-256 of its name and the rest of its bytes, and is loaded only if that is right.
So a file that is missing, damaged or stale is just a miss, and is compiled and saved anew. There is
no index to keep in step, and files appear by atomic rename, so processes may share a folder.
Saving removes the files of the module's other builds.
"""

import ast
import gc
import hashlib
import inspect
import pickle
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import Linkage, parse_assembly
from numba.core import config, serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.typed_passes import IRLegalization, NopythonRewrites
from numba.core.types.containers import BaseNamedTuple, BaseTuple
from numba.core.types.misc import unliteral
from numba.core.untyped_passes import InlineClosureLikes

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(rb"import\b")
_DEFINITION = re.compile(rb"\n\n\n(?:def |class |@)")
_NEEDLESS_PASSES = InlineClosureLikes, NopythonRewrites, IRLegalization
"""For closures, array expressions and the release of references, of which kernels have none."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CACHE_SUFFIXES = (".kernel", ".part", ".nbi", ".nbc")
"""Of a finished file, of an unfinished one, and of Numba's own, which release 0.2.0 wrote."""


class _Compiler(Compiler):  # type: ignore[misc]
    """Numba's compiler, without the passes that kernels do not need."""

    def define_pipelines(self) -> list[Any]:
        self.state.targetctx = self.state.targetctx.subtarget(get_abi_sizeof=_size_of)
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (stage, title) for stage, title in pipeline.passes if stage not in _NEEDLESS_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


@cache
def _size_of(kind: Any) -> int:
    """Return an LLVM type's size. Uncached, LLVM would parse a module for each variable."""
    return int(cpu_target.target_context.get_abi_sizeof(kind))


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Optimise each defined function. Numba would set up passes for declarations too."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                builder = self._codegen._pass_builder()
                builder.getFunctionPassManager().run(function, builder)


class StepCompiler(_Compiler):
    """Compiles a step to LLVM's IR, and leaves optimising and machine code to its kernels.

    Numba would do both for each step, and again for each step that calls it.
    """

    def __init__(self, typing: Any, target: Any, _library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _StepLibrary(target.codegen(), "step"), *rest)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_no_entry)


class _StepLibrary(_Library):
    def add_ir_module(self, module: Any) -> None:
        """Add a module, and forbid inlining its subroutines, which only makes compiling slow."""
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
    """Return a dummy entry point for a step, which Python never calls.

    Numba needs a distinct built-in function to know a step by. This one takes no arguments.
    """
    library.finalize()
    return object().__sizeof__


class KernelCompiler(_Compiler):
    """Compiles a kernel, with all the steps that it calls, to machine code."""

    def __init__(self, typing: Any, target: Any, _library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _KernelLibrary(target.codegen(), "kernel"), *rest)
        self.state.library.enable_object_caching()

    def compile_extra(self, function: Any) -> Any:
        """Compile with the garbage collector off, since it would take a tenth of the time."""
        with ExitStack() as afterwards:
            if gc.isenabled():
                gc.disable()
                afterwards.callback(gc.enable)
            return super().compile_extra(function)


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """Make the steps private, and then optimise.

        An array is passed as seven numbers, and LLVM drops the unused ones of a private step.
        """
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr and __package__ in function.name:
                function.linkage = Linkage.internal
        super()._optimize_final_module()

    def serialize_using_object_code(self) -> Any:
        """Return the machine code, with only the names of its functions in place of the IR.

        Parsing the IR would take most of the time to load, and only a compiled caller needs it.
        """
        name, kind, (machine_code, _) = super().serialize_using_object_code()
        names = ir.Module()
        for function in self._final_module.functions:
            if not function.is_declaration:
                ir.GlobalVariable(names, ir.IntType(8), function.name).initializer = ir.IntType(8)(
                    0
                )
        return name, kind, (machine_code, parse_assembly(str(names)).as_bitcode())


def for_all_constants(step: Any) -> Any:
    """Make one compiled step serve all constant arguments. Numba would compile it for each."""
    resolve = step.get_call_template
    step.get_call_template = lambda kinds, named: resolve(tuple(map(unliteral, kinds)), named)
    return step


def cached(kernel: Any) -> Any:
    """Give a kernel a cache on disk, if any folder is writable. Only Python may call it."""

    def refuse(*_: Any) -> None:
        raise TypeError(f"compiled code cannot call the kernel {kernel.__name__}: make it a step")

    kernel.get_call_template = refuse
    with suppress(RuntimeError):  # none is
        kernel._cache = _KernelCache(kernel.py_func)
    return kernel


class _KernelCache(NullCache):  # type: ignore[misc]
    """The files of one kernel. Numba calls a kernel compiled for one signature an *overload*."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._numba = CompileResultCacheImpl(function)  # picks the folder, and packs machine code
        self._folder = Path(self._numba.locator.get_cache_path())
        self._source = Path(inspect.getfile(function))
        # Now, since an upgrade may replace the source before the kernel is first called.
        self._build = _build_of(self._source)

    def load_overload(self, signature: Any, target: Any) -> Any:
        """Return the compiled kernel, or None if no file holds it whole.

        Numba's cache would first import all that it can compile, which takes half a second.
        """
        file = self._file(signature, target.codegen())
        try:
            stored = memoryview(file.read_bytes())
        except OSError:
            return None
        payload = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(file, payload):
            return None
        return self._numba.rebuild(target, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save a compiled kernel if the disk allows. If not, the next start compiles it again."""
        if not self._numba.check_cachable(compiled):
            return
        file = self._file(signature, compiled.codegen)
        payload = serialize.dumps(self._numba.reduce(compiled))
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._remove_outdated()  # first, since it may free the space
            _write_atomically(file, _checksum(file, payload) + payload)

    def _file(self, signature: Any, codegen: Any) -> Path:
        """Return the file for this signature, on this CPU and with these options."""
        variant = _short_hash(
            self._function.__module__,
            self._function.__code__.co_firstlineno,  # two kernels may have one name
            self._function.__code__.co_code,
            [_describe(kind) for kind in signature],
            codegen.magic_tuple(),  # the platform, the CPU and its features
            sys.implementation.cache_tag,
            config.BOUNDSCHECK,
            config.OPT,
        )
        name = f"{self._source.stem}.{self._function.__name__}.{self._build}.{variant}.kernel"
        return self._folder / name

    def _remove_outdated(self) -> None:
        """Remove the files of this module's other builds, and those of modules that are gone."""
        for file in self._folder.iterdir():
            if file.suffix not in _CACHE_SUFFIXES:
                continue
            module, *rest = file.name.split(".")
            is_superseded = module == self._source.stem and self._build not in rest
            if is_superseded or not self._source.with_name(f"{module}.py").exists():
                with suppress(OSError):  # another process was first, or another user owns it
                    file.unlink()


def _checksum(file: Path, payload: bytes | memoryview) -> bytes:
    """Return the SHA-256 of a file's name and payload. The name says what it was made from."""
    checksum = hashlib.sha256(file.name.encode())
    checksum.update(payload)
    return checksum.digest()


def _write_atomically(file: Path, data: bytes) -> None:
    """Replace a file at one stroke, and remove the unfinished copies that any writer has left.

    A writer that is still at work on this same file then fails, and loses nothing by it.
    """
    unfinished = file.with_name(f"{file.name}.{secrets.token_hex(8)}.part")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    for abandoned in file.parent.glob(f"{file.name}.*.part"):
        abandoned.unlink(missing_ok=True)


def _describe(kind: Any) -> Any:
    """Return what tells a Numba type from others. Its name alone omits a named tuple's fields."""
    if not isinstance(kind, BaseTuple):
        return kind.name
    members = [_describe(member) for member in kind.types]
    if isinstance(kind, BaseNamedTuple):
        return kind.instance_class.__module__, kind.name, kind.fields, members
    return members


def _short_hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def _build_of(file: Path) -> str:
    """Return a hash of the source that a module's kernels are made from, and of the compilers.

    The source is the module's and that of all it imports from this package, however indirectly.
    Numba would look only at the kernel's own file, and miss the steps inlined from others.
    """
    files = {str(file)}
    while new := set().union(*map(_imports, files)) - files:
        files |= new
    source = hashlib.sha256(b"\0".join(map(_source_of, sorted(files)))).digest()
    return _short_hash(source, numba.__version__, llvmlite.__version__, np.__version__)


@cache
def _source_of(file: str) -> bytes:
    """Return a file's text. Files go by strings here, since paths are slow to hash and to join."""
    return Path(file).read_bytes()


@cache
def _imports(file: str) -> set[str]:
    """Return the files of this package that a module imports directly."""
    modules = []
    for node in _statements(_parse_imports(_source_of(file))):
        if isinstance(node, ast.Import):  # `import a.b` also binds `a`
            for parts in (alias.name.split(".") for alias in node.names):
                modules += [".".join(parts[: n + 1]) for n in range(len(parts))]
        elif isinstance(node, ast.ImportFrom):
            parent = ".".join(filter(None, [_base_of(file, node.level), node.module]))
            modules.append(parent)
            if _is_package(parent):  # the names may be modules too
                modules += [f"{parent}.{alias.name}" for alias in node.names]
    return set().union(*map(_files_of, modules))


def _base_of(file: str, level: int) -> str:
    """Return the package that an import's leading dots stand for, or none if it is not this one."""
    folder = Path(file).parents[level - 1] if level else None
    if not folder or not folder.is_relative_to(_PACKAGE):
        return ""
    return ".".join(folder.relative_to(_PACKAGE.parent).parts)


@cache
def _is_package(module: str) -> bool:
    return _PACKAGE.parent.joinpath(*module.split(".")).is_dir()


@cache
def _files_of(module: str) -> list[str]:
    """Return the file of a module or a package by its dotted name, if it is a part of this one."""
    top, *inner = module.split(".")
    if top != _PACKAGE.name:
        return []
    path = _PACKAGE.joinpath(*inner)
    return [str(file) for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()]


def _parse_imports(source: bytes) -> ast.AST:
    """Parse a module as far as its last `import`. The rest would take most of the time."""
    last = max((found.start() for found in _IMPORT.finditer(source)), default=0)
    if rest := _DEFINITION.search(source, last):
        with suppress(SyntaxError):  # the cut fell inside a string
            return ast.parse(source[: rest.start()])
    return ast.parse(source)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements at any depth. `ast.walk` would spend its time in expressions."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, block, ()):
            yield statement
            yield from _statements(statement)
