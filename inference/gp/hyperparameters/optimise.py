"""Chooses a Gaussian process's hyperparameters: the maximum of the marginal likelihood times the hyperpriors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from dubio.core.errors import InputError, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import numpy_stream, torch_stream
from dubio.inference.gp.hyperparameters.evidence import Rows
from dubio.inference.gp.hyperparameters.parameters import KernelSearch, Objective, Search
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.lbfgs import Minimum, minimise
from dubio.models.gp.process import Process

_DESCRIPTION = "fitting the Gaussian process"
_SMALL = 300  # rows, on which several climbs cost little


def rows_of(model: Process, data: Data) -> Rows:
    return Rows(data.x, data.y[:, 0], model._row_noise(data.scaling, len(data.x), data.kept))


@contextmanager
def searching(model: Process, data: Data, rows: Rows, seed: int) -> Iterator[Search]:
    with isolated(seed) if model._modules() else nullcontext(), torch.enable_grad():
        if model._modules():
            from dubio.inference.gp.hyperparameters.modules import ModuleSearch

            yield ModuleSearch(model, data.scaling, rows, data.device)
        else:
            yield KernelSearch(model, data.scaling, rows, data.device)


def sample_of(rows: Rows, count: int, seed: int) -> Rows:
    if len(rows.x) <= count:
        return rows
    return rows.at(torch.randperm(len(rows.x), generator=torch_stream(seed, "sample"))[:count].sort().values)


def climb(search: Search, objective: Objective, start: np.ndarray, tolerance: float) -> Minimum:
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective(point * search.strides)
        return -value, -slope * search.strides

    best = minimise(loss, start / search.strides, search.bounds, tolerance=tolerance, description=_DESCRIPTION)
    return best._replace(point=best.point * search.strides)


def _screened(objective: Objective, starts: Sequence[np.ndarray]) -> list[np.ndarray]:
    distinct = {start.tobytes(): start for start in starts}.values()
    return sorted(distinct, key=lambda point: np.nan_to_num(-objective(point, False)[0], nan=np.inf))


def tuned(search: Search, blocks: Sequence[Rows], seed: int, earlier: Belief | None = None) -> np.ndarray:
    """The best point for the evidence of `blocks`. Starts are screened by their value, and the best are climbed."""
    starts, rows = search.starts(blocks[0], numpy_stream(seed, "starts")), sum(len(block.x) for block in blocks)
    if not len(own := starts[0]):
        return own
    objective = search.objective(blocks)
    resumed = search.resumed(earlier) if isinstance(earlier, ProcessBelief) else None
    usual = 1 if rows > _SMALL else 3 if resumed is None else 2
    climbs = search.model.restarts or usual + 2 * search.has_many_modes
    if resumed is not None:
        starts.append(resumed)
    elif rows > 2 * _SMALL and not search.has_many_modes:
        small = search.objective([sample_of(blocks[0], _SMALL, seed)])
        starts.append(climb(search, small, _screened(small, starts)[0], 1e-4).point)
    chosen = _screened(objective, starts)[:climbs]
    if search.has_many_modes and climbs > 1 and not any(start is own for start in chosen):
        chosen[-1] = own
    if len(chosen) > 1:
        chosen = [min((climb(search, objective, start, 1e-6) for start in chosen), key=lambda found: found.value).point]
    best = climb(search, objective, chosen[0], tolerance := 1e-12 if rows <= _SMALL else 1e-7)
    # A small effect that is taken for noise makes a mode of its own, which the screened starts cannot tell apart.
    if resumed is None and not search.model.restarts and (revived := search.revived(best.point)) is not None:
        best = min(best, climb(search, objective, revived, tolerance), key=lambda found: found.value)
    if not math.isfinite(best.value):
        raise InputError(
            "the covariance is singular at every start; give a larger noise_variance, or let it be learned"
        )
    if not best.finished:
        warn("do not trust this Gaussian process: the search for its hyperparameters did not settle")
    return best.point
