"""The fits whose hyperparameters come from exact evidences: of all rows, of a subset, or of neighbourhoods."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dubio.core.dispatch import fits
from dubio.core.errors import InputError, warn
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import torch_stream
from dubio.core.scaling import Units
from dubio.inference.exact import Exact
from dubio.inference.gp.hyperparameters.false_noise import warn_of_false_noise
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search, maximise_evidence
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.hyperparameters.residuals import missed_signal
from dubio.inference.gp.inducing import one_per_cluster
from dubio.inference.gp.kernels.fourier import random_features, sum_of_products
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.basis import BasisBelief, FeatureBelief, SparseBelief, SufficientStatistics
from dubio.inference.gp.posteriors.exact import ExactBelief, require_affordable
from dubio.inference.gp.posteriors.local import LocalBelief
from dubio.inference.lbfgs import minimise
from dubio.models import GaussianProcess, GPyTorchModel, LocalGP, RandomFeatureGP
from dubio.models.likelihoods import is_gaussian

_TUNING_ROWS = 1000
_NEIGHBOURHOODS, _FEW_NEIGHBOURHOODS, _NEIGHBOURHOOD_ROWS = 10, 4, 250
_VALIDATION_ROWS, _CHECKED_ROWS = 8192, 2000


def kept_rows(model: GaussianProcess | GPyTorchModel, data: Data, seed: int) -> TrainingRows:
    rows, subset = TrainingRows.of(model, data), model.subset if isinstance(model, GaussianProcess) else None
    require_affordable(count := min(subset or len(rows.x), len(rows.x)), data.device)
    if isinstance(model, GaussianProcess) and model.placement == "clustered" and count < len(rows.x):
        return rows.at(one_per_cluster(rows.x, count, seed))
    return rows.sample(count, seed)


@fits(Exact, GaussianProcess, GPyTorchModel, when=is_gaussian)
def fit_exact(method: Exact, model: Any, data: Data, seed: int, start: Belief | None) -> ExactBelief:
    with hyperparameter_search(model, data, kept_rows(model, data, seed), seed) as search:
        prior, noise = search.freeze(maximise_evidence(search, [search.rows], seed, start, final=True))
    return ExactBelief(prior, noise, *search.rows, device=data.device)


def _neighbourhoods(rows: TrainingRows, count: int, seed: int) -> list[TrainingRows]:
    """Disjoint groups of nearby rows, which show the short scales that a thin sample takes for noise."""
    x, blocks = Units.robust(rows.x).to_model(rows.x), []
    taken = torch.zeros(len(x), dtype=torch.bool)
    count = min(count, len(x) // _NEIGHBOURHOOD_ROWS)
    for centre in torch.randint(len(x), (count,), generator=torch_stream(seed, "neighbourhoods")):
        distances = (x - x[centre]).square_().sum(1).masked_fill(taken, math.inf)
        taken[near := distances.topk(_NEIGHBOURHOOD_ROWS, largest=False).indices] = True
        blocks.append(rows.at(near))
    return blocks


def best_subset_fit(
    search: HyperparameterSearch,
    rows: TrainingRows,
    thin: int,
    seed: int,
    start: Belief | None,
    prior_belief: Callable[[np.ndarray], BasisBelief],
) -> np.ndarray:
    """The hyperparameters of `thin` random rows or of neighbourhoods: whichever serve `prior_belief` better."""
    points = [maximise_evidence(search, [rows.sample(thin, seed)], seed, start)]
    if len(rows.x) <= max(thin, 2 * _NEIGHBOURHOOD_ROWS) or not len(points[0]):
        return points[0]
    points.append(maximise_evidence(search, _neighbourhoods(rows, _FEW_NEIGHBOURHOODS, seed), seed))
    validation = rows.sample(_VALIDATION_ROWS, seed)
    beliefs = (fit_weights(prior_belief(point), validation, search, check=False) for point in points)
    return points[np.argmax([belief.log_evidence()[0] for belief in beliefs])]


@fits(Exact, LocalGP)
def fit_local(method: Exact, model: LocalGP, data: Data, seed: int, start: Belief | None) -> LocalBelief:
    rows, threshold = TrainingRows.of(model, data), data.scaling.target_variance(model.threshold) or 0.0
    if model.neighbours is None:
        require_affordable(len(rows.x), data.device)
    with hyperparameter_search(model, data, rows, seed) as search:
        blocks = [rows]
        if len(rows.x) > _TUNING_ROWS:
            blocks = [rows.sample(_TUNING_ROWS // 2, seed), *_neighbourhoods(rows, _NEIGHBOURHOODS, seed)]
        prior, noise = search.freeze(maximise_evidence(search, blocks, seed, start, final=True))
    return LocalBelief(prior, noise, *rows, model.neighbours, threshold, device=data.device)


@fits(Exact, RandomFeatureGP)
def fit_features(method: Exact, model: RandomFeatureGP, data: Data, seed: int, start: Belief | None) -> BasisBelief:
    rows = TrainingRows.of(model, data)

    def prior_belief(point: np.ndarray) -> FeatureBelief:
        prior, noise = search.freeze(point)
        if not (terms := sum_of_products(process := prior.on(data.device))):
            raise InputError(
                "RandomFeatureGP needs a kernel whose spectrum dubio knows: a short sum of products of the built-in "
                "stationary and linear ones; use SparseGP"
            )
        generator = torch_stream(seed, "features")
        features = random_features(process, terms, search.inputs, -(-model.features // 2), generator)
        sums = SufficientStatistics.empty(2 * len(features.amplitudes))
        return FeatureBelief(prior, noise, sums, features, rows.x[:8].clone(), device=data.device)

    with hyperparameter_search(model, data, rows, seed) as search:
        belief = prior_belief(best_subset_fit(search, rows, _TUNING_ROWS, seed, start, prior_belief))
    return fit_weights(belief, rows, search)


def fit_weights(prior: BasisBelief, rows: TrainingRows, search: HyperparameterSearch, check: bool = True) -> Any:
    """The posterior given `rows`. It warns if the basis leaves signal in a learned noise, or exceeds a given one."""
    belief = prior.updated(rows)
    if search.given is None:
        # FITC's noise is not a common factor of its rows' variances.
        fitc = isinstance(belief, SparseBelief) and belief.approximation == "fitc"
        belief = belief if fitc else _with_best_noise(belief, search)
        if check:
            x, y, _ = rows.sample(_CHECKED_ROWS, 0)
            missed = missed_signal(x.numpy(), (y - belief.predict(x).mean[:, 0]).numpy())
            warn_of_false_noise(search, belief.noise, missed, "use more inducing points or features, or ")
        return belief
    if not check:
        return belief
    x, y, known = rows.sample(_TUNING_ROWS, 0)
    predictive = belief.predict(x)
    variance = predictive.epistemic_variance[:, 0] + (belief.noise if known is None else known) + search.floor
    if (excess := float(((y - predictive.mean[:, 0]).square() / variance).mean().sqrt())) > 3:
        warn(
            f"do not trust this {type(search.model).__name__}: it misses its own rows by {excess:.3g} times the sd "
            "that it claims; let noise_variance be learned, or give it more inducing points or features"
        )
    return belief


def _with_best_noise(belief: BasisBelief, search: HyperparameterSearch) -> BasisBelief:
    """Set the noise by the evidence of all rows, so that it takes up what the basis cannot fit."""
    sums, parameter = belief.sums, search.priors.noise
    values, vectors = (part.numpy() for part in torch.linalg.eigh(sums.outer))
    values, along = values.clip(0), np.square(sums.inner.numpy() @ vectors)
    centre, penalty = parameter.centre[0] - math.log(belief.noise), search.model.hyperpriors / parameter.sd**2

    def loss(log: np.ndarray) -> tuple[float, np.ndarray]:
        totals = values + np.exp(log)
        left = (sums.misfit - (along / totals).sum()) * np.exp(-log)
        value = left + (sums.rows - len(values)) * log + np.log(totals).sum() + penalty * (log - centre) ** 2
        derivative = (along / totals**2).sum() - left + sums.rows - (values / totals).sum()
        return value[0] / 2, derivative / 2 + penalty * (log - centre)

    factor = math.exp(minimise(loss, np.zeros(1), [(math.log(search.floor / belief.noise), 30.0)]).point[0])
    return replace(belief, noise=belief.noise * factor, sums=sums.rescaled(factor))
