"""The products of backpropagation, over only those units whose derivative is not zero throughout the batch.

A fifth to a half of the deeper ReLU units are off for a whole batch. The tiles are those of `networks/products.py`.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from dubio.compiler.native import inner
from dubio.inference.networks.products import _DOTS, _INDEX, _LANES, _TALL, _VECTOR, WIDTH, _shuffled, _Tile


@inner
def list_live(slopes: Any, room: Any) -> int:
    """Write the numbers of the rows that are not all zero to the start of `room`, and count them."""
    count = 0
    for row in range(len(slopes)):
        room[count] = row
        for column in range(slopes.shape[1]):
            if slopes[row, column] != 0:
                count += 1
                break
    return count


def _listed(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Code for the length of the fourth argument, and for reading it at a position."""
    live = context.make_array(signature.args[3])(context, builder, args[3])
    return builder.extract_value(live.shape, 0), lambda position: builder.load(builder.gep(live.data, [position]))


@intrinsic
def _product_tile(_: Any, a: Any, b: Any, result: Any, live: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Tile(context, builder, signature, args, (_TALL, WIDTH // _LANES))
        count, unit_at = _listed(context, builder, signature, args)
        rows = tile.clamped(args[4], _TALL, tile.length(2, 0))
        columns = [builder.add(args[5], _INDEX(offset)) for offset in range(0, WIDTH, _LANES)]
        with cgutils.for_range(builder, count) as loop:
            unit = unit_at(loop.index)
            rights = [builder.load(tile.at(1, unit, at), align=4) for at in columns]
            for position, at in enumerate(rows):
                number = builder.load(tile.at(0, unit, at, ir.FloatType()))
                first = builder.insert_element(_VECTOR(ir.Undefined), number, _INDEX(0))
                tile.accumulate(position, _shuffled(builder, first, [0] * _LANES), rights)
        for at, sums in zip(rows, tile.sums, strict=True):
            for start, total in zip(columns, sums, strict=True):
                builder.store(builder.load(total), tile.at(2, at, start), align=4)
        return context.get_dummy_value()

    return types.void(a, b, result, live, types.int64, types.int64), generate


@intrinsic
def _dots_tile(_: Any, a: Any, b: Any, result: Any, live: Any, position: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Tile(context, builder, signature, args, _DOTS)
        count, unit_at = _listed(context, builder, signature, args)
        rows = [unit_at(at) for at in tile.clamped(args[4], _DOTS[0], count)]
        columns = tile.clamped(args[5], _DOTS[1], tile.length(2, 1))
        with cgutils.for_range_slice(builder, _INDEX(0), tile.length(0, 1), _INDEX(_LANES)) as (index, _):
            rights = [builder.load(tile.at(1, at, index), align=4) for at in columns]
            for place, at in enumerate(rows):
                tile.accumulate(place, builder.load(tile.at(0, at, index), align=4), rights)
        for at, sums in zip(rows, tile.sums, strict=True):
            for other, total in zip(columns, sums, strict=True):
                value = builder.load(total)
                for half in (4, 2, 1):
                    parts = (_shuffled(builder, value, [*range(start, start + half)]) for start in (0, half))
                    value = builder.fadd(*parts)
                builder.store(builder.extract_element(value, _INDEX(0)), tile.at(2, at, other, ir.FloatType()))
        return context.get_dummy_value()

    return types.void(a, b, result, live, types.int64, types.int64), generate


@inner
def live_product(a: Any, b: Any, result: Any, live: Any) -> None:
    """`result = a[live].T @ b[live]`, for `a` `[K, I]` and `b` `[K, B]`."""
    for column in range(0, b.shape[1], WIDTH):
        for row in range(0, len(result), _TALL):
            _product_tile(a, b, result, live, row, column)


@inner
def live_dots(a: Any, b: Any, result: Any, live: Any) -> None:
    """`result[live] = a[live] @ b.T`, for `a` `[I, B]` and `b` `[J, B]`."""
    for position in range(0, len(live), _DOTS[0]):
        for column in range(0, len(b), _DOTS[1]):
            _dots_tile(a, b, result, live, position, column)
