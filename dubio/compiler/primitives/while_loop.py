"""A loop that runs until its state says to stop, as an adaptive solver's does. Its result is the last state.

The state is flat, and ends in two flags: whether the last step counted, and whether to go on. A step that does not
count may change only what has no gradient. The adjoint runs the loop again, keeps the steps that count, and goes back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dubio.compiler import graph
from dubio.compiler.assembly import Value
from dubio.compiler.gradient import pullback
from dubio.compiler.graph import PRIMITIVES, Node, Primitive
from dubio.compiler.loops import leaves_of, packed
from dubio.compiler.strides import row_major

_USUAL_STEPS = 10  # for the estimate of cost


@dataclass(frozen=True, eq=False)
class _Body:
    variable: Node
    following: Node
    max_steps: int  # the body must stop itself by then
    leaves: tuple[Node, ...]
    # For the adjoint: the cotangents so far, of the state and then of some leaves, before and after one step back.
    adjoint: tuple[Node, Node] | None = None


def while_loop(initial: Node, variable: Node, following: Node, max_steps: int) -> Node:
    state = packed([following])
    leaves = leaves_of(state, lambda node: variable in node.free)
    return graph.make(
        "while", [graph.contiguous(initial), *leaves], initial.shape, _Body(variable, state, max_steps, tuple(leaves))
    )


def _states(body: _Body, state: np.ndarray, given: dict[Node, Any]) -> tuple[list[np.ndarray], np.ndarray]:
    """Where each step that counts began, and the last state."""
    starts = []
    while True:
        state, before = graph.evaluate(body.following, given | {body.variable: state}), state
        starts += [before] * bool(state[-2])
        if not state[-1]:
            return starts, state


def _evaluate(node: Node, initial: np.ndarray, *values: np.ndarray) -> np.ndarray:
    body: _Body = node.detail
    given = dict(zip(body.leaves, values, strict=False))
    starts, last = _states(body, initial, given)
    if body.adjoint is None:
        return last
    cotangents = np.r_[values[-1], np.zeros(node.size - last.size)]
    for start in reversed(starts):
        cotangents = graph.evaluate(body.adjoint[1], given | {body.variable: start, body.adjoint[0]: cotangents})
    return cotangents


def _vjp(node: Node, g: Node, varies: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    body: _Body = node.detail
    sources = [body.variable, *filter(varies, body.leaves)]
    starts = np.cumsum([0, *(source.size for source in sources)]).tolist()
    so_far = graph.variable((starts[-1],))

    def parts(flat: Node) -> list[Node]:
        return [graph.view(flat, s.shape, row_major(s.shape), start) for s, start in zip(sources, starts, strict=False)]

    of_state, *sums = parts(so_far)
    before, *terms = pullback([(body.following, of_state)], sources, body.leaves)
    back = packed([before, *map(Node.__add__, sums, terms)])
    others = leaves_of(back, lambda part: not part.free.isdisjoint((body.variable, so_far)))
    leaves = tuple(dict.fromkeys((*body.leaves, *others)))
    detail = _Body(body.variable, body.following, body.max_steps, leaves, (so_far, back))
    result = graph.make("while_adjoint", [node.args[0], *leaves, graph.contiguous(g)], so_far.shape, detail)
    yield from zip((node.args[0], *sources[1:]), parts(result), strict=True)


def _lower(writer: Any, node: Node) -> None:
    body, code, result = node.detail, writer.code, writer.pointer(node)
    width, bound = body.variable.size, {leaf: writer.pointer(leaf) for leaf in body.leaves}
    rows = writer.memory.allocate(width * (body.max_steps + 2)) if body.adjoint else result
    scratch, kept = writer.memory.allocate(node.size), code.variable(code.literal(0, 1, "i64"))

    def row(count: Value) -> Value:
        return code.offset(rows, count * width) if body.adjoint else rows

    code.copy(writer.pointer(node.args[0]), rows, width)
    with code.repeat() as go_on:
        count = code.load(kept, 1, "i64")
        writer.write_body(body.following, scratch, bound | {body.variable: row(count)}, _USUAL_STEPS)
        code.store(count := count + (code.load(code.offset(scratch, width - 2)) > 0).convert("zext", "i64"), kept)
        code.copy(scratch, row(count), width)
        go_on(code.load(code.offset(scratch, width - 1)) > 0)
    if body.adjoint is None:
        return
    so_far, back = body.adjoint
    code.copy(writer.memory.embed(("zeros", node.size), np.zeros(node.size)), result, node.size)
    code.copy(writer.pointer(node.args[-1]), result, width)
    with code.repeat(code.load(kept, 1, "i64").binary("icmp sgt", 0)) as go_on:
        code.store(count := code.load(kept, 1, "i64") - 1, kept)
        writer.write_body(back, scratch, bound | {body.variable: row(count), so_far: result}, _USUAL_STEPS)
        code.copy(scratch, result, node.size)
        go_on(count.binary("icmp sgt", 0))


PRIMITIVES["while"] = Primitive(_evaluate, _vjp, procedure=_lower)
PRIMITIVES["while_adjoint"] = Primitive(_evaluate, procedure=_lower)
