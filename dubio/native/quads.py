"""Four floats in one register, for native loops over matrices too small for BLAS or for LLVM's own vectoriser.

Such loops pad the rows of their matrices to a multiple of four. Nothing here checks bounds.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dubio.native.indexing import address
from dubio.native.jit import inlined

_VECTOR = ir.VectorType(ir.DoubleType(), 4)
_LANE = ir.IntType(32)


class _Quad(types.Type):
    def __init__(self) -> None:
        super().__init__("quad")


@register_model(_Quad)
class _QuadModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_QUAD = _Quad()


def padded(size: int) -> int:
    return -(-size // 4) * 4


def pad(values: np.ndarray) -> np.ndarray:
    """A contiguous copy, with zeros to fill its last axis to a multiple of four."""
    result = np.zeros((*values.shape[:-1], padded(values.shape[-1])))
    result[..., : values.shape[-1]] = values
    return result


def _address(context: Any, builder: Any, kind: Any, args: Any) -> Any:
    return builder.bitcast(address(context, builder, kind, args[0], args[1:3]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + 4]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, matrix, args), align=8)

    return _QUAD(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[3], _address(context, builder, matrix, args), align=8)
        return context.get_dummy_value()

    return types.void(matrix, types.intp, types.intp, _QUAD), generate


@intrinsic
def quad(_: Any, value: Any) -> Any:
    """A number, four times over."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], _LANE(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_LANE, 4)([0] * 4))

    return _QUAD(types.float64), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (builder.extract_element(args[0], _LANE(lane)) for lane in range(4))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(_QUAD), generate


def _define(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda left, right: _QUAD if left == right == _QUAD else None)
    lower_builtin(symbol, _Quad, _Quad)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args, flags=("contract",))
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@inlined
def dot(left: Any, i: int, right: Any, j: int, width: int) -> float:
    """`left[i, :width] @ right[j, :width]`."""
    running = quad(0.0)
    for k in range(0, width, 4):
        running = running + load(left, i, k) * load(right, j, k)
    return total(running)
