"""Bayes by backprop: SVI with independent Gaussian weights, `mean + softplus(rho) * noise`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dubio.core.dispatch import fits
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import derive
from dubio.inference.approximations.svi import SVI
from dubio.inference.networks.backprop import AVERAGE, PARAMETERS
from dubio.inference.networks.early_stopping import default_steps, may_overfit
from dubio.inference.networks.trainer import Trainer, cosine_rates
from dubio.inference.networks.validation import ValidationFit, antithetic_normals, most_uncertain
from dubio.models.neural_network import NeuralNetwork

_INITIAL_RHO, _RATE = -4.0, 0.03
_TEMPERATURES = (0.02, 0.15, 1.0)  # weights on the KL divergence
_REFRESH = 10  # steps between updates of a learned prior


@fits(SVI, NeuralNetwork)
def fit_weights(method: SVI, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """Blundell et al. (2015), with a Gaussian prior and its closed-form KL divergence in place of their scale mixture.

    It starts from a trained network, since from a random one the ELBO first prunes most units for good. Even so the
    plain ELBO often underfits. Unless the prior was given, the weight on the KL divergence therefore rises in stages,
    and the last stage that does well on held-out rows is kept.
    """
    if method.guide not in ("auto", "mean_field"):
        raise InputError(
            'SVI fits a NeuralNetwork with guide="mean_field"; for another, fit PyroProgram(model.program) instead'
        )
    steps = min(method.steps, default_steps(len(data.x)))
    fit = ValidationFit(model, data, seed, "SVI", steps=steps, batch_size=method.batch_size)
    size, generator = fit.network.size, torch.Generator(data.device).manual_seed(derive(seed, "weight noise"))
    fit.trainer.precision[:size] = 0  # the prior enters through the closed-form KL divergence instead
    guide = torch.cat([fit.stop.parameters, torch.full_like(fit.weights, _INITIAL_RHO)], 1)

    def sample(guide: Tensor, member: int, count: int) -> tuple[Tensor, None]:
        mean, sd = guide[member, :size].double(), softplus(guide[member, -size:].double())
        return mean + sd * antithetic_normals(fit.generator, count, size).to(sd), None

    temperatures, candidates = _TEMPERATURES if may_overfit(fit.trainer) else (1.0,), []
    for temperature in temperatures:
        guide = _maximise_elbo(fit.trainer, guide, temperature, -(-steps // len(temperatures)), generator)
        candidates.append(fit.evaluate(partial(sample, guide), method.draws))
    if not guide.isfinite().all():
        warn("do not trust this SVI fit: training diverged")
    return most_uncertain(reversed(candidates))


def _maximise_elbo(
    trainer: Trainer, guide: Tensor, temperature: float, steps: int, generator: torch.Generator
) -> Tensor:
    """Adam on the minibatch ELBO. A `guide` `[K, P + L + P]` is the means, the log noise variances and the rhos."""
    size, scale, share = trainer.network.size, trainer.model.prior_scale, temperature / trainer.sizes[:, None]
    state = guide.new_zeros(5, *guide.shape)
    state[PARAMETERS] = guide
    means, rhos = state[PARAMETERS, :, :-size], state[PARAMETERS, :, -size:]
    with progress("Bayes by backprop", steps) as bar:
        for step, rate in enumerate(cosine_rates(_RATE, steps).tolist()):
            sds, noise = softplus(rhos), torch.empty_like(rhos).normal_(generator=generator)
            if step % _REFRESH == 0:
                batches = trainer.batches(_REFRESH)
                # The prior variance that maximises the ELBO is each layer's mean square.
                prior = scale**2 if scale else trainer.network.layer_means(means[:, :size] ** 2 + sds**2) + 1e-4
            drawn = means.clone()
            drawn[:, :size].addcmul_(sds, noise)
            mean_gradient = trainer.gradient(drawn, batches[:, step % _REFRESH])
            sd_gradient = mean_gradient[:, :size] * noise + share * (sds / prior - 1 / sds)
            mean_gradient[:, :size] += share * means[:, :size] / prior
            trainer.update(state, torch.cat([mean_gradient, sd_gradient * rhos.sigmoid()], 1), rate, step + 1)
            bar.update()
    return state[AVERAGE].clone()
