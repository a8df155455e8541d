"""Steps over the plain bytes of a JSON string sixteen at a time, in SIMD registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Bytes

WIDTH = 16
_BYTES = ir.VectorType(ir.IntType(8), WIDTH)


def _plain_run(_typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.gep(
            context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]]
        )
        run = builder.load(builder.bitcast(first, _BYTES.as_pointer()), align=1)
        marks = builder.icmp_signed("<", run, _BYTES([0x20] * WIDTH))  # non-ASCII is negative
        for symbol in b'"\\':
            marks = builder.or_(marks, builder.icmp_signed("==", run, _BYTES([symbol] * WIDTH)))
        count = builder.cttz(builder.bitcast(marks, ir.IntType(WIDTH)), ir.IntType(1)(0))
        return builder.zext(count, ir.IntType(64))

    return types.int64(data, types.int64), generate


plain_run: Callable[[Bytes, int], int] = intrinsic(_plain_run)
"""`plain_run(data, at)`: how many of the next WIDTH bytes, which must exist, come before a quote,
a backslash, a control byte or a non-ASCII one."""
