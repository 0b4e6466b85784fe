"""Writes a schedule as one LLVM function: `entry(inputs, outputs, work, data)`, all pointers to float64.

Constants go in `data` rather than in the code, so the same code serves other data of the same shapes.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from dubio.compiler import graph
from dubio.compiler.assembly import Assembly, Value
from dubio.compiler.codegen import team
from dubio.compiler.codegen.chunks import Region, in_regions
from dubio.compiler.codegen.schedule import LANES, Loop, LoopStatement, is_elementwise_use, schedule, vector_axis
from dubio.compiler.elementary import greater_or_nan
from dubio.compiler.graph import Node
from dubio.compiler.strides import Shape, axis_last, row_major

_SMALL = 64  # elements; in a loop's body, arrays up to this size are local and their loops are unrolled
_COMBINE: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "add": (Value.__add__, 0.0),
    "max": (greater_or_nan, -math.inf),
}


@dataclass(frozen=True)
class Lowered:
    assembly: str
    data: np.ndarray
    work_size: int
    cost: int  # roughly the arithmetic in one call
    chunks: int  # the most threads that it can use


def aligned_zeros(size: int) -> np.ndarray:
    """Starting on a cache line, so that neither a vector nor a short row of data straddles two."""
    memory = np.zeros(size + LANES)
    return memory[-memory.ctypes.data // 8 % LANES :][:size]


def _start_for(size: int, used: int) -> int:
    return used + (-used % LANES if size >= LANES else 0)


def lower(output: Node) -> Lowered:
    """`output` is the accumulation that fills the function's outputs."""
    memory = _Memory(code := Assembly())
    with code.function(f"@entry({team.PARAMETERS})"):
        writer = _GraphWriter(memory, output, Value(code, "%outputs", 1, "ptr"), None)
        cost = writer.write()
    data = aligned_zeros(memory.data_size)
    for start, values in memory.data.items():
        data[start : start + values.size] = values
    return Lowered(code.text(), data, memory.work_size, cost, writer.chunks)


class _Memory:
    """The function's two blocks of memory: one for what it computes, and one for its constants."""

    def __init__(self, code: Assembly) -> None:
        self.code, self.data_size, self.work_size = code, 0, team.HEADER
        self.data: dict[int, np.ndarray] = {}
        self._constants: dict[object, int] = {}

    def at(self, block: str, start: int) -> Value:
        return self.code.offset(Value(self.code, f"%{block}", 1, "ptr"), start)

    def reserve(self, size: int) -> int:
        start = _start_for(size, self.work_size)
        self.work_size = start + size
        return start

    def allocate(self, size: int) -> Value:
        return self.at("work", self.reserve(size))

    def embed(self, key: object, values: np.ndarray) -> Value:
        if key not in self._constants:
            start = self._constants[key] = _start_for(values.size, self.data_size)
            self.data[start] = np.ascontiguousarray(values).reshape(-1).view(np.float64)
            self.data_size = start + values.size
        return self.at("data", self._constants[key])


