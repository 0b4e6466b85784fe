"""The variational fit: a start from a Gaussian fit to transformed targets, and then L-BFGS on the ELBO."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data, Method
from dubio.inference.approximations.point import Laplace
from dubio.inference.gp.fitting import kept_rows
from dubio.inference.gp.generalised.belief import GeneralisedProcessBelief
from dubio.inference.gp.generalised.regressions import exact_regression, mode_regression, sparse_regression
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search, maximise_evidence
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.inducing import place_inducing
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.exact import ExactBelief
from dubio.inference.gp.posteriors.latent import LatentGaussianBelief
from dubio.inference.gp.sparse.fitting import _lengths, prior_belief
from dubio.inference.likelihoods.checks import require_support, warn_if_outliers_gather, warn_if_overdispersed
from dubio.inference.likelihoods.variational import (
    Prior,
    Solution,
    Start,
    Variational,
    final_sites,
    first_sites,
    fit_sites,
    maximise_elbo,
)
from dubio.models import GaussianProcess, SparseGP
from dubio.models.likelihoods import LIKELIHOODS, Likelihood, is_not_gaussian

_STARTING_ROWS, _SPARSE_TUNING_ROWS = 1000, 4096
_TOLERANCE = 1e-5  # nats for each row
_CLIPPED = 3.0  # robust sds


def _as_gaussian(likelihood: Likelihood, y: Tensor) -> Iterator[Tensor]:
    """Stand-ins for the targets, which are roughly the latent function plus Gaussian noise."""
    if likelihood.counts:
        # The stretch gives the logarithm of small counts the slope in f that adding 1 takes from it.
        mean = (y.sum() + 0.5) / len(y)
        yield mean.log() + (1 + 1 / mean) * ((y + 1) / (mean + 1)).log()
        return
    # Far targets may be outliers, or a peak of the function. Each reading has its own optimum.
    units = likelihood.units(y[:, None])
    yield (clipped := units.to_user(units.to_model(y).clamp(-_CLIPPED, _CLIPPED)))
    if (y - clipped).abs().max() > _CLIPPED * units.scale:
        yield y


def _starts(search: HyperparameterSearch, data: Data, rows: TrainingRows, seed: int) -> Iterator[Start]:
    model: Any = search.model
    likelihood, gaussian = LIKELIHOODS[model.likelihood], replace(model, likelihood="gaussian")
    few = rows.sample(_STARTING_ROWS, seed)
    for y in _as_gaussian(likelihood, few.y):
        with hyperparameter_search(gaussian, data, stand_in := TrainingRows(few.x, y), seed) as own:
            fitted = ExactBelief(*own.freeze(maximise_evidence(own, [stand_in], seed)), few.x, y)
        if (point := search.warm_start(fitted)) is None:
            point = maximise_evidence(search, [TrainingRows(few.x, y, y.new_full(y.shape, fitted.noise))], seed)
        logs = np.array([parameter.centre for parameter in likelihood.parameters])
        if not likelihood.counts:
            logs[0] = math.log(max(0.5 * fitted.noise, search.floor)) / 2
        point = np.clip(point, *np.transpose(search.bounds)) if search.bounds else point
        yield Start(point, logs, first_sites(likelihood, rows.y, logs, fitted.predict(rows.x).mean[:, 0].detach()))


def _maximised(search: HyperparameterSearch, rows: TrainingRows, at: Prior, start: Start) -> Solution:
    likelihood = LIKELIHOODS[cast(Any, search.model).likelihood]
    own = [parameter.bounds for parameter in likelihood.parameters]
    if not likelihood.counts:  # the noise has the floor that Gaussian noise has
        own[0] = math.log(search.floor) / 2, start.logs[0] + own[0][1]
    bounds = (search.bounds or [(-math.inf, math.inf)] * len(start.point)) + own
    return maximise_elbo(likelihood, rows.y, at, bounds, start, _TOLERANCE * len(rows.y))


def _belief(model: Any, latent: LatentGaussianBelief, solution: Solution, rows: TrainingRows) -> Belief:
    belief = GeneralisedProcessBelief((latent,), model.likelihood, rows.y.new_tensor(np.exp(solution.logs))[None])
    warn_if_overdispersed(model, belief, rows.x, rows.y)
    warn_if_outliers_gather(model, belief, rows.x, rows.y)
    return belief


@fits(Variational, GaussianProcess, when=is_not_gaussian)
@fits(Laplace, GaussianProcess, when=is_not_gaussian)
def fit_exact(method: Method, model: GaussianProcess, data: Data, seed: int, start: Belief | None) -> Belief:
    """Laplace's approximation is of the function alone: its joint mode with the hyperparameters fits every row."""
    require_support(model, data)
    likelihood = LIKELIHOODS[model.likelihood]
    with hyperparameter_search(model, data, rows := kept_rows(model, data, seed), seed) as search:
        at = partial(exact_regression, search, rows.x)
        found = (_maximised(search, rows, at, own) for own in _starts(search, data, rows, seed))
        best = max(found, key=lambda own: own.elbo)
        if isinstance(method, Laplace):
            at = partial(mode_regression, search, rows.x)
            best = fit_sites(likelihood, rows.y, at, Start(best.point, best.logs, best.sites))
        y, precision = final_sites(likelihood, rows.y, best)
        latent = ExactBelief(*search.freeze(best.point), rows.x, y, 1 / precision)
    return _belief(model, latent, best, rows)


@fits(Variational, SparseGP, when=is_not_gaussian)
def fit_sparse(method: Variational, model: SparseGP, data: Data, seed: int, start: Belief | None) -> Belief:
    """The inducing points stay where they are put. Hyperparameters are tuned on some rows; the posterior is of all."""
    require_support(model, data)
    likelihood, rows = LIKELIHOODS[model.likelihood], TrainingRows.of(model, data)
    some, found = rows.sample(_SPARSE_TUNING_ROWS, seed), []
    with hyperparameter_search(model, data, rows, seed) as search:
        for own in _starts(search, data, some, seed):
            search.set_point(own.point)
            if (points := model._given_points(data.scaling)) is None:
                clustered = model.placement != "random"
                points = place_inducing(rows.x, model._count(), clustered, seed, _lengths(search, rows.x))
            found.append((_maximised(search, some, partial(sparse_regression, search, some.x, points), own), points))
        best, points = max(found, key=lambda own: own[0].elbo)
        prior = prior_belief(model, search, best.point, points)
        if some is not rows:
            guess = prior.updated(TrainingRows(some.x, best.sites.y, 1 / best.sites.precision)).predict(rows.x).mean
            sites = first_sites(likelihood, rows.y, best.logs, guess[:, 0].detach())
            best = fit_sites(
                likelihood,
                rows.y,
                partial(sparse_regression, search, rows.x, points),
                Start(best.point, best.logs, sites),
            )
        y, precision = final_sites(likelihood, rows.y, best)
    return _belief(model, prior.updated(TrainingRows(rows.x, y, 1 / precision)), best, rows)
