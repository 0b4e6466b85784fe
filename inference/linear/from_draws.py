"""Linear and logistic regression by any method for programs: their weights are read from its draws."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.errors import InputError
from dubio.core.protocols import Belief, Data
from dubio.inference.likelihoods.checks import require_support, warn_if_overdispersed
from dubio.inference.linear.basis import expand_features, standardise
from dubio.inference.linear.belief import GaussianWeights, LogisticBelief, RegressionBelief, SampledWeights
from dubio.inference.linear.conjugate import linear_conditionals
from dubio.inference.linear.generalised import GeneralisedBelief
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.program import Program
from dubio.inference.samplers.gibbs import Gibbs
from dubio.models import LinearRegression, LogisticRegression
from dubio.models.likelihoods import LIKELIHOODS
from dubio.models.linear import LinearModel, contrasts


def _run(method: ProgramMethod, model: LinearModel, data: Data, seed: int) -> Result:
    return method._infer(Program(partial(model._program, data.scaling), (data.x, data.y), None), seed)[1]


def _weights(result: Result, inputs: int) -> GaussianWeights | SampledWeights:
    """Both sites are unconstrained, so a Gaussian approximation carries over as it is, with no sampling error."""
    sites = {name: width for name, width in (("intercept", 1), ("weights", inputs)) if name in result.sites}
    if result.gaussian is None or result.target is None:
        draws = [result.sites[name].flatten(0, 1) for name in sites]
        return SampledWeights(
            torch.cat([d.reshape(len(d), -1, w) for d, w in zip(draws, sites.values(), strict=True)], -1)
        )
    (mean, sd, factor), slices = result.gaussian, result.target.density.slices
    index = np.concatenate([np.arange(len(mean))[slices[name]].reshape(-1, w) for name, w in sites.items()], -1)
    root = np.concatenate([np.diag(sd)[:, sd > 0], factor], 1)
    return GaussianWeights(torch.from_numpy(mean[index]), torch.from_numpy(np.ascontiguousarray(root[index])))


@fits(ProgramMethod, LinearRegression)
def fit_regression(
    method: ProgramMethod, model: LinearRegression, data: Data, seed: int, start: Belief | None
) -> Belief:
    if model.likelihood != "gaussian":
        return _fit_generalised(method, model, data, seed)
    if isinstance(method, Gibbs) and not method.conditionals:
        method = replace(method, conditionals=linear_conditionals(model, data))
    basis, data = expand_features(model, data)
    change, data = standardise(model, data)
    result = _run(method, model, data, seed)
    weights = _weights(result, data.x.shape[1])
    given = data.scaling.target_variance(model.noise_variance)
    noise: Tensor = result.sites["noise_variance"].flatten() if given is None else data.x.new_tensor([given])
    noise = noise.mean(0, keepdim=True) if isinstance(weights, GaussianWeights) else noise.expand(len(weights.draws))
    weights, noise = weights.unscaled(change, model.intercept), noise * change.y.scale**2
    return RegressionBelief(weights, model.intercept, noise, basis=basis)


def _fit_generalised(method: ProgramMethod, model: LinearRegression, data: Data, seed: int) -> Belief:
    require_support(model, data)
    basis, expanded = expand_features(model, data)
    result = _run(method, model, expanded, seed)
    weights, values = (
        _weights(result, expanded.x.shape[1]),
        LIKELIHOODS[model.likelihood].draws(result.sites, "weights"),
    )
    values = values.median(0, keepdim=True).values if isinstance(weights, GaussianWeights) else values
    belief = GeneralisedBelief(weights, model.intercept, model.likelihood, values, basis=basis)
    warn_if_overdispersed(model, belief, data.x, data.y[:, 0])
    return belief


@fits(ProgramMethod, LogisticRegression)
def fit_logistic(
    method: ProgramMethod, model: LogisticRegression, data: Data, seed: int, start: Belief | None
) -> Belief:
    if model.classes not in (None, found := int(data.y.max()) + 1):
        raise InputError(f"the model has classes={model.classes}, but y has {found} distinct labels")
    basis, data = expand_features(model, data)
    weights = _weights(_run(method, model, data, seed), data.x.shape[1])
    return LogisticBelief(weights.transformed(contrasts(found)) if found > 2 else weights, model.intercept, basis=basis)
