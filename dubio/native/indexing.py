"""Short LLVM for the elements and views of arrays.

Numba passes an array through the stack at each use, and branches twelve times to take a slice.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

INDEX = ir.IntType(64)
_MEMINFO, _PARENT, _SIZE, _ITEM_SIZE, _DATA, SHAPE, _STRIDES = range(7)  # the fields of an array


def constant(value: Any) -> int | None:
    return value.constant if isinstance(value, ir.Constant) and isinstance(value.constant, int) else None


def mark_natural(value: Any) -> None:
    """Say that an instruction's result is never negative, so that as an index it need not count from the end."""
    value.is_natural = True


def is_natural(value: Any) -> bool:
    return hasattr(value, "is_natural") if (known := constant(value)) is None else known >= 0


def at_least_zero(builder: Any, value: Any) -> Any:
    if is_natural(value):
        return value
    return builder.select(builder.icmp_signed(">", value, INDEX(0)), value, INDEX(0))


def is_simple(array: Any, index: Any) -> bool:
    """Whether these types are an ordinary array of numbers, and integers or slices without steps."""
    if type(array) is not types.Array or not array.aligned or not isinstance(array.dtype, types.Number | types.Boolean):
        return False
    parts = index if isinstance(index, types.BaseTuple) else [index]
    return len(parts) > 0 and all(types.unliteral(part) in (types.int64, types.slice2_type) for part in parts)


def _axes(builder: Any, array: Any, field: int, axes: Any) -> list[Any]:
    numbers = builder.extract_value(array, field)
    return [builder.extract_value(numbers, axis) for axis in axes]


def address(context: Any, builder: Any, kind: Any, array: Any, indices: list[Any]) -> Any:
    """Of the element at these `indices`, none of them negative, of an `array` whose Numba type is `kind`."""
    data = builder.extract_value(array, _DATA)
    if kind.layout != "C":
        shape, strides = (_axes(builder, array, field, range(kind.ndim)) for field in (SHAPE, _STRIDES))
        return cgutils.get_item_pointer2(context, builder, data, shape, strides, kind.layout, indices)
    lengths, offsets = _axes(builder, array, SHAPE, range(1, kind.ndim)), []
    for axis, index in enumerate(indices):
        offsets.append(builder.mul(index, reduce(builder.mul, lengths[axis:])) if lengths[axis:] else index)
    return builder.gep(data, [reduce(builder.add, offsets)])


class Selection:
    """The part of an `array`, of Numba type `kind`, that `indices` choose on its leading axes."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, indices: list[Any]) -> None:
        self._context, self._builder, self._array = context, builder, array
        firsts = []
        self._kept = {}  # the length of each axis that stays
        for axis, length in enumerate(_axes(builder, array, SHAPE, range(kind.ndim))):
            if axis >= len(indices):
                self._kept[axis] = length
            elif isinstance(indices[axis].type, ir.IntType):
                firsts.append(self._wrapped(indices[axis], length))
            else:
                start, stop = (self._clipped(builder.extract_value(indices[axis], end), length) for end in range(2))
                firsts.append(start)
                self._kept[axis] = at_least_zero(builder, builder.sub(stop, start))
        self.pointer = address(context, builder, kind, array, firsts)
        self.is_element = not self._kept

    def _wrapped(self, index: Any, length: Any) -> Any:
        if is_natural(index):
            return index
        builder = self._builder
        return builder.select(builder.icmp_signed("<", index, INDEX(0)), builder.add(index, length), index)

    def _clipped(self, bound: Any, length: Any) -> Any:
        bound = at_least_zero(self._builder, self._wrapped(bound, length))
        return self._builder.select(self._builder.icmp_signed("<", bound, length), bound, length)

    def read(self, kind: Any) -> Any:
        """The element, or the view, whose Numba type is `kind`."""
        builder, shape, size = self._builder, list(self._kept.values()), INDEX(1)
        if self.is_element:
            return self._context.unpack_value(builder, kind, self.pointer)
        for length in shape:
            size = builder.mul(size, length, flags=["nsw"])
        meminfo, parent, item_size = (
            builder.extract_value(self._array, field) for field in (_MEMINFO, _PARENT, _ITEM_SIZE)
        )
        axes = (
            cgutils.pack_array(builder, part) for part in (shape, _axes(builder, self._array, _STRIDES, self._kept))
        )
        return builder.record(
            self._context.get_value_type(kind), [meminfo, parent, size, item_size, self.pointer, *axes]
        )
