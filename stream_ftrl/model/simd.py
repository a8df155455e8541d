"""A short float32 vector that kernels hold in SIMD registers, with arithmetic as in NumPy.

Numba unrolls a loop over eight factors into scalar code, so this type hands LLVM whole vectors
instead. Its width is read from the dtype of the array that it is loaded from. The factor count is
thereby part of a kernel's signature: a constant to the compiler, and a key of the disk cache.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes: TypeAlias = Any
"""Exists only inside kernels. `+`, `-`, `*` and `/` take another Lanes or a number."""

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Lanes{width}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(_FLOAT, self.width)


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, lanes.llvm)


register_model(_LanesType)(_LanesModel)


def _address(context: Any, builder: Any, field: Any, value: Any) -> Any:
    data = context.make_array(field)(context, builder, value).data
    return builder.bitcast(data, _LanesType(field.nitems).llvm.as_pointer())


def _spread(context: Any, builder: Any, lanes: _LanesType, kind: Any, value: Any) -> Any:
    """The value itself if it is a vector, else the number in every lane."""
    if kind == lanes:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(lanes.llvm(None), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes.width)(None))


def _call(builder: Any, name: str, width: int, result: Any, *values: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{width}f32")
    return builder.call(function, values, **options)


def _load(_typing: Any, field: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, field, arguments[0]), align=4)

    return _LanesType(field.nitems)(field), generate


def _store(_typing: Any, field: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], _address(context, builder, field, arguments[0]), align=4)

    return types.void(field, lanes), generate


def _zeros_like(_typing: Any, field: Any) -> Any:
    lanes = _LanesType(field.nitems)
    return lanes(field), lambda *_: lanes.llvm(None)


def _sqrt(_typing: Any, lanes: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.sqrt", lanes.width, lanes.llvm, arguments[0])

    return lanes(lanes), generate


def _total(_typing: Any, lanes: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        name, start = "llvm.vector.reduce.fadd", _FLOAT(-0.0)
        return _call(builder, name, lanes.width, _FLOAT, start, *arguments, fastmath=["reassoc"])

    return types.float32(lanes), generate


def _clip(_typing: Any, lanes: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values, high = arguments[0], _spread(context, builder, lanes, limit, arguments[1])
        low = builder.fneg(high)
        values = builder.select(builder.fcmp_ordered("<", values, high), values, high)
        return builder.select(builder.fcmp_ordered(">", values, low), values, low)

    return lanes(lanes, limit), generate


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    def result_type(left: Any, right: Any) -> _LanesType | None:
        return next((kind for kind in (left, right) if isinstance(kind, _LanesType)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(signature.args, arguments, strict=True)
        vectors = [_spread(context, builder, signature.return_type, *each) for each in operands]
        return getattr(builder, instruction)(*vectors)

    type_callable(symbol)(lambda _context: result_type)
    lower_builtin(symbol, _LanesType, _LanesType)(generate)
    lower_builtin(symbol, _LanesType, types.Number)(generate)
    lower_builtin(symbol, types.Number, _LanesType)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

load: Callable[[Any], Lanes] = intrinsic(_load)
"""`load(record.field)`, for a field that is a float32 array."""
store: Callable[[Any, Lanes], None] = intrinsic(_store)
zeros_like: Callable[[Any], Lanes] = intrinsic(_zeros_like)
sqrt: Callable[[Lanes], Lanes] = intrinsic(_sqrt)
total: Callable[[Lanes], Any] = intrinsic(_total)
"""The sum of the lanes, as a float32."""
clip: Callable[[Lanes, Any], Lanes] = intrinsic(_clip)
"""`clip(lanes, limit)` keeps each lane within plus and minus the limit, even a NaN."""
