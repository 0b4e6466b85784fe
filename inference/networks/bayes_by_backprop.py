"""Bayes by backprop: SVI with independent Gaussian weights, `mean + softplus(rho) * noise`."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import derive
from dubio.inference.approximations.svi import SVI
from dubio.inference.networks.early_stopping import default_steps
from dubio.inference.networks.rehearsal import Rehearsal, shocks
from dubio.inference.networks.trainer import adam_step, cosine_rates
from dubio.inference.pairs import fits
from dubio.models.neural_network import NeuralNetwork

_FIRST_RHO, _RATE = -4.0, 0.03


@fits(SVI, NeuralNetwork)
def fit_weights(method: SVI, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """It starts from a trained network, since from a random one the ELBO first prunes most units for good."""
    if method.guide not in ("auto", "mean_field"):
        raise InputError(
            'SVI fits a NeuralNetwork with guide="mean_field"; for another, fit PyroProgram(model.program) instead'
        )
    steps = min(method.steps, default_steps(len(data.x)))
    run = Rehearsal(model, data, seed, "SVI", steps=steps, batch_size=method.batch_size)
    trainer, size = run.trainer, run.network.size
    trainer.precision[:size] = 0  # the prior enters through the closed-form KL divergence instead
    state = trainer.x.new_zeros(len(run.weights), 5, trainer.parameters.shape[1] + size)
    (means, rhos), rows = state[:, 0].split([trainer.parameters.shape[1], size], 1), trainer.sizes[:, None]
    means[:], rhos[:] = run.stop.parameters, _FIRST_RHO
    generator = torch.Generator(means.device).manual_seed(derive(seed, "weight noise"))
    with progress("Bayes by backprop", steps) as bar:
        for step, rate in enumerate(cosine_rates(_RATE, steps).tolist()):
            sds, noise = softplus(rhos), torch.empty_like(rhos).normal_(generator=generator)
            if step % 10 == 0:
                batches = trainer.batches(10)
                # The prior variance that maximises the ELBO is each layer's mean square.
                learned = run.network.layer_means(means[:, :size].square() + sds.square())
                prior = model.prior_scale**2 if model.prior_scale else learned + 1e-4
            drawn = means.clone()
            drawn[:, :size].addcmul_(sds, noise)
            by_mean = trainer.gradient(drawn, batches[:, step % 10])
            by_sd = by_mean[:, :size] * noise + (sds / prior - 1 / sds) / rows
            by_mean[:, :size] += means[:, :size] / (prior * rows)
            adam_step(state, torch.cat([by_mean, by_sd * rhos.sigmoid()], 1), rate, step + 1)
            bar.update()
    if not state.isfinite().all():
        warn("do not trust this SVI fit: training diverged")

    def sample(member: int, count: int) -> tuple[Tensor, None]:
        average = state[member, 4].double()
        return average[:size] + softplus(average[-size:]) * shocks(run.generator, count, size).to(average), None

    return run.judged(sample, method.draws).belief()
