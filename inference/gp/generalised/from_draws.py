"""Any method for programs: it samples the hyperparameters and the function at the rows. Each draw is a component."""

from functools import partial

import torch

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import thinned
from dubio.inference.approximations.point import MAP
from dubio.inference.gp.fitting import kept_rows
from dubio.inference.gp.generalised.belief import GeneralisedProcessBelief
from dubio.inference.gp.kernels.priors import KernelPrior
from dubio.inference.gp.posteriors.exact import ExactBelief
from dubio.inference.likelihoods.checks import require_support, warn_if_overdispersed
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.models import GaussianProcess
from dubio.models.gp.process import LATENT_JITTER
from dubio.models.likelihoods import LIKELIHOODS, is_not_gaussian

_COMPONENTS = 200


def _applies(method: type, model: GaussianProcess) -> bool:
    """The joint mode, which `MAP` would find, has so large a signal variance that it fits every row."""
    has_priors = model.hyperpriors and not model._uses_gpytorch
    return is_not_gaussian(method, model) and has_priors and not issubclass(method, MAP)


@fits(ProgramMethod, GaussianProcess, when=_applies)
def fit_program(method: ProgramMethod, model: GaussianProcess, data: Data, seed: int, start: Belief | None) -> Belief:
    require_support(model, data)
    x, y, _ = kept_rows(model, data, seed)
    sites = method._infer(Program(partial(model._program, data.scaling), (x, y), None), seed)[1].sites
    priors, values = (
        model._hyperpriors(data.scaling, x, torch.zeros_like(y)),
        LIKELIHOODS[model.likelihood].draws(sites, "whitened"),
    )

    def component(draw: int) -> ExactBelief:
        drawn = {name: site.flatten(0, 1)[draw] for name, site in sites.items()}
        kernel = {
            own.name: drawn[own.name].log().reshape(-1) if own.sd else torch.from_numpy(own.centre)
            for own in priors.kernel.hyperparameters
        }
        prior = KernelPrior(model._dubio_kernel(), x.shape[1], kernel, float(drawn.get("mean", priors.mean.centre[0])))
        covariance = prior.on(x.device).gram(x)
        jitter = LATENT_JITTER * covariance.diagonal()
        f = prior.constant + torch.linalg.cholesky(covariance + jitter.diag()) @ drawn["whitened"]
        return ExactBelief(prior, 0.0, x, f, jitter)

    kept = thinned(len(values), _COMPONENTS)
    belief = GeneralisedProcessBelief(tuple(map(component, kept.tolist())), model.likelihood, values[kept])
    warn_if_overdispersed(model, belief, x, y)
    return belief
