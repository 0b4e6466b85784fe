"""A scan whose step is traced once, and not once for each iteration. Its values then come from native code.

Call these functions with torch's function modes disabled; the step may enable them again.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.codegen.executable import Executable
from dubio.compiler.graph import Node
from dubio.compiler.loops import Carry, Iterations
from dubio.compiler.record import Argument, Read
from dubio.compiler.tracing import TRACER, Tracer, trace

Step = Callable[[list[Tensor]], list[Tensor]]  # the carries and then the inputs, to the carries and then the outputs


def run(step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor]) -> list[Tensor] | None:
    """Each of the step's results, stacked. None if a branch in it does not go the same way in every iteration."""
    stacked: list[Tensor] = []

    def recorded() -> list[Tensor]:
        stacked.extend(record(step, carries, sequences))
        return stacked

    # To this trace everything is a constant, which the code reads as data. So other values reuse the same code.
    _, outputs, guard = trace(recorded, [])
    flat = Executable([guard or graph.lift(1), *outputs])(np.zeros((1, 0)))[0]
    if flat[0] != 1:
        return None
    parts = np.split(flat[1:], np.cumsum([node.size for node in outputs[:-1]]))
    return [torch.tensor(part).reshape(like.shape).to(like.dtype) for part, like in zip(parts, stacked, strict=True)]


def record_as(results: Sequence[Tensor], step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor]) -> None:
    """Tell the running tracer that `results`, from `run`, are this scan."""
    record(step, carries, sequences, results)


def record(
    step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], results: Sequence[Tensor] | None = None
) -> Sequence[Tensor]:
    tracer = TRACER.get()
    assert tracer is not None
    sources, count = list(map(tracer.read, (*carries, *sequences))), len(carries)
    with torch._C._DisableTorchDispatch():
        length, firsts = len(sequences[0]), (*carries, *(sequence[0] for sequence in sequences))
        variables = [first.clone(memory_format=torch.contiguous_format) for first in firsts]
    exact = [results is None or not carry.is_floating_point() for carry in carries]  # which need no gradient
    shapes, start, known = [tuple(v.shape) for v in variables], len(tracer.record.calls), len(tracer.guards)

    def declare(*values: Node) -> list[Node]:
        stepwise = [*exact, *(value.stepwise for value in values)]
        return [graph.variable(shape, stepwise=flag) for shape, flag in zip(shapes, stepwise, strict=True)]

    # No other call has these keys, so no loop that is rolled up can cut the body in two.
    reads = tracer.record.add(object(), declare, sources[count:], *shapes)
    for variable, read in zip(variables, reads, strict=True):
        tracer.track(variable, read)
    following = step(variables)
    guards, tracer.guards = tracer.guards[known:], tracer.guards[:known]
    ends = [*map(tracer.read, following), *guards]
    if results is None:
        results = [torch.empty(length, *each.shape, dtype=each.dtype) for each in following]
    elif not _reads_before(tracer, start, [*sources, *ends]):
        return results  # a loop over the data alone

    def build(*nodes: Node) -> list[Node]:
        values, inner, bodies = nodes[: len(reads)], nodes[len(reads) : 2 * len(reads)], nodes[2 * len(reads) :]
        loop = Iterations(length, dict(zip(inner[count:], values[count:], strict=True)))
        loop.recur(list(map(Carry, inner[:count], values, bodies)))
        stacked = list(map(loop.stacked, bodies))
        holds = [f.reduce_sum(graph.reshape(1 - guard, (length,)), [0]) for guard in stacked[len(following) :]]
        return [*stacked[: len(following)], *(graph.reshape(f.equal(failures, 0), ()) for failures in holds)]

    sizes = [*(tuple(result.shape) for result in results), *[()] * len(guards)]
    recorded = tracer.record.add(object(), build, [*sources, *reads, *ends], *sizes)
    for result, read in zip(results, recorded, strict=False):
        tracer.track(result, read)
    tracer.guards += recorded[len(results) :]
    return results


def _reads_before(tracer: Tracer, start: int, arguments: list[Argument]) -> bool:
    """Whether these, or the calls from `start` on, read anything that was recorded earlier."""
    arguments += [argument for call in tracer.record.calls[start:] for argument in call.arguments]
    return any(isinstance(argument, Read) and argument.call < start for argument in arguments)
