"""The one sequential primitive. Its adjoint is a scan in the other direction; `loops.py` builds both."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dubio.compiler import graph
from dubio.compiler.gradient import pullback
from dubio.compiler.graph import PRIMITIVES, Node, Primitive
from dubio.compiler.loops import Carry, Iterations, Step


def _evaluate(node: Node, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    step, rows = node.detail, [first]
    given = dict(zip(step.invariants, others[len(step.sequences) :], strict=True))
    for time in range(step.iterations.length)[:: -1 if step.reverse else 1]:
        given |= {leaf: values[time] for leaf, values in zip(step.sequences, others, strict=False)}
        for (variable, _, _), start in zip(step.carries, step.offsets, strict=False):
            given[variable] = rows[-1][start : start + variable.size].reshape(variable.shape)
        rows.append(graph.evaluate(step.state, given))
    return np.stack(rows[::-1] if step.reverse else rows)


def _vjp(node: Node, g: Node, varies: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    step: Step = node.detail
    length, width = step.iterations.length, node.shape[1]
    variables = [carry.variable for carry in step.carries]
    leaves = dict(zip((*step.sequences, *step.invariants), node.args[1:], strict=True))
    sources = [leaf for leaf, array in leaves.items() if varies(array)]
    # For each carry: the cotangent of its value on leaving an iteration, and what it gets directly on entering one.
    adjoints, direct = ([graph.variable(variable.shape) for variable in variables] for _ in range(2))
    seeds = [(carry.following, adjoint) for carry, adjoint in zip(step.carries, adjoints, strict=True)]
    cotangents = pullback(seeds, [*variables, *sources], leaves)

    values = step.iterations.values | dict(zip(variables, step.unpack(node, leaving=False), strict=True))
    backward = Iterations(length, values | dict(zip(direct, step.unpack(g, leaving=False), strict=True)))
    end = graph.view(g, (width,), (1,), 0 if step.reverse else length * width)
    carries = [
        Carry(adjoint, graph.reshape(graph.view(end, (adjoint.size,), (1,), start), adjoint.shape), through + own)
        for adjoint, start, through, own in zip(adjoints, step.offsets, cotangents, direct, strict=False)
    ]
    backward.recur(carries, reverse=not step.reverse)

    if varies(node.args[0]):
        for carry, start in zip(carries, step.offsets, strict=False):
            size = carry.variable.size
            last = graph.view(backward.stacked(carry.following), (size,), (1,), size * (length - 1) * step.reverse)
            yield node.args[0], graph.put(last, (1,), start)
    for leaf, cotangent in zip(sources, cotangents[len(variables) :], strict=True):
        yield leaves[leaf], backward.stacked(cotangent) if leaf in step.sequences else backward.total(cotangent)


def _lower(writer: Any, node: Node) -> None:
    step, code = node.detail, writer.code
    length, width, rows = step.iterations.length, node.shape[1], writer.pointer(node)
    code.copy(writer.pointer(node.args[0]), code.offset(rows, length * width * step.reverse), width)
    with code.loop(length) as count:
        time = count.like(length - 1) - count if step.reverse else count
        before, after = (code.offset(rows, (time + (leaving != step.reverse)) * width) for leaving in (False, True))
        bound = {
            carry.variable: code.offset(before, start) for carry, start in zip(step.carries, step.offsets, strict=False)
        }
        for leaf, array in zip(step.sequences, node.args[1:], strict=False):
            bound[leaf] = code.offset(writer.pointer(array), time * leaf.size)
        writer.write_body(step.state, after, bound | {leaf: writer.pointer(leaf) for leaf in step.invariants}, length)


PRIMITIVES["scan"] = Primitive(_evaluate, _vjp, procedure=_lower)