class _GraphWriter:
    """Where every array of one graph lives, and the loops around their statements.

    The body of a scan is a graph of its own, whose leaves are `bound` to pointers.
    """

    def __init__(self, memory: _Memory, output: Node, target: Value, bound: dict[Node, Value] | None) -> None:
        self.memory, self.code, self.schedule = memory, memory.code, schedule(output, bound or ())
        self.scalars: dict[Node, Value] = {}
        self._is_body, self._cost, self.chunks = bound is not None, 0, 1
        self._cleared: set[Node] = set()
        self._pointers = {output: target} | (bound or {})
        self._starts: dict[Node, int] = {}  # in the work block
        self._part: tuple[Value, Value] | None = None  # of each vector axis, while a chunk is written
        for array in self.schedule.stored:
            if array is not output and self._is_body and array.size <= _SMALL:
                self._pointers[array] = self.code.array(array.size)
            elif array is not output:
                self._starts[array] = memory.reserve(array.size)

    def write(self) -> int:
        """Returns roughly the arithmetic that was written."""
        for part in self.schedule.loops if self._is_body else in_regions(self.schedule):
            if isinstance(part, Region):
                self._write_region(part)
            else:
                self._write_loop(part)
        return self._cost + sum(_cost(node) for loop in self.schedule.loops for node, _ in loop.statements)

    def write_body(self, output: Node, target: Value, bound: dict[Node, Value], repeats: int) -> None:
        local = self.code.array(output.size) if output.size <= _SMALL else target
        self._cost += repeats * _GraphWriter(self.memory, output, local, bound).write()
        if local is not target:
            self.code.copy(local, target, output.size)

    def pointer(self, array: Node, offset: int = 0) -> Value:
        if array in self._pointers:
            return self.code.offset(self._pointers[array], offset)
        if array in self._starts:
            return self.memory.at("work", self._starts[array] + offset)
        if array.op == "constant":
            return self.memory.embed(array, array.detail)
        return self.memory.at("inputs", array.detail + offset)

    def locate(self, array: Node, shape: Shape, strides: Shape, offset: int) -> tuple[Value, Shape]:
        strides, offset = self.schedule.locate(array, shape, strides, offset)
        return self.pointer(array, offset), strides

    def _write_region(self, region: Region) -> None:
        code, self.chunks = self.code, max(self.chunks, region.chunks)
        targets = dict.fromkeys(target for loop in region.loops for _, target in loop.statements if target is not None)
        tiled = [t for t in targets if t not in self._cleared and t.detail == "add" and region.tile(t)]
        for target in targets:
            if target not in self._cleared and target not in tiled:
                self._clear(target)
        self._cleared.update(targets)
        slots = {scalar: self.memory.reserve(1) for scalar in region.uses.owners if scalar in self.scalars}
        for scalar, slot in slots.items():
            code.store(self.scalars[scalar], self.memory.at("work", slot))
        # Whole cache lines, so that threads share none.
        widths = {array: array.size + -array.size % LANES for array in region.shared}
        copies = {array: self.memory.reserve(region.chunks * width) for array, width in widths.items()}

        def copy_of(array: Node, chunk: Value) -> Value:
            return code.offset(self.memory.at("work", copies[array]), chunk * widths[array])

        with team.for_each_chunk(code, region.chunks, self.memory.allocate(2)) as chunk:
            inner, start = copy.copy(self), chunk * region.span
            stop = chunk.binary("icmp slt", region.chunks - 1).select(start + region.span, region.length)
            inner.scalars = {scalar: code.load(self.memory.at("work", slot)) for scalar, slot in slots.items()}
            inner._part, inner._pointers = (start, stop), self._pointers | {a: copy_of(a, chunk) for a in copies}
            for array in copies:
                inner._clear(array)
            for array in tiled:
                tile = region.tile(array)
                with code.loop(array.size, tile * region.length) as block:
                    code.zero(code.offset(inner.pointer(array), block + start * tile), (stop - start) * tile)
            for loop in region.loops:
                inner._write_loop(loop)
        for array in copies:
            with code.loop(region.chunks) as chunk:
                total, own = self.pointer(array), copy_of(array, chunk)
                for index, width in self._vectors(array.size):
                    values = [code.load(code.offset(pointer, index), width) for pointer in (total, own)]
                    code.store(_COMBINE[array.detail][0](*values), code.offset(total, index))

    def _write_loop(self, loop: Loop) -> None:
        for _, target in loop.statements:
            if target is not None and target not in self._cleared:
                self._clear(target)
        if not loop.domain:
            _LoopBodyWriter(self, {}, 0, 1, {}).write(loop)
            return
        axis = vector_axis(loop.domain)
        others = {other: size for other, size in enumerate(loop.domain) if other != axis}
        if self._is_body and math.prod(loop.domain) <= _SMALL:
            for index in product(*map(range, others.values())):
                self._write_row(
                    loop, axis, {a: self.code.literal(i, 1, "i64") for a, i in zip(others, index, strict=True)}
                )
            return
        with ExitStack() as nest:
            self._write_row(loop, axis, {a: nest.enter_context(self.code.loop(size)) for a, size in others.items()})

    def _write_row(self, loop: Loop, axis: int, outer: dict[int, Value]) -> None:
        whole, rest = loop.domain[axis] - loop.domain[axis] % LANES, loop.domain[axis] % LANES
        if whole:
            # Sums along the vector axis stay in registers until the loop ends.
            sums = {
                statement: self.code.variable(self.code.literal(_COMBINE[statement.target.detail][1], LANES))
                for statement in loop.statements
                if statement.target is not None and _reduces(statement.node, axis)
            }
            start, stop = (self._part[0], self._part[1].binary("and", -LANES)) if self._part else (None, whole)
            with self.code.loop(stop, LANES, start) as index:
                _LoopBodyWriter(self, {**outer, axis: index}, axis, LANES, sums).write(loop)
            for statement, partial in sums.items():
                _LoopBodyWriter(self, outer, axis, LANES, {}).add_term(statement, self.code.load(partial, LANES))
        if rest:
            with self.code.when(self._part[1].binary("icmp sgt", whole)) if self._part else nullcontext():
                _LoopBodyWriter(self, {**outer, axis: self.code.literal(whole, 1, "i64")}, axis, rest, {}).write(loop)

    def _clear(self, target: Node) -> None:
        self._cleared.add(target)
        start = self.pointer(target)
        for index, width in self._vectors(target.size):
            self.code.store(self.code.literal(_COMBINE[target.detail][1], width), self.code.offset(start, index))

    def _vectors(self, size: int) -> Iterator[tuple[Value | int, int]]:
        """The start and width of each vector of a flat array: the whole ones in a loop, and then the rest."""
        if size >= LANES:
            with self.code.loop(size - size % LANES, LANES) as index:
                yield index, LANES
        if size % LANES:
            yield size - size % LANES, size % LANES


