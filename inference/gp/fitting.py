"""Chooses a Gaussian process's hyperparameters: the maximum of the marginal likelihood times the hyperpriors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.protocols import Belief, Data
from dubio.inference.gp.belief import ProcessBelief, jittered_cholesky, require_affordable
from dubio.inference.gp.evidence import FusedEvidence
from dubio.inference.gp.priors import MaternPrior, ModulePrior
from dubio.inference.minimising import Minimum, minimise
from dubio.models.gaussian_process import LEAST_NOISE, GaussianProcess, Hyperpriors

_RESTARTS_UP_TO = 300  # rows; with more, the best of the screened starts is nearly always in the right basin
_REACH = 8  # sds of a hyperprior
_DESCRIPTION = "fitting the Gaussian process"


def fit_process(model: GaussianProcess, data: Data, seed: int, start: Belief | None) -> ProcessBelief:
    require_affordable(len(data.x))
    if model.kernel is None and model.mean is None:
        return _fit_fused(model, data, start)
    with isolated(seed), exact_gpytorch(), torch.enable_grad():
        return _fit_module(model, data)


def _checked(best: Minimum) -> np.ndarray:
    if not math.isfinite(best.value):
        raise InputError(
            "the covariance is singular at every start; give a larger noise_variance, or let it be learned"
        )
    if not best.finished:
        warn("do not trust this Gaussian process: the search for its hyperparameters did not settle")
    return best.point


def _fit_fused(model: GaussianProcess, data: Data, start: Belief | None) -> ProcessBelief:
    x, y = data.x, data.y[:, 0]
    evidence, priors = FusedEvidence(x.numpy(), y.numpy()), Hyperpriors.for_data(x, y)
    # The search moves in units of each hyperprior's sd from its centre, so it is the same whatever the data's units.
    centres = np.concatenate([np.atleast_1d(centre.numpy()) for centre, _ in priors])
    sds = np.concatenate([np.full(centre.numel(), sd) for centre, sd in priors])
    low, high = np.full(len(sds), -_REACH, float), np.full(len(sds), _REACH, float)
    given, floor = data.scaling.target_variance(model.noise_variance), math.exp(centres[-3]) * LEAST_NOISE
    low[-2] = (math.log(floor if given is None else max(given, floor * 1e-4)) - centres[-2]) / sds[-2]
    high[-2] = high[-2] if given is None else low[-2]

    def loss(point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
        value, slope = evidence(centres + sds * point, gradient=gradient)
        return 0.5 * point @ point - value, point - sds * slope

    starts = [
        np.array([*[length] * x.shape[1], 0, noise, 0]) for length in (0.5, -0.3, -1.2, -2) for noise in (0.4, -1)
    ]
    restarts = 3 if len(x) <= _RESTARTS_UP_TO else 1
    if isinstance(start, ProcessBelief) and isinstance(prior := start.prior, MaternPrior):
        logs = np.log([*prior.lengthscale.tolist(), prior.signal_variance, max(start.noise, floor)])
        starts, restarts = [*starts, (np.append(logs, prior.constant) - centres) / sds], min(restarts, 2)
    starts = list(np.unique(np.clip(starts, low, high), axis=0))
    starts.sort(key=lambda point: np.nan_to_num(loss(point, False)[0], nan=np.inf))
    bounds = list(zip(low, high, strict=True))
    searches = [minimise(loss, at, bounds, tolerance=1e-7, description=_DESCRIPTION) for at in starts[:restarts]]
    rough = min(searches, key=lambda search: search.value).point
    best = centres + sds * _checked(minimise(loss, rough, bounds, tolerance=1e-12, description=_DESCRIPTION))
    fitted = MaternPrior(torch.from_numpy(np.exp(best[:-3])), math.exp(best[-3]), float(best[-1]))
    return ProcessBelief(fitted, math.exp(best[-2]) if given is None else given, x, y)


def module_evidence(module: Any) -> Tensor:
    """The log marginal likelihood of a GPyTorch module by dense Cholesky: the plain twin of the fused evidence."""
    x, y = module.train_inputs[0], module.train_targets
    factor, _ = jittered_cholesky(module.covar_module(x).to_dense(), module.likelihood.noise)
    return torch.distributions.MultivariateNormal(module.mean_module(x), scale_tril=factor).log_prob(y)


def _fit_module(model: GaussianProcess, data: Data) -> ProcessBelief:
    module = model._module(data.scaling, data.x, data.y[:, 0]).train()
    try:
        module.covar_module(data.x[:2]).to_dense(), module.mean_module(data.x[:2])
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"the kernel or the mean does not fit x, which has {data.x.shape[1]} columns: {error}"
        ) from error
    if free := [parameter for parameter in module.parameters() if parameter.requires_grad]:

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            torch.nn.utils.vector_to_parameters(torch.tensor(point), free)
            try:
                value = -module_evidence(module) - module.log_hyperprior()
            except ValueError:
                return math.nan, point
            slopes = torch.autograd.grad(value, free, materialize_grads=True)
            return value.item(), torch.cat([slope.reshape(-1) for slope in slopes]).numpy()

        initial = torch.nn.utils.parameters_to_vector(free).detach().numpy()
        best = _checked(minimise(loss, initial, tolerance=1e-12, description=_DESCRIPTION))
        torch.nn.utils.vector_to_parameters(torch.tensor(best), free)
    values = {name: dict(module.get_submodule(name).state_dict()) for name in ("covar_module", "mean_module")}
    prior = ModulePrior(model, data.x.shape[1], values)
    return ProcessBelief(prior, module.likelihood.noise.item(), data.x, data.y[:, 0])
