"""Chooses a Gaussian process's hyperparameters: the maximum of the marginal likelihood times the hyperpriors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from dubio.core.errors import InputError, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import numpy_stream
from dubio.inference.gp.hyperparameters.false_noise import warn_of_false_noise
from dubio.inference.gp.hyperparameters.kernel_search import KernelSearch
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch, Objective
from dubio.inference.gp.hyperparameters.residuals import MissedSignal, missed_signal
from dubio.inference.gp.hyperparameters.scoring import ScoredObjective, maximise_by_scoring
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.lbfgs import Minimum, minimise
from dubio.models.gp.process import BaseGP, KernelGP

_DESCRIPTION = "fitting the Gaussian process"
_FEW_ROWS = 300  # on which several restarts cost little
_REMEDIES, _WORTHWHILE = 4, 0.5  # rounds of restarts, and the gain in nats for which there is another
_FAINT, _FAINT_DEFICIT = 0.35, 20.0  # a correlation, and the nats by which a start for a lower one may trail
_MOST_SCORED = 100  # hyperparameters; beyond, their information matrix costs more than it saves


class _Tolerance(NamedTuple):
    gain: float  # that scoring still expects, in nats
    relative: float  # the share of the value that a step of L-BFGS gains


_ROUGH, _COARSE = _Tolerance(0.3, 1e-4), _Tolerance(1e-2, 1e-6)
_FINE, _FINEST = _Tolerance(2e-3, 1e-7), _Tolerance(1e-7, 1e-12)
# A network's weights go on drifting long after the evidence has stopped rising to any purpose.
_NETWORK = _Tolerance(1e-2, 1e-5)


@contextmanager
def hyperparameter_search(model: BaseGP, data: Data, rows: TrainingRows, seed: int) -> Iterator[HyperparameterSearch]:
    with isolated(seed) if model._uses_gpytorch else nullcontext(), torch.enable_grad():
        if isinstance(model, KernelGP) and not model._uses_gpytorch:
            yield KernelSearch(model, data.scaling, rows, data.device)
        else:
            from dubio.inference.gp.hyperparameters.custom_module import CustomModuleSearch, ModuleSearch

            search = ModuleSearch if isinstance(model, KernelGP) else CustomModuleSearch
            yield search(model, data.scaling, rows, data.device, seed)


def _ascend(
    search: HyperparameterSearch,
    objective: Objective,
    start: np.ndarray,
    tolerance: _Tolerance,
    known: Sequence[Minimum] = (),
) -> Minimum:
    """The mode above `start`: by scoring if the objective has an information matrix, and else or then by L-BFGS."""
    if isinstance(objective, ScoredObjective) and search.bounds and len(start) <= _MOST_SCORED:
        found = maximise_by_scoring(objective, start, search.bounds, tolerance.gain, _DESCRIPTION, known)
        if found.finished:
            return found
        start = found.point

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, derivative = objective(point * search.step_scales)
        return -value, -derivative * search.step_scales

    scaled = start / search.step_scales
    best = minimise(loss, scaled, search.bounds, tolerance=tolerance.relative, description=_DESCRIPTION)
    return best._replace(point=best.point * search.step_scales)


def _value(found: Minimum) -> float:
    return found.value


def _screened(objective: Objective, starts: Sequence[np.ndarray]) -> list[np.ndarray]:
    distinct = {start.tobytes(): start for start in starts}.values()
    return sorted(distinct, key=lambda point: np.nan_to_num(-objective(point, False)[0], nan=np.inf))


def maximise_evidence(
    search: HyperparameterSearch,
    blocks: Sequence[TrainingRows],
    seed: int,
    earlier: Belief | None = None,
    *,
    final: bool = False,
) -> np.ndarray:
    """The best point for the evidence of `blocks`. The search runs from the starts that have the highest value.

    If this is the `final` fit, and not the start of another, it warns of signal that it has had to leave as noise.
    """
    starts, rows = search.starts(blocks[0], numpy_stream(seed, "starts")), sum(len(block.x) for block in blocks)
    if not len(own := starts[0]):
        return own
    objective = search.objective(blocks)
    warm_start = search.warm_start(earlier) if isinstance(earlier, ProcessBelief) else None
    default = 1 if rows > _FEW_ROWS else 3 if warm_start is None else 2
    restarts = search.model.restarts or default + 2 * search.multimodal
    if warm_start is not None:
        starts.append(warm_start)
    elif rows > _FEW_ROWS and not search.multimodal and restarts == 1:
        small = search.objective([blocks[0].sample(max(_FEW_ROWS // 2, len(blocks[0].x) // 3), seed)])
        starts = [_ascend(search, small, first := _screened(small, starts)[0], _ROUGH).point, first]
    chosen = _screened(objective, starts)[:restarts]
    if search.multimodal and restarts > 1 and not any(start is own for start in chosen):
        chosen[-1] = own
    tolerance = _NETWORK if search.has_network else _FINEST if rows <= _FEW_ROWS else _FINE
    modes: list[Minimum] = []
    for start in chosen:
        modes.append(_ascend(search, objective, start, _COARSE if len(chosen) > 1 else tolerance, modes))
    best = min(modes, key=_value)
    if len(chosen) > 1:
        best = _ascend(search, objective, best.point, tolerance)
    # A small effect that is taken for noise makes a mode of its own, which the screened starts cannot tell apart.
    reset = search.with_lengthscales_reset(best.point)
    if warm_start is None and not search.model.restarts and reset is not None:
        best = min(best, _ascend(search, objective, reset, tolerance, [best]), key=_value)
    if not math.isfinite(best.value):
        advice = "give a larger noise_variance, or let it be learned"
        raise InputError(f"the covariance is singular at every start; {advice}")
    best, missed = _with_missed_signal(search, objective, blocks[0], best, tolerance)
    if final:
        search.set_point(best.point)
        warn_of_false_noise(search, search.current()[1].item(), missed)
    if not best.finished:
        warn("do not trust this Gaussian process: the search for its hyperparameters did not converge")
    return best.point


def _with_missed_signal(
    search: HyperparameterSearch, objective: Objective, rows: TrainingRows, best: Minimum, tolerance: _Tolerance
) -> tuple[Minimum, MissedSignal | None]:
    """Starts again from the scale or the period of whatever the residuals hold. Also returns what they still do."""
    x = rows.x.numpy()
    for attempt in range(_REMEDIES + 1):
        residuals = search.residuals(best.point, rows)
        missed, modes = missed_signal(x, residuals), [best]
        if attempt == _REMEDIES:
            break
        groups = [(group, math.inf) for group in search.restarts_at_periods(best.point, x, residuals)]
        if missed:
            # A faint signal cannot pay for the loss of what the fit already explains.
            allowed = math.inf if missed.correlation > _FAINT else _FAINT_DEFICIT
            groups += [(group, allowed) for group in search.restarts_for(best.point, missed)]
        for group, allowed in groups:
            start = _screened(objective, group)[0]
            if allowed == math.inf or -objective(start, False)[0] < best.value + allowed:
                modes.append(_ascend(search, objective, start, _COARSE, modes))
        if (better := min(modes, key=_value)).value > best.value - _WORTHWHILE:
            break
        best = _ascend(search, objective, better.point, tolerance)
    return best, missed
