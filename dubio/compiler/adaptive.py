"""The loop of an adaptive solver, as torch code that a tracer records once, however many steps it takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.loops import Carry, Iterations
from dubio.compiler.primitives.while_loop import while_loop
from dubio.compiler.tracing import TRACER

Step = Callable[[Tensor, Tensor], Tensor]  # a state and a goal, to the next state


def stop_gradient(value: Tensor) -> Tensor:
    """`detach`, which compiled code honours too. It ignores a user's own, whose gradient would then be wrong."""
    result = value.detach().clone(memory_format=torch.contiguous_format)
    if (tracer := TRACER.get()) and tracer.varies(value):
        tracer.emit("stop gradient", lambda node: [graph.pointwise("stop_gradient", node)], [value], [result])
    return result


def advance(step: Step, state: Tensor, goals: Tensor, max_steps: int) -> Tensor:
    """The state `[goals, size]` on reaching each goal in turn. Its form is the one that `while_loop` takes."""
    if (tracer := TRACER.get()) is None or tracer.is_paused:
        return _in_python(step, state, goals)
    with tracer.paused(), torch._C._DisableTorchDispatch():
        states = _in_python(step, state, goals)
        variables = state.clone(), goals[0].clone()
    # No other call has these keys, so no loop that is rolled up can cut the body in two.
    tracer.emit(object(), lambda: [graph.variable(tuple(value.shape)) for value in variables], [], variables)
    known, branches = len(tracer.guards), tracer.branches
    following = step(*variables)
    if tracer.branches > branches:
        raise tracer.refuse("the slope of its ODE has a Python branch on the time or on a parameter; use torch.where")
    guards, tracer.guards = tracer.guards[known:], tracer.guards[:known]

    def build(first: Node, each: Node, variable: Node, goal: Node, following: Node, *in_range: Node) -> list[Node]:
        for holds in in_range:
            following = f.where(holds, following, graph.constant([*[float("nan")] * (following.size - 2), 0, 0]))
        entering = graph.variable(first.shape)
        leaving, loop = while_loop(entering, variable, following, max_steps), Iterations(len(goals), {goal: each})
        loop.recur([Carry(entering, first, leaving)])
        return [loop.stacked(leaving)]

    arguments = [*map(tracer.read, (state, goals, *variables, following)), *guards]
    tracer.track(states, tracer.record.add(object(), build, arguments, tuple(states.shape))[0])
    return states


def _in_python(step: Step, state: Tensor, goals: Tensor) -> Tensor:
    states = []
    for goal in goals:
        while True:
            following = step(state, goal)
            # What was computed for a step that does not count may be infinite, and would spoil the gradient.
            state = following if following[-2] else state + (following - state).detach()
            if not following[-1]:
                break
        states.append(state)
    return torch.stack(states)
