"""Fits a sparse Gaussian process: a start from an exact one, maximising the ELBO, and one last pass over the rows."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data
from dubio.core.scaling import Units
from dubio.inference.approximations.svi import SVI
from dubio.inference.exact import Exact
from dubio.inference.gp.fitting import best_subset_fit, fit_weights
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search, maximise_evidence
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.inducing import place_inducing
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.basis import SparseBelief, SufficientStatistics
from dubio.inference.gp.sparse.classification import ClassifierBelief
from dubio.inference.gp.sparse.optimise import SparseObjective, fit_lbfgs, fit_minibatch, refine_natural_gradient
from dubio.models import SparseGP
from dubio.models.gp.scalable import MAX_BASIS
from dubio.models.kernels.expression import Op
from dubio.models.likelihoods import is_gaussian

_FULL_BATCH_ROWS = 2048  # up to here a step on all rows costs little more than one on a minibatch
_STARTING_ROWS = 400
_GRID = 2.0**-24  # of a standard deviation


def _lengths(search: HyperparameterSearch, x: Tensor) -> Tensor:
    """How far to move in each column for the kernel to change: its lengthscale, if it has just one."""
    process, spread = search.current()[0], Units.robust(x).scale
    leaf = process.expression and process.expression.distance_leaf
    if not leaf or leaf.op == Op.PERIODIC:
        return spread
    lengths = process.values[list(leaf.first)].detach().cpu().exp()
    return (10 * spread).index_put((torch.tensor(leaf.columns),), lengths).minimum(10 * spread)


def _as_regressions(rows: TrainingRows) -> list[TrainingRows]:
    """Each of the commonest classes against the rest, as noisy logits. They give the search its start."""
    labels, counts = rows.y.unique(return_counts=True)
    chosen = labels[counts.argsort(descending=True, stable=True)[: 1 if len(labels) == 2 else 4]]
    return [TrainingRows(rows.x, 4 * ((own := (rows.y == label).double()) - own.mean())) for label in chosen]


def prior_belief(model: SparseGP, search: HyperparameterSearch, point: np.ndarray, points: Tensor) -> SparseBelief:
    """The belief at the hyperparameters `point` and the inducing `points`, before any rows."""
    sums = SufficientStatistics.empty(len(points))
    return SparseBelief(*search.freeze(point), sums, points, model.approximation, device=search.device)


@fits(Exact, SparseGP, when=lambda method, model: not model.classifies and is_gaussian(method, model))
@fits(SVI, SparseGP, when=is_gaussian)
def fit_sparse(requested: Exact | SVI, model: SparseGP, data: Data, seed: int, start: Belief | None) -> Belief:
    method = requested if isinstance(requested, SVI) else None
    exact = rows = TrainingRows.of(model, data)
    if model.standardize:
        # The search amplifies the smallest difference, so the rounding errors of a change of units must not reach it.
        rows = TrainingRows((rows.x / _GRID).round_().mul_(_GRID), (rows.y / _GRID).round_().mul_(_GRID), rows.noise)
    with hyperparameter_search(model, data, rows, seed) as search:
        given = model._given_points(data.scaling)
        complete = given is None and len(rows.x) <= model._count()

        @cache
        def inducing_for(point: bytes) -> tuple[Tensor, Tensor]:
            search.set_point(np.frombuffer(point))
            lengths, x = _lengths(search, rows.x), exact.x if complete else rows.x
            if given is not None:
                return given, lengths
            return place_inducing(x, model._count(), model.placement != "random", seed, lengths), lengths

        def at_start(point: np.ndarray) -> SparseBelief:
            return prior_belief(model, search, point, inducing_for(point.tobytes())[0])

        if model.classifies:
            point = maximise_evidence(search, _as_regressions(rows.sample(_STARTING_ROWS, seed)), seed)
        else:
            point = best_subset_fit(search, rows, len(rows.x) if complete else _STARTING_ROWS, seed, start, at_start)
        points, lengths = inducing_for(point.tobytes())
        problem = SparseObjective(search, point, points, lengths.minimum(2 * Units.robust(rows.x).scale))
        if method is not None or len(rows.x) > _FULL_BATCH_ROWS:
            point, natural = fit_minibatch(problem, method or SVI(), seed)
        else:
            point = problem.start if complete or not len(problem.start) else fit_lbfgs(problem)
        belief = prior_belief(model, search, point[: problem.split], problem.points_at(point).cpu())
        if model.classifies:
            outer, inner = (part.to(CPU) for part in refine_natural_gradient(problem, point, natural))
            sums = [SufficientStatistics(*own, 0.0, 0.0, 0) for own in zip(outer, inner, strict=True)]
            logits = (SparseBelief(belief.prior, 0.0, own, belief.points, device=data.device) for own in sums)
            return ClassifierBelief(tuple(logits))
    room = 0 if given is not None else min(2 * model._count(), MAX_BASIS) - len(belief.points)
    return fit_weights(replace(belief, room=room), exact, search)
