"""Float32 matrix products for layers that fit in the cache, where BLAS spends half of its time packing them.

Each works on a tile that stays in vector registers. A tile that overhangs an edge repeats the last row.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from dubio.native.jit import inner

WIDTH = 16  # the long axis of every operand must be a multiple of this
_LANES, _TALL, _DOTS = 8, 6, (4, 3)
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), _LANES), ir.IntType(64)
_WIDE = ir.VectorType(ir.FloatType(), WIDTH)  # one register where they are that wide, and otherwise LLVM splits it
_FAST = ("contract", "reassoc")


class _Tile:
    """Writes the code for a grid of running sums."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, args: Any, shape: tuple[int, int], vector: Any
    ) -> None:
        self._builder, self._vector = builder, vector
        self.arrays = [context.make_array(signature.args[i])(context, builder, args[i]) for i in range(3)]
        zero = vector([0.0] * vector.count)
        self.sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(shape[1])] for _ in range(shape[0])]

    def length(self, array: int, axis: int) -> Any:
        return self._builder.extract_value(self.arrays[array].shape, axis)

    def clamped(self, first: Any, count: int, end: Any) -> list[Any]:
        builder, last = self._builder, self._builder.sub(end, _INDEX(1))
        indices = [builder.add(first, _INDEX(offset)) for offset in range(count)]
        return [builder.select(builder.icmp_signed("<", index, end), index, last) for index in indices]

    def at(self, array: int, row: Any, column: Any, kind: Any = None) -> Any:
        builder, strides = self._builder, self.arrays[array].strides
        # What is read as vectors is contiguous; a known stride makes better code.
        step = builder.extract_value(strides, 1) if kind else _INDEX(4)
        offset = builder.add(builder.mul(row, builder.extract_value(strides, 0)), builder.mul(column, step))
        start = builder.bitcast(self.arrays[array].data, ir.IntType(8).as_pointer())
        return builder.bitcast(builder.gep(start, [offset]), (kind or self._vector).as_pointer())

    def accumulate(self, row: int, left: Any, rights: list[Any]) -> None:
        builder = self._builder
        for total, right in zip(self.sums[row], rights, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.fmul(left, right, flags=_FAST), flags=_FAST), total)


def _shuffled(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _listed(context: Any, builder: Any, signature: Any, args: Any, whole: Any) -> tuple[Any, Any]:
    """Code for the count of the units that the fourth argument lists, and for the one at a position. None lists all."""
    if signature.args[3] == types.none:
        return whole, lambda position: position
    active = context.make_array(signature.args[3])(context, builder, args[3])
    return builder.extract_value(active.shape, 0), lambda position: builder.load(builder.gep(active.data, [position]))


@intrinsic
def _product_tile(_: Any, a: Any, b: Any, result: Any, active: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Tile(context, builder, signature, args, (_TALL, 1), _WIDE)
        count, unit_at = _listed(context, builder, signature, args, tile.length(1, 0))
        rows = tile.clamped(args[4], _TALL, tile.length(2, 0))
        with cgutils.for_range(builder, count) as loop:
            unit = unit_at(loop.index)
            rights = [builder.load(tile.at(1, unit, args[5]), align=4)]
            for position, at in enumerate(rows):
                number = builder.load(tile.at(0, at, unit, ir.FloatType()))
                first = builder.insert_element(_WIDE(ir.Undefined), number, _INDEX(0))
                tile.accumulate(position, _shuffled(builder, first, [0] * WIDTH), rights)
        for at, (total,) in zip(rows, tile.sums, strict=True):
            builder.store(builder.load(total), tile.at(2, at, args[5]), align=4)
        return context.get_dummy_value()

    return types.void(a, b, result, active, types.int64, types.int64), generate


@intrinsic
def _dots_tile(_: Any, a: Any, b: Any, result: Any, active: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Tile(context, builder, signature, args, _DOTS, _VECTOR)
        count, unit_at = _listed(context, builder, signature, args, tile.length(2, 0))
        rows = [unit_at(at) for at in tile.clamped(args[4], _DOTS[0], count)]
        columns = tile.clamped(args[5], _DOTS[1], tile.length(2, 1))
        with cgutils.for_range_slice(builder, _INDEX(0), tile.length(0, 1), _INDEX(_LANES)) as (index, _):
            rights = [builder.load(tile.at(1, at, index), align=4) for at in columns]
            for position, at in enumerate(rows):
                tile.accumulate(position, builder.load(tile.at(0, at, index), align=4), rights)
        for at, sums in zip(rows, tile.sums, strict=True):
            for other, total in zip(columns, sums, strict=True):
                value = builder.load(total)
                for half in (4, 2, 1):
                    parts = (_shuffled(builder, value, [*range(start, start + half)]) for start in (0, half))
                    value = builder.fadd(*parts)
                builder.store(builder.extract_element(value, _INDEX(0)), tile.at(2, at, other, ir.FloatType()))
        return context.get_dummy_value()

    return types.void(a, b, result, active, types.int64, types.int64), generate


@inner
def product(a: Any, b: Any, result: Any, active: Any) -> None:
    """`result = a[:, active] @ b[active]`, for `a` `[I, K]` with any strides and `b` `[K, B]`. None means all K."""
    for column in range(0, b.shape[1], WIDTH):
        for row in range(0, len(result), _TALL):
            _product_tile(a, b, result, active, row, column)


@inner
def dots(a: Any, b: Any, result: Any, active: Any) -> None:
    """`result[active] = a[active] @ b.T`, for `a` `[I, B]`, `b` `[J, B]` and a `result` with any strides."""
    for position in range(0, len(active), _DOTS[0]):
        for column in range(0, len(b), _DOTS[1]):
            _dots_tile(a, b, result, active, position, column)


@inner
def nonzero_rows(values: Any, found: Any) -> int:
    """Write the numbers of the rows that are not all zero to the start of `found`, and count them.

    A fifth to a half of the deeper ReLU units are off for a whole batch, and backpropagation can pass over those.
    """
    count = 0
    for row in range(len(values)):
        found[count] = row
        for column in range(values.shape[1]):
            if values[row, column] != 0:
                count += 1
                break
    return count
