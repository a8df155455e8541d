"""A short float32 vector that kernels hold in SIMD registers, with arithmetic as in NumPy.

Numba unrolls a loop over eight factors into scalar code, so this type hands LLVM whole vectors
instead. Its width is read from the dtype of the array that it is loaded from. The factor count is
thereby part of a kernel's signature: a constant to the compiler, and a key of the disk cache.

The operations that kernels call are at the end of this file. Each is a Numba intrinsic: a function
of its arguments' types, which returns the signature and a generator of LLVM instructions.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector: TypeAlias = Any
"""Exists only inside kernels. `+`, `-`, `*` and `/` take another Vector or a number."""

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    """A Vector's type in Numba."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector{width}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(_FLOAT, self.width)


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Has Numba hold a Vector as one LLVM value."""

    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


register_model(_VectorType)(_VectorModel)


def _address(context: Any, builder: Any, field: Any, value: Any) -> Any:
    """Return a pointer to a record's array field, as to one vector."""
    data = context.make_array(field)(context, builder, value).data
    return builder.bitcast(data, _VectorType(field.nitems).llvm.as_pointer())


def _broadcast(context: Any, builder: Any, vector: _VectorType, kind: Any, value: Any) -> Any:
    """Return the value itself if it is a vector, else the number in every element."""
    if kind == vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(vector.llvm(None), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.width)(None))


def _call(builder: Any, name: str, width: int, result: Any, *values: Any, **options: Any) -> Any:
    """Call an LLVM intrinsic for vectors of this width."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{width}f32")
    return builder.call(function, values, **options)


def _load(_typing: Any, field: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, field, arguments[0]), align=4)

    return _VectorType(field.nitems)(field), generate


def _store(_typing: Any, field: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], _address(context, builder, field, arguments[0]), align=4)

    return types.void(field, vector), generate


def _zeros_like(_typing: Any, field: Any) -> Any:
    vector = _VectorType(field.nitems)
    return vector(field), lambda *_: vector.llvm(None)


def _sqrt(_typing: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.sqrt", vector.width, vector.llvm, arguments[0])

    return vector(vector), generate


def _total(_typing: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        name = "llvm.vector.reduce.fadd"
        start = _FLOAT(-0.0)
        return _call(builder, name, vector.width, _FLOAT, start, *arguments, fastmath=["reassoc"])

    return types.float32(vector), generate


def _clip(_typing: Any, vector: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = arguments[0]
        high = _broadcast(context, builder, vector, limit, arguments[1])
        low = builder.fneg(high)
        values = builder.select(builder.fcmp_ordered("<", values, high), values, high)
        return builder.select(builder.fcmp_ordered(">", values, low), values, low)

    return vector(vector, limit), generate


def _at_least(_typing: Any, vector: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = arguments[0]
        low = _broadcast(context, builder, vector, limit, arguments[1])
        return builder.select(builder.fcmp_ordered(">", low, values), low, values)

    return vector(vector, limit), generate


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    """Define an operator between two vectors, and between a vector and a number."""

    def result_type(left: Any, right: Any) -> _VectorType | None:
        return next((kind for kind in (left, right) if isinstance(kind, _VectorType)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(signature.args, arguments, strict=True)
        vectors = [_broadcast(context, builder, signature.return_type, *each) for each in operands]
        return getattr(builder, instruction)(*vectors)

    type_callable(symbol)(lambda _context: result_type)
    lower_builtin(symbol, _VectorType, _VectorType)(generate)
    lower_builtin(symbol, _VectorType, types.Number)(generate)
    lower_builtin(symbol, types.Number, _VectorType)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

load: Callable[[Any], Vector] = intrinsic(_load)
"""`load(record.field)` reads a field that is a float32 array."""
store: Callable[[Any, Vector], None] = intrinsic(_store)
"""`store(record.field, vector)` writes one."""
zeros_like: Callable[[Any], Vector] = intrinsic(_zeros_like)
"""`zeros_like(record.field)` is as wide as the field."""
sqrt: Callable[[Vector], Vector] = intrinsic(_sqrt)
total: Callable[[Vector], Any] = intrinsic(_total)
"""`total(vector)` sums the elements, as a float32."""
at_least: Callable[[Vector, Any], Vector] = intrinsic(_at_least)
"""`at_least(vector, limit)` raises each element that is below the limit to it."""
clip: Callable[[Vector, Any], Vector] = intrinsic(_clip)
"""`clip(vector, limit)` keeps each element within plus and minus the limit, even a NaN."""
