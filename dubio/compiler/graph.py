"""The compiler's intermediate representation: float64 arrays made by pointwise operations, reads and accumulations.

Every view and broadcast is one strided `view`; every other rearrangement is a `gather`. Their adjoint, `accumulate`,
also expresses sums, concatenations and matrix products. The constructors fold constants and simplify as they build,
and equal expressions are the same object (hash consing).
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dubio.compiler.strides import Shape, as_strides, axis_steps, positions, row_major, strides_under


class Unsupported(Exception):
    """The function cannot be compiled faithfully. The message completes "it runs eagerly because ..."."""


@dataclass(frozen=True)
class Primitive:
    """All that the compiler knows about one operation.

    It is lowered by `instruction`, element by element in a fused loop; or by `procedure`, on whole row-major arrays.
    With neither it only moves elements, and the loops around it do that.
    """

    evaluate: Callable[..., Any]  # the node and its arguments' values, to its own, in NumPy
    # The node, its cotangent and which arguments vary, to pairs of an array and a cotangent for it. None if unknown.
    vjp: Callable[["Node", "Node", Callable[["Node"], bool]], Iterable[tuple["Node", "Node"]]] | None = None
    instruction: Callable[..., Any] | None = None
    procedure: Callable[[Any, "Node"], None] | None = None
    stepwise: bool = False  # whether it is piecewise constant


PRIMITIVES: dict[str, Primitive] = {}
_BOUND: frozenset["Node"] = frozenset()


class Node:
    """An immutable array expression. `detail` holds whatever else the operation needs.

    A `stepwise` node is piecewise constant in the inputs, as a function of discrete sites is. It can tie exactly with
    a threshold, so it is computed as written. `free` holds the loop variables that it depends on.
    """

    __slots__ = ("__weakref__", "args", "detail", "free", "op", "primitive", "shape", "size", "stepwise")
    __array_ufunc__ = None

    def __init__(self, op: str, args: tuple["Node", ...], shape: Shape, detail: Any) -> None:
        self.op, self.args, self.shape, self.detail, self.size = op, args, shape, detail, math.prod(shape)
        self.primitive = PRIMITIVES[op]
        self.stepwise: bool = self.primitive.stepwise or (bool(args) and all(arg.stepwise for arg in args))
        self.free = _BOUND
        for arg in args:
            self.free = self.free | arg.free if arg.free else self.free

    def __add__(self, other: "Operand") -> "Node":
        return pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return pointwise("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return pointwise("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        other = lift(other)
        return (
            pointwise("div", self, other) if self.stepwise and other.stepwise else self * pointwise("reciprocal", other)
        )

    def __rtruediv__(self, other: "Operand") -> "Node":
        return lift(other) / self

    def __neg__(self) -> "Node":
        return pointwise("neg", self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float
_NODES: "WeakValueDictionary[Any, Node]" = WeakValueDictionary()


def make(op: str, args: Sequence[Node], shape: Shape, detail: Any = None, identity: Any = None) -> Node:
    """The node as given, with no simplification."""
    key = (op, tuple(map(id, args)), shape, detail if identity is None else identity)
    if (node := _NODES.get(key)) is None:
        node = _NODES[key] = Node(op, tuple(args), shape, detail)
    return node


def variable(shape: Shape, *, stepwise: bool = False) -> Node:
    """A loop variable: it stands for another value in each iteration."""
    node = Node("variable", (), shape, None)
    node.free, node.stepwise = frozenset([node]), stepwise
    return node


def constant(values: Any) -> Node:
    values = np.asarray(values)
    if values.size == 0:
        return make("constant", (), values.shape, values.astype(np.float64), b"")
    if values.size > 1 and (0 in values.strides or values.flat[0] == values.flat[-1]):
        uniform = bool((values == values.flat[0]).all())
        compact = values[tuple(slice(1 if uniform or step == 0 else None) for step in values.strides)]
        if compact.shape != values.shape:
            return broadcast(constant(compact), values.shape)
    stored = np.array(values, dtype=np.float64, order="C")
    key = stored.tobytes() if stored.size < 8 else hashlib.sha1(stored.data, usedforsecurity=False).digest()
    return make("constant", (), stored.shape, stored, key)


def lift(operand: Operand) -> Node:
    if isinstance(operand, Node):
        return operand
    return _NODES.get(("constant", (), (), struct.pack("d", operand))) or constant(float(operand))


def access(node: Node) -> tuple[Node, Shape, int]:
    """The array that `node` reads, with the strides and offset into its row-major contents."""
    if node.op == "view":
        return node.args[0], node.detail[0], node.detail[1]
    return node, row_major(node.shape), 0


def known(node: Node) -> np.ndarray | None:
    """The values of `node`, if they do not depend on any input."""
    base, strides, offset = access(node)
    return strided(base.detail, node.shape, strides, offset) if base.op == "constant" else None


def equals(node: Node, number: float) -> bool:
    base = access(node)[0]
    return base.op == "constant" and base.size == 1 and base.detail.item() == number


def strided(values: np.ndarray, shape: Shape, strides: Shape, offset: int) -> np.ndarray:
    return np.ndarray(shape, np.float64, values.data, 8 * offset, [8 * stride for stride in strides])


def view(base: Node, shape: Shape, strides: Sequence[int], offset: int = 0) -> Node:
    """Element `i` of the result is element `offset + strides . i` of the flattened `base`."""
    if 0 in shape:
        return constant(np.zeros(shape))
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    if shape == base.shape and strides == row_major(shape):
        return base
    if base.op == "view":
        inner, inner_strides, inner_offset = access(base)
        if inner_strides == row_major(base.shape):
            return view(inner, shape, strides, inner_offset + offset)
        if (steps := axis_steps(base.shape, shape, strides, offset)) is not None:
            moves, start = strides_under(steps, inner_strides)
            return view(inner, shape, moves, inner_offset + start)
        base = contiguous(base)
    if base.op == "constant":
        compact = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
        if compact != base.shape or strides != row_major(compact):
            return broadcast(constant(strided(base.detail, compact, strides, offset)), shape)
    return make("view", (base,), shape, (strides, offset))


def contiguous(node: Node) -> Node:
    """`node` as an array of its own, which gathers and library routines can address."""
    if node.op != "view":
        return node
    if (values := known(node)) is not None:
        return make("constant", (), node.shape, values.copy(), object())
    return make("copy", (node,), node.shape)


def reshape(node: Node, shape: Shape) -> Node:
    return view(node, shape, row_major(shape))


def permute(node: Node, axes: Sequence[int]) -> Node:
    strides = row_major(node.shape)
    return view(node, tuple(node.shape[axis] for axis in axes), [strides[axis] for axis in axes])


def broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    return view(node, shape, (0,) * (len(shape) - len(node.shape)) + row_major(node.shape))


def first(node: Node, axes: Iterable[int]) -> Node:
    """The slice at position 0 of `axes`, which stay with length 1."""
    axes = set(axes)
    return view(node, tuple(1 if axis in axes else size for axis, size in enumerate(node.shape)), row_major(node.shape))


def uniform_along(node: Node, axes: Iterable[int]) -> bool:
    strides = access(node)[1]
    return all(strides[axis] == 0 for axis in axes)


def procedure(op: str, args: Sequence[Node], shape: Shape, *sizes: int) -> Node:
    """A primitive that works on whole arrays."""
    return make(op, [contiguous(arg) for arg in args], shape, sizes)


def pointwise(op: str, *operands: Operand) -> Node:
    args = [lift(operand) for operand in operands]
    shape = args[0].shape
    if any(arg.shape != shape for arg in args):
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        args = [broadcast(arg, shape) for arg in args]
    # Work is done once along an axis on which no argument varies.
    if invariant := [
        axis for axis, size in enumerate(shape) if size > 1 and all(uniform_along(a, [axis]) for a in args)
    ]:
        return broadcast(pointwise(op, *(first(arg, invariant) for arg in args)), shape)
    if all(access(arg)[0].op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[op].evaluate(None, *map(known, args)))
    return _simplified(op, args) or make(op, args, shape)


def _simplified(op: str, args: list[Node]) -> Node | None:
    a, b = args[0], args[-1]
    if (op in ("add", "sub") and equals(b, 0)) or (op == "mul" and equals(b, 1)):
        return a
    if (op == "add" and equals(a, 0)) or (op == "mul" and equals(a, 1)):
        return b
    if op == "div" and equals(b, 1):
        return a
    if op == "mul" and a is b:
        return pointwise("square", a)
    if op == "where" and (equals(a, 1) or equals(a, 0)):
        return args[1] if equals(a, 1) else b
    if op == a.op == "neg" or (op == "log" and a.op == "exp" and not a.stepwise):
        return a.args[0]
    return None


def gather(base: Node, index: Node) -> Node:
    """Element `index[i]` of the flattened `base`."""
    if (fixed := known(index)) is not None:
        return take(base, fixed.astype(np.int64))
    return make("gather", (contiguous(base), index), index.shape)


def take(base: Node, index: np.ndarray) -> Node:
    """A gather at fixed positions, which is a view where they are evenly spaced."""
    if base.op == "view":
        base, index = base.args[0], positions(base.shape, *base.detail).reshape(-1)[index]
    index = np.asarray(index)
    if (layout := as_strides(index)) is not None:
        return view(base, index.shape, *layout)
    if base.op == "constant":
        return constant(base.detail.reshape(-1)[index])
    return make("gather", (base, constant(index)), index.shape)


def put(value: Node, strides: Sequence[int], offset: int = 0) -> Node:
    """A term of an accumulation: element `i` of `value` goes to position `offset + strides . i`."""
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, strides, strict=True))
    return make("put", (value,), value.shape, (strides, offset))


def put_at(value: Node, index: Node) -> Node:
    """A term of an accumulation: element `i` of `value` goes to position `index[i]`."""
    if (fixed := known(index)) is not None and (layout := as_strides(fixed.astype(np.int64))) is not None:
        return put(value, *layout)
    return make("put_at", (value, index), value.shape)


def accumulate(terms: Sequence[Node], shape: Shape, combine: str = "add") -> Node:
    """The array that starts empty and combines all terms, by "add" or by "max"."""
    terms = [term for term in terms if term.size and not (combine == "add" and equals(term.args[0], 0))]
    size = math.prod(shape)
    if len(terms) == 1 and terms[0].size == size and terms[0].detail == (row_major(terms[0].shape), 0):
        return reshape(terms[0].args[0], shape)
    if any(access(arg)[0].op != "constant" for term in terms for arg in term.args):
        return make("accumulate", terms, shape, combine)
    node = Node("accumulate", tuple(terms), shape, combine)
    return constant(evaluate(node, {arg: known(arg) for term in terms for arg in term.args}))


def evaluate(root: Node, given: dict[Node, Any]) -> Any:
    """What `root` means, in NumPy, given the values of its inputs or of any other nodes."""
    results = dict(given)
    with np.errstate(all="ignore"):
        for node in topological_order([root], lambda node: node not in given):
            if node not in given:
                results[node] = node.primitive.evaluate(node, *(results[arg] for arg in node.args))
    return results[root]


def topological_order(roots: Sequence[Node], descend: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """Every node that the roots need, each after its arguments. Graphs can be too deep for recursion."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if descend(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order
