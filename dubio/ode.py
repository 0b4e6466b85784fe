"""Adaptive solvers of ordinary differential equations, differentiable in everything but their step sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from dubio.compiler.adaptive import advance, stop_gradient
from dubio.core.errors import InputError, warn
from dubio.core.settings import Count, Positive, checked

Slope = Callable[[Tensor, Tensor], Tensor]

# The Butcher tableau of Dormand and Prince (1980). Its last row is also the weights of the fifth-order solution.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_ORDER = 5
_DIFFERENCE = 1e-6
ROUGH = 1e-2  # a tolerance for runs that only show a program's shapes, at a prior draw that may be hard to solve
_LEAST_RTOL: ContextVar[float | None] = ContextVar("least_rtol", default=None)


@contextmanager
def short_spans(least_rtol: float = 0.0) -> Iterator[None]:
    """For one sampling interval of a plant, which a single step often covers: solvers try that first."""
    token = _LEAST_RTOL.set(least_rtol)
    try:
        yield
    finally:
        _LEAST_RTOL.reset(token)


def _combined(weights: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    return reduce(torch.add, (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight))


def _dormand_prince(slope: Slope, t: Tensor, y: Tensor, h: Tensor, atol: float) -> tuple[Tensor, Tensor]:
    """The solution after a step, and an estimate of its error."""
    slopes = [slope(t, y)]
    for weights in _STAGES:
        following = y + h * _combined(weights, slopes)
        slopes.append(slope(t + sum(weights) * h, following))
    return following, h * _combined(_ERROR, slopes)


def _extrapolated_euler(slope: Slope, t: Tensor, y: Tensor, h: Tensor, atol: float) -> tuple[Tensor, Tensor]:
    """Linearly implicit Euler steps, extrapolated (Deuflhard, 1985), here at a fixed order.

    The order holds for any matrix in place of the Jacobian. So that is found by differences, and has no gradient.
    """
    first, identity, nudges = slope(t, y), torch.eye(len(y), dtype=y.dtype), _DIFFERENCE * (y.abs() + atol)
    jacobian = stop_gradient(torch.stack([slope(t, y + nudge) - first for nudge in nudges * identity], 1) / nudges)
    row: list[Tensor] = []
    for count in range(1, _ORDER + 1):
        inverse, change = torch.linalg.inv_ex(identity - h / count * jacobian).inverse, torch.zeros_like(y)
        for done in range(count):
            change = change + h / count * (inverse @ (slope(t + done * h / count, y + change) if done else first))
        previous, row = row, [change]
        for column, above in enumerate(previous, 1):  # the Aitken-Neville table
            row.append(row[-1] + (row[-1] - above) * (count / column - 1))
    return y + row[-1], row[-1] - row[-2]


def odeint(
    slope: Callable[..., Any],
    y0: Any,
    times: Any,
    args: Sequence[Any] = (),
    *,
    stiff: bool = False,
    rtol: float = 1e-8,
    atol: float = 1e-10,
    max_steps: int = 2000,
) -> Tensor:
    """The solution `[T, ...]` of `dy/dt = slope(t, y, *args)` at each of `times`. It is `y0` at the first.

    It is an ordinary differentiable torch function, and compiles with the program that calls it. Where the solver
    fails, the rest of the solution is NaN, which a sampler takes for zero density.

    Args:
        slope: Returns a tensor like `y`, or a list of its elements.
        y0: The state at `times[0]`, of any shape.
        times: `[T]`, in rising order.
        args: Further arguments of `slope`.
        stiff: False uses the explicit method of Dormand and Prince. True uses a linearly implicit one, for rates that
            differ by orders of magnitude; its cost grows with the cube of the state's size.
        rtol: The error allowed in one step, relative to each element of the state.
        atol: The error allowed besides, in the state's units.
        max_steps: The most steps to try between two of `times`.
    """
    rtol, atol = checked(rtol, Positive, "rtol"), checked(atol, Positive, "atol")
    max_steps, given, times = checked(max_steps, Count, "max_steps"), _as_one_tensor(y0), _as_one_tensor(times).double()
    if times.ndim != 1 or not len(times) or not (times.diff() >= 0).all():
        raise InputError("odeint's times must be flat, not empty, and in rising order")
    if (least := _LEAST_RTOL.get()) is not None and least > rtol:
        rtol, atol = least, atol * least / rtol
    dtype, method = (
        given.dtype if given.is_floating_point() else torch.float64,
        (_dormand_prince, _extrapolated_euler)[stiff],
    )

    def flat_slope(t: Tensor, y: Tensor) -> Tensor:
        if (found := _as_one_tensor(slope(t, y.reshape(given.shape), *args))).shape != given.shape:
            raise InputError(f"the slope has shape {tuple(found.shape)}, but y0 has {tuple(given.shape)}")
        return found.double().reshape(-1)

    def step(state: Tensor, end: Tensor) -> Tensor:
        y, (t, wanted, tried) = state[:-5], state[-5:-2]
        arrives = wanted >= end - t
        h = torch.where(arrives, end - t, wanted)
        following, error = method(flat_slope, t, y, h, atol)
        ratio = stop_gradient((error / (atol + rtol * torch.maximum(y.abs(), following.abs()))).square().mean().sqrt())
        accepted, size = ratio <= 1, stop_gradient(h)
        size = size * torch.where(ratio == ratio, 0.9 * ratio ** (-1 / _ORDER), 0.0).clamp(0.2, 5.0)
        done = accepted & arrives
        size = torch.where(done, torch.maximum(size, wanted), size)  # a step that was cut short says little
        fails = ~done & ((tried + 1 >= max_steps) | (t + size == t) | y.isnan().any())
        y = torch.where(accepted, following, y).masked_fill(fails, math.nan)
        t = torch.where(done, end, torch.where(accepted, t + h, t))
        flags = [flag.double() for flag in (accepted, ~(done | fails))]
        return torch.cat([y, torch.stack([t, stop_gradient(size), (tried + 1) * flags[1], *flags])])

    first_size = stop_gradient(times[-1] - times[0]) / (1000 if least is None else 1)
    state = torch.cat([given.double().reshape(-1), torch.stack([times[0], first_size]), times.new_zeros(3)])
    states = torch.cat([state[None], advance(step, state, times[1:], max_steps)]) if len(times) > 1 else state[None]
    path = states[:, :-5].reshape(len(times), *given.shape)
    if not am_i_wrapped() and path.isnan().any():  # inside a Pyro program, wild parameters are to be expected
        failed = float(times[path.reshape(len(times), -1).isnan().any(1)][0].detach())
        warn(
            f"odeint did not reach the time {failed:g}; the solution may blow up, or need stiff=True or more max_steps"
        )
    return path if dtype == torch.float64 else path.to(dtype)


def _as_one_tensor(values: Any) -> Tensor:
    if isinstance(values, list | tuple) and any(isinstance(value, Tensor) for value in values):
        return torch.stack(torch.broadcast_tensors(*map(_as_one_tensor, values)))
    return values if isinstance(values, Tensor) else torch.as_tensor(values, dtype=torch.float64)
