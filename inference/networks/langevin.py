"""SGLD over a network's weights, with all chains side by side."""

import numpy as np
import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import derive
from dubio.inference.networks.curvature import diagonal_curvature
from dubio.inference.networks.early_stopping import Noise, default_steps
from dubio.inference.networks.trainer import Trainer
from dubio.inference.networks.validation import ValidationFit, antithetic_normals, draw_count
from dubio.inference.programs.approximation import Approximation, RunningMoments
from dubio.inference.samplers.sgld import SGLD
from dubio.models.neural_network import SAMPLING_PRIOR_SCALE, NeuralNetwork

_THIN, _WINDOWS = 4, 3
_STABLE = 0.4  # step times the largest curvature; at 2 a chain explodes
_MAX_DRIFT = 3.0  # in a coordinate's own sds
_FULL_UP_TO = 300


@fits(SGLD, NeuralNetwork)
def fit_chains(method: SGLD, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """Welling and Teh (2011), with a diagonal preconditioner fixed in the warm-up, and limits on the step and drift.

    Each chain starts from a trained network of its own. They share no mode, so a running Gaussian takes one.
    """
    if isinstance(method.init, dict):
        raise InputError("SGLD starts a NeuralNetwork from trained weights; leave out init")
    copies, thin = method.chains if method.keep == "draws" else 1, method.thin or _THIN
    steps = min(default_steps(len(data.x)), (method.warmup + method.draws) * thin)
    fit = ValidationFit(model, data, seed, "SGLD", copies=copies, steps=steps, batch_size=method.batch_size)
    size, count = fit.network.size, draw_count(fit.network.size, copies * method.draws)
    fit.trainer.precision[:size] = (model.prior_scale or SAMPLING_PRIOR_SCALE) ** -2
    chains, kept = _LangevinChains(method, fit, seed), []
    with progress("SGLD", (method.warmup + method.draws) * thin) as bar:
        for _ in range(_WINDOWS):
            chains.tune()
            for step in chains.next_steps(method.warmup * thin // _WINDOWS):
                chains.move(step)
                bar.update()
        chains.tune()
        # Snapshots are evenly spaced in the sum of the steps, so that their plain average weighs each by its step.
        sizes = chains.next_steps(method.draws * thin)
        due = np.diff(np.floor(np.cumsum(sizes) / sum(sizes) * -(-count // copies) + 1e-9), prepend=0)
        moments = [RunningMoments(size, size <= _FULL_UP_TO) for _ in fit.weights] if method.keep == "gaussian" else []
        for number, (step, snapshots) in enumerate(zip(sizes, due, strict=True)):
            chains.move(step)
            kept += [chains.points[:, :size].clone()] * int(snapshots) if snapshots else []
            for running, point in zip(moments if number % thin == 0 else (), chains.points, strict=False):
                running.add(point[None, :size].double().cpu().numpy())
            bar.update()
    if not chains.points.isfinite().all():
        warn("do not trust this SGLD fit: its chains diverged; lower step")
    draws = torch.stack(kept, 1)

    def sample(member: int, wanted: int) -> tuple[Tensor, Tensor | None]:
        if not moments:
            return draws[member] if member else draws[:copies].flatten(0, 1), None
        gaussian = Approximation.from_covariance(moments[member].mean, moments[member].covariance + 1e-30)
        mean, sd, factor = (torch.from_numpy(part).to(draws.device) for part in gaussian)
        noise = antithetic_normals(fit.generator, wanted, size).to(mean)
        return mean + (noise @ factor.T if factor.shape[1] else noise * sd), mean

    return fit.evaluate(sample, count).belief()


class _LangevinChains:
    """Steps are in units of `sds`, which the warm-up takes from the curvature."""

    def __init__(self, method: SGLD, fit: ValidationFit, seed: int) -> None:
        self._method, self._trainer, self._noise = method, fit.trainer, fit.stop.noise
        self.points, self._sds = fit.stop.parameters.clone(), fit.trainer.free.expand_as(fit.stop.parameters).clone()
        self._generator = torch.Generator(self.points.device).manual_seed(derive(seed, "langevin"))
        self._done, self._limit = 0, np.inf

    def tune(self) -> None:
        trainer, size = self._trainer, self._trainer.network.size
        if self._method.precondition:
            each = [
                diagonal_curvature(trainer, member, point[:size], self._noise_at(point[size:]))
                for member, point in enumerate(self.points)
            ]
            # An inactive unit may become active, so each weight gets at least its layer's mean curvature.
            curvatures = torch.stack(each) + trainer.network.layer_means(torch.stack(each))
            self._sds[:, :size] = (curvatures + trainer.precision[:size]).rsqrt()
            self._sds[:, size:] = trainer.free[size:] * trainer.sizes[:, None].rsqrt()
        self._limit = _STABLE / _largest_curvature(trainer, self.points, self._sds, self._normal())

    def next_steps(self, count: int) -> list[float]:
        times, self._done = self._done + 1.0 + np.arange(count), self._done + count
        return np.fmin(self._method.step * times**-self._method.decay, self._limit).tolist()

    def move(self, step: float) -> None:
        trainer = self._trainer
        gradient = trainer.gradient(self.points, trainer.batches(1)[:, 0]) * trainer.sizes[:, None] * self._sds
        drift = (-step * gradient).clamp_(-_MAX_DRIFT, _MAX_DRIFT)
        self.points.addcmul_(self._sds, drift.add_(self._normal(), alpha=(2 * step) ** 0.5))

    def _normal(self) -> Tensor:
        return torch.empty_like(self.points).normal_(generator=self._generator)

    def _noise_at(self, log_noise: Tensor) -> Noise:
        """As the chain's own likelihood has it, not as held-out rows would."""
        zero = torch.zeros_like(log_noise)
        return Noise(zero, zero + 1) if self._trainer.model.heteroscedastic else Noise(log_noise.exp(), zero)


def _largest_curvature(trainer: Trainer, points: Tensor, sds: Tensor, direction: Tensor) -> float:
    """Of any member's loss on one batch, in units of `sds`: power iteration on differences of the gradient."""
    rows = trainer.batches(1)[:, 0]
    for _ in range(12):
        direction = 0.1 * direction / direction.norm(dim=1, keepdim=True)
        ahead, behind = (trainer.gradient(points + sign * sds * direction, rows) for sign in (1, -1))
        direction = (ahead - behind) * sds * trainer.sizes[:, None] / 0.2
    return float(direction.norm(dim=1).max())
