"""The fits whose hyperparameters come from exact evidences: of all rows, of a subset, or of neighbourhoods."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from dubio.core.dispatch import fits
from dubio.core.errors import InputError, warn
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import torch_stream
from dubio.core.scaling import Units
from dubio.inference.exact import Exact
from dubio.inference.gp.hyperparameters.evidence import Rows
from dubio.inference.gp.hyperparameters.optimise import rows_of, sample_of, searching, tuned
from dubio.inference.gp.hyperparameters.parameters import Search
from dubio.inference.gp.inducing import one_per_cluster
from dubio.inference.gp.kernels.fourier import expanded, random_features
from dubio.inference.gp.posteriors.basis import FeatureBelief, SparseBelief, Sums, WeightedBelief
from dubio.inference.gp.posteriors.exact import ExactBelief, require_affordable
from dubio.inference.gp.posteriors.local import LocalBelief
from dubio.inference.lbfgs import minimise
from dubio.models import GaussianProcess, LocalGP, RandomFeatureGP

_TUNING_ROWS = 1000
_NEIGHBOURHOODS, _FEW_NEIGHBOURHOODS, _NEIGHBOURHOOD_ROWS = 10, 4, 250
_JUDGED_ROWS = 8192


def kept_rows(model: GaussianProcess, data: Data, seed: int) -> Rows:
    rows, count = rows_of(model, data), min(model.subset or len(data.x), len(data.x))
    require_affordable(count, data.device)
    if model.placement == "clustered" and count < len(rows.x):
        return rows.at(one_per_cluster(rows.x, count, seed))
    return sample_of(rows, count, seed)


@fits(Exact, GaussianProcess)
def fit_exact(method: Exact, model: GaussianProcess, data: Data, seed: int, start: Belief | None) -> ExactBelief:
    rows = kept_rows(model, data, seed)
    with searching(model, data, rows, seed) as search:
        return ExactBelief(
            *search.frozen(tuned(search, [rows], seed, start)), rows.x, rows.y, rows.noise, device=data.device
        )


def _neighbourhoods(rows: Rows, count: int, seed: int) -> list[Rows]:
    """Disjoint groups of nearby rows, which show the short scales that a thin sample takes for noise."""
    x, blocks = Units.of(rows.x).to_model(rows.x), []
    taken = torch.zeros(len(x), dtype=torch.bool)
    count = min(count, len(x) // _NEIGHBOURHOOD_ROWS)
    for centre in torch.randint(len(x), (count,), generator=torch_stream(seed, "neighbourhoods")):
        distances = (x - x[centre]).square_().sum(1).masked_fill(taken, math.inf)
        taken[near := distances.topk(_NEIGHBOURHOOD_ROWS, largest=False).indices] = True
        blocks.append(rows.at(near))
    return blocks


def coarse_or_fine(
    search: Search,
    rows: Rows,
    thin: int,
    seed: int,
    start: Belief | None,
    unseen: Callable[[np.ndarray], WeightedBelief],
) -> np.ndarray:
    """The hyperparameters of `thin` random rows or of neighbourhoods: whichever serve the model `unseen` better."""
    points = [tuned(search, [sample_of(rows, thin, seed)], seed, start)]
    if len(rows.x) <= max(thin, 2 * _NEIGHBOURHOOD_ROWS) or not len(points[0]):
        return points[0]
    points.append(tuned(search, _neighbourhoods(rows, _FEW_NEIGHBOURHOODS, seed), seed))
    judged = sample_of(rows, _JUDGED_ROWS, seed)
    return max(points, key=lambda point: finished(unseen(point), judged, search, check=False).log_evidence()[0])


@fits(Exact, LocalGP)
def fit_local(method: Exact, model: LocalGP, data: Data, seed: int, start: Belief | None) -> LocalBelief:
    rows, threshold = rows_of(model, data), data.scaling.target_variance(model.threshold) or 0.0
    if model.neighbours is None:
        require_affordable(len(rows.x), data.device)
    with searching(model, data, rows, seed) as search:
        blocks = [rows]
        if len(rows.x) > _TUNING_ROWS:
            blocks = [sample_of(rows, _TUNING_ROWS // 2, seed), *_neighbourhoods(rows, _NEIGHBOURHOODS, seed)]
        prior, noise = search.frozen(tuned(search, blocks, seed, start))
    return LocalBelief(prior, noise, *rows, model.neighbours, threshold, device=data.device)


@fits(Exact, RandomFeatureGP)
def fit_features(method: Exact, model: RandomFeatureGP, data: Data, seed: int, start: Belief | None) -> WeightedBelief:
    rows = rows_of(model, data)

    def unseen(point: np.ndarray) -> FeatureBelief:
        prior, noise = search.frozen(point)
        if not (terms := expanded(moments := prior.on(data.device))):
            raise InputError(
                "RandomFeatureGP needs a kernel that is a short sum of products of stationary and linear ones; "
                "use SparseGP"
            )
        features = random_features(
            moments, terms, search.inputs, -(-model.features // 2), torch_stream(seed, "features")
        )
        sums = Sums.empty(2 * len(features.amplitudes))
        return FeatureBelief(prior, noise, sums, features, rows.x[:8].clone(), device=data.device)

    with searching(model, data, rows, seed) as search:
        belief = unseen(coarse_or_fine(search, rows, _TUNING_ROWS, seed, start, unseen))
    return finished(belief, rows, search)


def finished(unseen: WeightedBelief, rows: Rows, search: Search, *, check: bool = True) -> WeightedBelief:
    """The posterior given `rows`. It warns if the basis cannot follow them as closely as a given noise says."""
    belief = unseen.seeing(rows)
    if search.given is None:
        # FITC's noise is not a common factor of its rows' variances.
        fitc = isinstance(belief, SparseBelief) and belief.approximation == "fitc"
        return belief if fitc else _with_best_noise(belief, search)
    if not check:
        return belief
    x, y, known = sample_of(rows, _TUNING_ROWS, 0)
    predictive = belief.predict(x)
    variance = predictive.epistemic_variance[:, 0] + (belief.noise if known is None else known) + search.floor
    if (excess := float(((y - predictive.mean[:, 0]).square() / variance).mean().sqrt())) > 3:
        warn(
            f"do not trust this {type(search.model).__name__}: it misses its own rows by {excess:.3g} times the sd "
            "that it claims; let noise_variance be learned, or give it more inducing points or features"
        )
    return belief


def _with_best_noise(belief: WeightedBelief, search: Search) -> WeightedBelief:
    """Set the noise by the evidence of all rows, so that it takes up what the basis cannot fit."""
    sums, hyper = belief.sums, search.noise
    values, vectors = (part.numpy() for part in torch.linalg.eigh(sums.outer))
    values, along = values.clip(0), np.square(sums.inner.numpy() @ vectors)
    centre, pull = hyper.centre[0] - math.log(belief.noise), search.model.hyperpriors / hyper.sd**2

    def loss(log: np.ndarray) -> tuple[float, np.ndarray]:
        totals = values + np.exp(log)
        left = (sums.misfit - (along / totals).sum()) * np.exp(-log)
        value = left + (sums.rows - len(values)) * log + np.log(totals).sum() + pull * (log - centre) ** 2
        slope = (along / totals**2).sum() - left + sums.rows - (values / totals).sum() + 2 * pull * (log - centre)
        return value[0] / 2, slope / 2

    factor = math.exp(minimise(loss, np.zeros(1), [(math.log(search.floor / belief.noise), 30.0)]).point[0])
    return replace(belief, noise=belief.noise * factor, sums=sums.rescaled(factor))
