"""A program's function draws on NumPy arrays, for a planner that calls them hundreds of times for one action."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.core.isolation import isolated
from dubio.inference.program_models.belief import ProgramBelief
from dubio.inference.program_models.kept import kept
from dubio.inference.programs.layout import Values
from dubio.inference.programs.traced import TracedFunction
from dubio.native.jit import call, copy, inner, native
from dubio.ode import short_spans

NativeFunctions = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # `[S, N, D]` to values and sds `[S, N, L]`

_FEW, _MANY = 2, 16  # rows in one call
_RTOL = 1e-6  # of an ODE's error estimate, which is far above its error
_CODE = WeakKeyDictionary[ProgramBelief, Any]()


@inner
def _block(handle: Any, size: int, x: Any, point: Any, values: Any, sds: Any, inputs: Any, outputs: Any) -> bool:
    """Up to `size` rows, the last repeated to fill the call. It says whether all are finite."""
    width, targets, total = x.shape[1], values.shape[1], 0.0
    for row in range(size):
        copy(x[min(row, len(x) - 1)], inputs[row * width :])
    copy(point, inputs[size * width :])
    call(handle, inputs, outputs)
    for row in range(len(x)):
        for target in range(targets):
            values[row, target] = outputs[row * targets + target]
            sds[row, target] = outputs[(size + row) * targets + target]
            total += values[row, target]
    return np.isfinite(total)


@native
def _apply(few: Any, many: Any, points: Any, x: Any, values: Any, sds: Any) -> None:
    inputs, outputs = np.zeros(_MANY * x.shape[2] + points.shape[1] + 1), np.empty(2 * _MANY * values.shape[2])
    for draw in range(len(x)):
        start, own, point, means, spreads = 0, x[draw], points[draw], values[draw], sds[draw]
        while start < len(own):
            handle, size = (many, _MANY) if len(own) - start > 2 * _FEW else (few, _FEW)
            end = min(start + size, len(own))
            if not _block(handle, size, own[start:end], point, means[start:end], spreads[start:end], inputs, outputs):
                for i in range(start, end):  # an ODE's rows share their steps, so one that blows up spoils the rest
                    _block(few, _FEW, own[i : i + 1], point, means[i : i + 1], spreads[i : i + 1], inputs, outputs)
            start = end


class _Draws(threading.local):
    """Each thread has its own handles."""

    def __init__(self, code: list[TracedFunction], points: np.ndarray) -> None:
        self._code, self._points, self._targets = code, points, code[0].outputs // (2 * _FEW)
        self._handles = [each.handle() for each in code]

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert len(x) == len(self._points)
        shape = (len(self._points), x.shape[1], self._targets)
        values, sds = np.empty(shape), np.empty(shape)
        _apply(*self._handles, self._points, np.ascontiguousarray(x), values, sds)
        return values, sds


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
        found = _Draws(code, site._points[-1:].numpy())(rows[None].numpy())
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


def native_draws(belief: ProgramBelief, chosen: Tensor) -> NativeFunctions | None:
    """The `chosen` draws `[S]`; or None if the program needs Python, or has latent sites for each row."""
    if belief.has_local or not belief.compile or belief.scaling is not None or belief.model.classifies:
        return None
    if belief not in _CODE:
        _CODE[belief] = _checked_code(belief)
    return _CODE[belief] and _Draws(_CODE[belief], belief._site._points[chosen].numpy())