def _cost(node: Node) -> int:
    return node.size * (1 + node.detail[2] // 4) if node.op == "matmul" else node.size


def _reduces(term: Node, axis: int) -> bool:
    return term.op == "put" and [s for s, size in zip(term.detail[0], term.shape, strict=True) if size > 1][axis] == 0


class _LoopBodyWriter:
    """One pass over a loop's statements, for `width` neighbouring positions along `axis`."""

    def __init__(
        self,
        function: _GraphWriter,
        indices: dict[int, Value],
        axis: int,
        width: int,
        sums: dict[LoopStatement, Value],
    ) -> None:
        self._function, self._code = function, function.code
        self._indices, self._axis, self._width, self._sums = indices, axis, width, sums
        self._values: dict[Node, Value] = {} if indices else function.scalars

    def write(self, loop: Loop) -> None:
        for statement in loop.statements:
            node = statement.node
            self._code.contract = "" if node.stepwise else "contract"
            if statement.target is not None:
                self.add_term(statement, self._read(node, node.args[0]))
            elif node.primitive.procedure:
                node.primitive.procedure(self._function, node)
            else:
                self._values[node] = self._compute(node)
                if node in self._function.schedule.stored:
                    place = self._function.locate(node, node.shape, row_major(node.shape), 0)
                    self._update(*self._address(*place), self._values[node], None)

    def add_term(self, statement: LoopStatement, value: Value) -> None:
        term, target = statement
        assert target is not None
        combine = _COMBINE[target.detail][0]
        if statement in self._sums:
            self._update(self._sums[statement], 1, value, combine)
        elif term.op == "put":
            self._update(*self._address(*self._function.locate(target, term.shape, *term.detail)), value, combine)
        else:
            for pointer, lane in zip(self._indexed(term, target), value.lanes(), strict=True):
                self._update(pointer, 1, lane, combine)

    def _compute(self, node: Node) -> Value:
        if node.primitive.instruction is None:  # a gather
            return self._code.vector([self._code.load(pointer) for pointer in self._indexed(node, node.args[0])])
        return node.primitive.instruction(*(self._read(node, arg) for arg in node.args))

    def _read(self, user: Node, arg: Node) -> Value:
        base, strides, offset = graph.access(arg)
        if base in self._function.scalars:
            return self._function.scalars[base].spread(self._width)
        if base in self._values and is_elementwise_use(user, arg):
            return self._values[base]
        if base.op == "constant":
            return self._load(*self._constant(arg, "double"))
        return self._load(*self._address(*self._function.locate(base, arg.shape, strides, offset)))

    def _constant(self, node: Node, element: str) -> tuple[Value, int]:
        """Constants are laid out to suit the loop that reads them, so a data matrix is transposed once."""
        values = np.squeeze(np.asarray(graph.known(node)))
        values = values[(..., *(slice(None if stride else 1) for stride in values.strides))]
        arranged = np.moveaxis(values, self._axis, -1) if values.ndim else values
        walk = tuple(step for step in zip(arranged.shape, arranged.strides, strict=True) if step[0] > 1)
        key = (graph.access(node)[0], element, walk)
        start = self._function.memory.embed(key, arranged if element == "double" else arranged.astype(np.int64))
        return self._address(start, axis_last(values.shape, self._axis))

    def _indexed(self, node: Node, array: Node) -> list[Value]:
        """A pointer into `array` for each lane of the node's index."""
        if graph.known(node.args[1]) is not None:
            first, stride = self._constant(node.args[1], "i64")
            places = [self._code.load(self._code.offset(first, i * stride), 1, "i64") for i in range(self._width)]
        else:
            # An index computed at run time must not be able to leave its array.
            index = self._read(node, node.args[1])
            index = (index > 0).select(index, 0)
            places = (index < array.size).select(index, array.size - 1).convert("fptosi", "i64").lanes()
        start = self._function.pointer(array)
        return [self._code.offset(start, place) for place in places]

    def _address(self, start: Value, strides: Shape) -> tuple[Value, int]:
        """The pointer for the first lane, and the distance from lane to lane."""
        for axis, index in self._indices.items():
            if strides[axis]:
                start = self._code.offset(start, index * strides[axis])
        return start, strides[self._axis] if strides else 0

    def _load(self, pointer: Value, stride: int) -> Value:
        if stride in (0, 1):
            return self._code.load(pointer, self._width) if stride else self._code.load(pointer).spread(self._width)
        return self._code.vector([self._code.load(self._code.offset(pointer, i * stride)) for i in range(self._width)])

    def _update(self, pointer: Value, stride: int, value: Value, combine: Callable[..., Value] | None) -> None:
        if stride == 1 or value.width == 1:
            self._code.store(combine(self._code.load(pointer, value.width), value) if combine else value, pointer)
        elif stride == 0 and combine is not None:
            lanes = value.lanes()
            while len(lanes) > 1:  # pairwise, because a chain of additions would wait on itself
                lanes = [reduce(combine, lanes[start : start + 2]) for start in range(0, len(lanes), 2)]
            self._update(pointer, 1, lanes[0], combine)
        else:
            for position, lane in enumerate(value.lanes()):
                self._update(self._code.offset(pointer, position * stride), 1, lane, combine)
