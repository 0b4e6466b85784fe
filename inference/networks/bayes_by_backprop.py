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
from dubio.inference.networks.early_stopping import default_steps, may_overfit
from dubio.inference.networks.trainer import Trainer, adam_step, cosine_rates
from dubio.inference.networks.validation import Rehearsal, most_doubtful, shocks
from dubio.models.neural_network import NeuralNetwork

_FIRST_RHO, _RATE = -4.0, 0.03
_TEMPERATURES = (0.02, 0.15, 1.0)  # weights on the KL divergence
_REFRESH = 10  # steps between updates of a learned prior


@fits(SVI, NeuralNetwork)
def fit_weights(method: SVI, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """It starts from a trained network, since from a random one the ELBO first prunes most units for good.

    Even so the plain ELBO often underfits. Unless the prior was given, the weight on the KL divergence therefore rises
    in stages, and the last stage that does well on held-out rows is kept.
    """
    if method.guide not in ("auto", "mean_field"):
        raise InputError(
            'SVI fits a NeuralNetwork with guide="mean_field"; for another, fit PyroProgram(model.program) instead'
        )
    steps = min(method.steps, default_steps(len(data.x)))
    run = Rehearsal(model, data, seed, "SVI", steps=steps, batch_size=method.batch_size)
    size, generator = run.network.size, torch.Generator(data.device).manual_seed(derive(seed, "weight noise"))
    run.trainer.precision[:size] = 0  # the prior enters through the closed-form KL divergence instead
    guide = torch.cat([run.stop.parameters, torch.full_like(run.weights, _FIRST_RHO)], 1)

    def sample(guide: Tensor, member: int, count: int) -> tuple[Tensor, None]:
        mean, sd = guide[member, :size].double(), softplus(guide[member, -size:].double())
        return mean + sd * shocks(run.generator, count, size).to(sd), None

    temperatures, verdicts = _TEMPERATURES if may_overfit(run.trainer) else (1.0,), []
    for temperature in temperatures:
        guide = _ascend(run.trainer, guide, temperature, -(-steps // len(temperatures)), generator)
        verdicts.append(run.judged(partial(sample, guide), method.draws))
    if not guide.isfinite().all():
        warn("do not trust this SVI fit: training diverged")
    return most_doubtful(reversed(verdicts))


def _ascend(trainer: Trainer, guide: Tensor, temperature: float, steps: int, generator: torch.Generator) -> Tensor:
    """Adam on the minibatch ELBO. A `guide` `[K, P + L + P]` is the means, the log noise variances and the rhos."""
    size, scale, share = trainer.network.size, trainer.model.prior_scale, temperature / trainer.sizes[:, None]
    state = guide.new_zeros(len(guide), 5, guide.shape[1])
    state[:, 0] = guide
    means, rhos = state[:, 0, :-size], state[:, 0, -size:]
    with progress("Bayes by backprop", steps) as bar:
        for step, rate in enumerate(cosine_rates(_RATE, steps).tolist()):
            sds, noise = softplus(rhos), torch.empty_like(rhos).normal_(generator=generator)
            if step % _REFRESH == 0:
                batches = trainer.batches(_REFRESH)
                # The prior variance that maximises the ELBO is each layer's mean square.
                prior = scale**2 if scale else trainer.network.layer_means(means[:, :size] ** 2 + sds**2) + 1e-4
            drawn = means.clone()
            drawn[:, :size].addcmul_(sds, noise)
            by_mean = trainer.gradient(drawn, batches[:, step % _REFRESH])
            by_sd = by_mean[:, :size] * noise + share * (sds / prior - 1 / sds)
            by_mean[:, :size] += share * means[:, :size] / prior
            adam_step(state, torch.cat([by_mean, by_sd * rhos.sigmoid()], 1), rate, step + 1)
            bar.update()
    return state[:, 4].clone()
