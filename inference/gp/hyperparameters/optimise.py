"""Chooses a Gaussian process's hyperparameters: the maximum of the marginal likelihood times the hyperpriors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from dubio.core.errors import InputError, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import numpy_stream
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch, KernelSearch, Objective
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.lbfgs import Minimum, minimise
from dubio.models.gp.process import BaseGP, KernelGP

_DESCRIPTION = "fitting the Gaussian process"
_FEW_ROWS = 300  # on which several restarts cost little


@contextmanager
def hyperparameter_search(model: BaseGP, data: Data, rows: TrainingRows, seed: int) -> Iterator[HyperparameterSearch]:
    with isolated(seed) if model._uses_gpytorch else nullcontext(), torch.enable_grad():
        if isinstance(model, KernelGP) and not model._uses_gpytorch:
            yield KernelSearch(model, data.scaling, rows, data.device)
        else:
            from dubio.inference.gp.hyperparameters.custom_module import CustomModuleSearch, ModuleSearch

            search = ModuleSearch if isinstance(model, KernelGP) else CustomModuleSearch
            yield search(model, data.scaling, rows, data.device, seed)


def _run_lbfgs(search: HyperparameterSearch, objective: Objective, start: np.ndarray, tolerance: float) -> Minimum:
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, derivative = objective(point * search.step_scales)
        return -value, -derivative * search.step_scales

    best = minimise(loss, start / search.step_scales, search.bounds, tolerance=tolerance, description=_DESCRIPTION)
    return best._replace(point=best.point * search.step_scales)


def _screened(objective: Objective, starts: Sequence[np.ndarray]) -> list[np.ndarray]:
    distinct = {start.tobytes(): start for start in starts}.values()
    return sorted(distinct, key=lambda point: np.nan_to_num(-objective(point, False)[0], nan=np.inf))


def maximise_evidence(
    search: HyperparameterSearch, blocks: Sequence[TrainingRows], seed: int, earlier: Belief | None = None
) -> np.ndarray:
    """The best point for the evidence of `blocks`. L-BFGS runs from those starts that have the highest value."""
    starts, rows = search.starts(blocks[0], numpy_stream(seed, "starts")), sum(len(block.x) for block in blocks)
    if not len(own := starts[0]):
        return own
    objective = search.objective(blocks)
    warm_start = search.warm_start(earlier) if isinstance(earlier, ProcessBelief) else None
    default = 1 if rows > _FEW_ROWS else 3 if warm_start is None else 2
    restarts = search.model.restarts or default + 2 * search.multimodal
    if warm_start is not None:
        starts.append(warm_start)
    elif rows > 2 * _FEW_ROWS and not search.multimodal:
        small = search.objective([blocks[0].sample(_FEW_ROWS, seed)])
        starts.append(_run_lbfgs(search, small, _screened(small, starts)[0], 1e-4).point)
    chosen = _screened(objective, starts)[:restarts]
    if search.multimodal and restarts > 1 and not any(start is own for start in chosen):
        chosen[-1] = own
    if len(chosen) > 1:
        coarse = [_run_lbfgs(search, objective, start, 1e-6) for start in chosen]
        chosen = [min(coarse, key=lambda found: found.value).point]
    # A network's weights go on drifting long after the evidence has stopped rising to any purpose.
    tolerance = 1e-5 if search.has_network else 1e-12 if rows <= _FEW_ROWS else 1e-7
    best = _run_lbfgs(search, objective, chosen[0], tolerance)
    # A small effect that is taken for noise makes a mode of its own, which the screened starts cannot tell apart.
    reset = search.with_lengthscales_reset(best.point)
    if warm_start is None and not search.model.restarts and reset is not None:
        best = min(best, _run_lbfgs(search, objective, reset, tolerance), key=lambda found: found.value)
    if not math.isfinite(best.value):
        advice = "give a larger noise_variance, or let it be learned"
        raise InputError(f"the covariance is singular at every start; {advice}")
    if not best.finished:
        warn("do not trust this Gaussian process: the search for its hyperparameters did not converge")
    return best.point
