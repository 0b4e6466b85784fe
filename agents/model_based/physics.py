"""A user's Pyro program as the dynamics: fits that are cheap to repeat, and draws that are cheap to call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based.ilqr import Course, advance, steer
from dubio.core.dispatch import fitter_for
from dubio.core.isolation import isolated
from dubio.core.posterior import Posterior
from dubio.core.protocols import Belief, Data, Method, Model
from dubio.core.randomness import balanced_choice, torch_stream
from dubio.inference.fitting import refit
from dubio.inference.program_models.belief import ProgramBelief, fit_program
from dubio.inference.program_models.growing import resampled
from dubio.inference.program_models.likelihoods import elementwise
from dubio.inference.program_models.native_draws import NativeDraws, apply, native_draws
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import read_site
from dubio.inference.residual import ResidualBelief, fit_with_residual, has_residual, with_residual
from dubio.inference.samplers.nuts import NUTS
from dubio.native.jit import native_in_place
from dubio.ode import ROUGH, short_spans

NativeFunctions = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # `[S, N, D]` to values and sds `[S, N, L]`


class _Resampling(Method):
    """Stands for `NUTS()`, which it runs where importance weights show the shortcut to be unsafe."""

    _adds_residual = True

    def _fit(self, model: Model, data: Data, seed: int, start: Belief | None) -> Belief:
        last = start.program if isinstance(start, ResidualBelief) else start
        shortcut = partial(resampled, model, seed=seed, earlier=last.draws if isinstance(last, ProgramBelief) else None)
        program = fit_program(NUTS(), model, data, seed, None, shortcut)
        return with_residual(program, data, seed, start) if has_residual(model) and self._adds_residual else program


class _ProgramAlone(_Resampling):
    _adds_residual = False


def without_residual(posterior: Posterior) -> Posterior:
    parts = (
        replace(part, belief=part.belief.program) if isinstance(part.belief, ResidualBelief) else part
        for part in posterior._parts
    )
    return replace(posterior, _parts=tuple(parts))


def refit_dynamics(
    model: Model, method: Method, x: Tensor, y: Tensor, seed: int, start: Posterior | None, *, residual: bool = True
) -> Posterior:
    """`refit`, which spares a user's program the compiler and the default sampler."""
    if model._has_own_program and method == NUTS() and fitter_for(NUTS, model) in (fit_program, fit_with_residual):
        return replace(refit(model, _Resampling() if residual else _ProgramAlone(), x, y, seed, start), method=method)
    posterior = refit(model, method, x, y, seed, start)
    return posterior if residual else without_residual(posterior)


def models_reward(model: Model, x: Tensor, size: int) -> bool:
    """Whether the reward is among the model's targets. It is not if a program gives just `size` changes of state."""
    if not (model._has_own_program and size and hasattr(model, "program")):
        return True
    try:
        with isolated(), torch.no_grad(), short_spans(ROUGH):
            site = read_site(
                Program(model.program, (x[:1].repeat(2, 1),), None), {}, "y", lambda fn: elementwise(fn, 2)
            )
    except (RuntimeError, IndexError, TypeError, ValueError):
        return True  # the fit says what is wrong
    return site.shape().numel() != 2 * size


class NativeProgram:
    """Draws of a program that gives all the targets by itself."""

    def __init__(self, draws: NativeDraws) -> None:
        self._draws = draws

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._draws(x)

    def follow(self, course: Course, x: np.ndarray) -> None:
        """As `ilqr.follow`, in one native loop."""
        _follow(self._draws.code, self._draws.points, course, x, *self._draws.results(*x.shape[1:3]))


@native_in_place
def _follow(code: Any, points: Any, course: Any, x: Any, changes: Any, sds: Any) -> None:
    size = course.box.shape[1]
    for t in range(len(course.plans)):
        steer(x[t], course.plans[t], course.rows[t], course.gains[t], course.bounds, course.rates[t], size)
        apply(code, points, x[t], changes, sds)
        advance(x[t], changes, sds, course.shocks[t], course.box, size + course.plans.shape[2], x[t + 1])


def native_centre(
    posterior: Posterior, mean_of: Callable[[Posterior], NativeFunctions] | None = None
) -> NativeFunctions | None:
    """A program's most central draw, which stands for its mean function: the mean of two modes would be neither.

    `mean_of` gives the mean of a residual.
    """
    (belief, _), *others = posterior._beliefs()
    if mean_of and isinstance(belief, ResidualBelief) and (known := native_centre(without_residual(posterior))):
        return partial(_summed, known, mean_of(belief.residual))
    if others or not isinstance(belief, ProgramBelief) or belief._count < 2:
        return None
    points = belief._site._points.numpy()
    distances = np.square((points - points.mean(0)) / (points.std(0) + 1e-300)).sum(1)
    draws = native_draws(belief, torch.tensor([distances.argmin()]))
    return None if draws is None else NativeProgram(draws)


def native_functions(
    posterior: Posterior, count: int, seed: int, learned: Callable[[Posterior, int], NativeFunctions] | None = None
) -> NativeFunctions | None:
    """The functions of `posterior.draw(count, seed)`, if they are a program's and it compiles.

    They ignore surplus columns, and with a `count` of 1 they serve any number of particles.
    `learned(posterior, seed)` may give a residual's draws faster than torch does.
    """
    parts: list[NativeFunctions] = []
    for position, (belief, _) in enumerate(posterior._beliefs()):
        program = belief.program if isinstance(belief, ResidualBelief) else belief
        if not isinstance(program, ProgramBelief):
            return None
        stream = torch_stream(seed, "draw", position)
        if (known := native_draws(program, balanced_choice(stream, program._count, count))) is None:
            return None
        if isinstance(belief, ResidualBelief):
            own = int(torch.randint(2**62, (), generator=stream))
            rest = (learned or partial(_through_torch, count))(belief.residual, own)
            parts.append(partial(_summed, known, rest))
        else:
            parts.append(NativeProgram(known))
    return parts[0] if len(parts) == 1 else partial(_side_by_side, parts)


def _through_torch(count: int, posterior: Posterior, seed: int) -> NativeFunctions:
    draws, inputs = posterior.draw(count, seed), posterior._layout.inputs

    @torch.no_grad()
    def functions(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, noise = draws._evaluate(torch.from_numpy(x[..., :inputs]).reshape(count, -1, inputs))
        sds, shape = noise.sqrt().expand_as(values).contiguous(), (*x.shape[:2], -1)
        return values.reshape(shape).numpy(), sds.reshape(shape).numpy()

    return functions


def _summed(known: NativeFunctions, learned: NativeFunctions, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rest, sds = learned(x)
    return known(x)[0] + rest, sds


def _side_by_side(parts: list[NativeFunctions], x: np.ndarray) -> Any:
    return tuple(np.concatenate(columns, 2) for columns in zip(*(part(x) for part in parts), strict=True))
