"""Index arithmetic on row-major arrays."""

from functools import lru_cache

import numpy as np

Shape = tuple[int, ...]


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    """Strides in elements. An axis of length 1 gets 0, so that equal layouts compare equal."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if size > 1 else 0)
        step *= size
    return tuple(reversed(strides))


def axis_last(shape: Shape, inner: int) -> Shape:
    """The strides of a contiguous array whose axis `inner` varies fastest, with the others in row-major order."""
    order = sorted(range(len(shape)), key=lambda axis: axis == inner)
    strides = row_major(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def positions(shape: Shape, strides: Shape, offset: int) -> np.ndarray:
    """The flat position that each element of a strided view reads."""
    result = np.array(offset, dtype=np.int64)
    for size, stride in zip(shape, strides, strict=True):
        result = result[..., None] + stride * np.arange(size)
    return result


def as_strides(index: np.ndarray) -> tuple[Shape, int] | None:
    """The strides and offset that give `index`, if it is evenly spaced along every axis."""
    if index.size == 0:
        return (0,) * index.ndim, 0
    offset = int(index.flat[0])
    strides = tuple(int(index.flat[step]) - offset for step in row_major(index.shape))
    return (strides, offset) if np.array_equal(index, positions(index.shape, strides, offset)) else None


def _unravel(position: int, shape: Shape) -> list[int]:
    coordinates = []
    for size in reversed(shape):
        position, coordinate = divmod(position, size)
        coordinates.append(coordinate)
    return coordinates[::-1]


@lru_cache(maxsize=4096)
def axis_steps(base: Shape, shape: Shape, strides: Shape, offset: int) -> list[list[int]] | None:
    """A view in its base's coordinates: where it starts, then its step along each of its own axes.

    None if the view wraps from one of the base's rows to the next, as a reshape that merges axes does.
    """
    start = _unravel(offset, base)
    steps = [[to - at for to, at in zip(_unravel(offset + stride, base), start, strict=True)] for stride in strides]
    for axis, size in enumerate(base):
        reaches = [(length - 1) * step[axis] for length, step in zip(shape, steps, strict=True)]
        if start[axis] + sum(r for r in reaches if r < 0) < 0 or start[axis] + sum(r for r in reaches if r > 0) >= size:
            return None
    return [start, *steps]


def strides_under(steps: list[list[int]], layout: Shape) -> tuple[Shape, int]:
    """The strides and offset of the view with these `axis_steps`, when its base has the strides `layout`."""
    offset, *strides = (sum(a * b for a, b in zip(step, layout, strict=True)) for step in steps)
    return tuple(strides), offset
