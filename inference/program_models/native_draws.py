"""A program's function draws on NumPy arrays, for a planner that calls them hundreds of times for one action."""

import threading
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.codegen.executable import Handle
from dubio.compiler.graph import Unsupported
from dubio.core.isolation import isolated
from dubio.inference.program_models.belief import ProgramBelief
from dubio.inference.program_models.kept import kept
from dubio.inference.programs.layout import Values
from dubio.inference.programs.traced import TracedFunction
from dubio.native.jit import call, copy, inner, native_in_place
from dubio.ode import short_spans

BLOCKS = _FEW, _MANY = 2, 16  # rows in one call
_RTOL = 1e-6  # of an ODE's error estimate, which is far above its error
_CODE = WeakKeyDictionary[ProgramBelief, Any]()


class Code(NamedTuple):
    """What native loops need to call a program: handles for both sizes of block, its number of inputs, and room."""

    few: Handle
    many: Handle
    width: int
    inputs: np.ndarray
    outputs: np.ndarray


@inner
def _block(code: Any, size: int, x: Any, point: Any, values: Any, sds: Any) -> bool:
    """Up to `size` rows, the last repeated to fill the call. It says whether all are finite."""
    width, targets, total = code.width, values.shape[1], 0.0
    for row in range(size):
        for column in range(width):
            code.inputs[row * width + column] = x[min(row, len(x) - 1), column]
    copy(point, code.inputs[size * width :])
    call(code.few if size == _FEW else code.many, code.inputs, code.outputs)
    for row in range(len(x)):
        for target in range(targets):
            values[row, target] = code.outputs[row * targets + target]
            sds[row, target] = code.outputs[(size + row) * targets + target]
            total += values[row, target]
    return np.isfinite(total)


@native_in_place
def apply(code: Any, points: Any, x: Any, values: Any, sds: Any) -> None:
    """Each of S draws `points` at its own rows `x` `[S, N, D or more]`, into `values` and `sds` `[S, N, L]`."""
    for draw in range(len(x)):
        start, own, point, means, spreads = 0, x[draw], points[draw % len(points)], values[draw], sds[draw]
        while start < len(own):
            size = _MANY if len(own) - start > 2 * _FEW else _FEW
            end = min(start + size, len(own))
            if not _block(code, size, own[start:end], point, means[start:end], spreads[start:end]):
                for i in range(start, end):  # an ODE's rows share their steps, so one that blows up spoils the rest
                    _block(code, _FEW, own[i : i + 1], point, means[i : i + 1], spreads[i : i + 1])
            start = end


class NativeDraws(threading.local):
    """The program at each of the `points` of its parameters, which repeat for further particles."""

    def __init__(self, functions: list[TracedFunction], width: int, points: np.ndarray) -> None:
        self._functions, self.points, self._targets = functions, points, functions[0].outputs // (2 * _FEW)
        room = np.zeros(_MANY * width + points.shape[1] + 1), np.empty(functions[1].outputs)
        self.code = Code(functions[0].handle(), functions[1].handle(), width, *room)  # each thread has its own

    def results(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((*shape, self._targets)), np.empty((*shape, self._targets))

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = self.results(*x.shape[:2])
        apply(self.code, self.points, np.ascontiguousarray(x), *results)
        return results


def _checked_code(belief: ProgramBelief) -> list[TracedFunction] | None:
    site, example = belief._site, belief.example
    rows = example[torch.arange(_MANY + _FEW) % len(example)]

    def outputs(rows: Tensor, point: Tensor) -> Values:
        found = site._moments(rows, point)
        return {"mean": found["mean"], "sd": found["variance"].sqrt()}

    def build(least_rtol: float) -> list[TracedFunction]:
        with short_spans(least_rtol):
            return [TracedFunction(outputs, [rows[:size], site._points[0]], "the dynamics") for size in (_FEW, _MANY)]

    def is_right(code: list[TracedFunction]) -> bool:
        if not all(each.never_runs_python for each in code):
            return False
        found = NativeDraws(code, rows.shape[1], site._points[-1:].numpy())(rows[None].numpy())
        slack = 0.01 * sd + _RTOL * np.abs(mean).max(0)
        return bool((np.abs(found[0][0] - mean) <= slack).all() and np.allclose(found[1][0], sd, 1e-4, 0))

    with isolated(), torch.no_grad():
        try:
            mean, sd = (part.numpy() for part in outputs(rows, site._points[-1]).values())
            form = (example.shape[1], belief.flat_x, mean.shape, tuple(site._layout.shapes.items()))
            found = (kept(belief.model, (form, rtol), partial(build, rtol), is_right) for rtol in (_RTOL, 0.0))
            return next(filter(None, found), None)
        except (Unsupported, RuntimeError, IndexError, ValueError):
            return None  # the belief's own draws work, or raise it again


def native_draws(belief: ProgramBelief, chosen: Tensor) -> NativeDraws | None:
    """The `chosen` draws `[S]`; or None if the program needs Python, or has latent sites for each row."""
    if belief.has_local or not belief.compile or belief.scaling is not None or belief.model.classifies:
        return None
    if belief not in _CODE:
        _CODE[belief] = _checked_code(belief)
    return _CODE[belief] and NativeDraws(_CODE[belief], belief.example.shape[1], belief._site._points[chosen].numpy())
