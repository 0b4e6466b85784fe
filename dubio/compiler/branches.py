"""If-conversion: traces every way through a small function's Python branches, and selects among their results.

One piece of code then serves all inputs, where guards would need all the points of a map, or all the iterations of a
loop, to go the same way. Call it with torch's function modes disabled; the function may enable them again.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dubio.compiler.adaptive import stop_gradient
from dubio.compiler.graph import Unsupported
from dubio.compiler.tracing import TRACER, Tracer

_MOST_WAYS, _DEEPEST = 16, 8


class _Way(NamedTuple):
    conditions: list[Tensor]
    choices: list[bool]
    result: Tensor

    def is_taken(self) -> Tensor:
        pairs = zip(self.conditions, self.choices, strict=True)
        return torch.stack([condition if choice else ~condition for condition, choice in pairs]).all()


class _Steering(TorchFunctionMode):
    """Answers the first branches from `script`, and the others truly."""

    def __init__(self, tracer: Tracer, script: Sequence[bool]) -> None:
        super().__init__()
        self._tracer, self.choices, self._is_forced = tracer, list(script), bool(script)
        self.conditions: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__bool__ or not self._tracer.varies(args[0]) or args[0].numel() != 1:
            return func(*args, **(kwargs or {}))
        if self._is_forced and len(self.conditions) == _DEEPEST:
            raise Unsupported("it may loop without end")
        with torch._C.DisableTorchFunction():
            self.conditions.append((args[0] != 0).reshape(()))
            if len(self.choices) < len(self.conditions):
                with torch._C._DisableTorchDispatch():
                    self.choices.append(bool(args[0]))
        return self.choices[len(self.conditions) - 1]


def merged(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`. If there are too many ways, or one cannot be traced, it is the way that `x` takes, with guards."""
    tracer = TRACER.get()
    assert tracer is not None

    def run(script: Sequence[bool], point: Tensor) -> _Way:
        with _Steering(tracer, script) as steering:
            result = function(point)
        return _Way(steering.conditions, steering.choices, result)

    if not (own := run((), x)).conditions:
        return own.result
    before = tracer.refusal, list(tracer.guards), tracer.branches
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about inputs that do not occur
            result, ways = torch.zeros_like(own.result), _all_ways(own, lambda script: run(script, x))
            for way in ways:
                # Where a way is not taken it may give NaN, which must not reach the gradient.
                is_taken = way.is_taken()
                result = run(way.choices, x.where(is_taken, stop_gradient(x))).result.where(is_taken, result)
        if tracer.refusal is before[0]:
            return result
    except Exception:  # as when the function raises on one side of a branch
        pass
    tracer.refusal, tracer.guards, tracer.branches = before
    for condition in own.conditions:
        tracer.assume(condition)
    return own.result


def _all_ways(own: _Way, run: Callable[[Sequence[bool]], _Way]) -> list[_Way]:
    ways = [(own, 0)]
    for way, scripted in ways:  # which grows
        for position in range(scripted, len(way.choices)):
            if len(ways) == _MOST_WAYS:
                raise Unsupported("it has too many branches")
            ways.append((run([*way.choices[:position], not way.choices[position]]), position + 1))
    return [way for way, _ in ways]
