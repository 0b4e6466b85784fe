"""A posterior that is an equal mixture of networks."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture, Predictive
from dubio.core.errors import InputError
from dubio.core.protocols import Belief, Fingerprinted, Functions
from dubio.core.randomness import balanced_choice
from dubio.models.architectures import Architecture, Forward
from dubio.models.neural_network import NeuralNetwork, mean_and_noise

_BLOCK = 2**14  # rows times networks that are evaluated at a time
_DIFFERENCE_STEP = 2.0**-10


def forward(network: Architecture, weights: Tensor, centre: Tensor | None = None) -> Forward:
    """The networks with these `weights`, or their expansions to first order in the weights around `centre`."""
    if centre is None:
        return network.bound(weights)
    # A difference, since forward-mode derivatives are missing for many layers. In float64 its rounding is 1e-12.
    middle, perturbed = network.bound(centre[None]), network.bound(centre + _DIFFERENCE_STEP * (weights - centre))

    def linearised(x: Tensor) -> Tensor:
        base = middle(x.flatten(0, 1)[None])[0].unflatten(0, x.shape[:2])
        return base + (perturbed(x) - base) / _DIFFERENCE_STEP

    return linearised


def in_blocks(function: Forward, networks: int, x: Tensor) -> Tensor:
    return torch.cat([function(rows) for rows in x.split(max(32, _BLOCK // networks), 1)], 1)


@dataclass(frozen=True, eq=False)
class NetworkBelief(Belief, kind="network_belief"):
    model: NeuralNetwork
    widths: tuple[int, ...]
    members: Tensor  # [K, P]
    noise: Tensor  # a constant variance: [L], or [K, 1, L] if each member has its own
    noise_factor: Tensor  # [L], on the variance that a heteroscedastic network predicts
    centre: Tensor | None = None  # [P], if the members are linearised

    def predict(self, x: Tensor) -> Predictive:
        values, noise = self.each(x)
        return ClassPredictive.from_members(values) if self.model.classifies else GaussianMixture(values, 0.0, noise)

    def each(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every member's values `[K, N, L]` at `x` `[N, D]`, and its noise variance, which broadcasts to them."""
        return self._observed(in_blocks(self._forward(self.members), len(self.members), x[None]), self.noise)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = balanced_choice(generator, len(self.members), count)
        distinct, repeats = chosen.unique(return_inverse=True)
        shared = self._forward(self.members[distinct])
        own = cache(lambda: self._forward(self.members[chosen]))  # on demand: many draws of a large network are large
        noise = self.noise if self.noise.ndim == 1 else self.noise[chosen]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            if len(x) == 1:
                return self._observed(in_blocks(shared, len(distinct), x)[repeats], noise)
            return self._observed(own()(x), noise)

        return evaluate

    def _forward(self, weights: Tensor) -> Forward:
        return forward(self.model._architecture(self.widths), weights, self.centre)

    def _observed(self, outputs: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        if self.model.classifies:
            probs = outputs.softmax(-1)
            return probs, probs * (1 - probs)
        if self.model.heteroscedastic:
            mean, noise = mean_and_noise(outputs)
            return mean, constant + self.noise_factor * noise
        return outputs, constant


@dataclass(frozen=True, eq=False)
class ModuleBelief(Fingerprinted, NetworkBelief, kind="module_belief"):
    """The same for a user's module, whose code and frozen parts are not saved."""

    def _fingerprint(self) -> Tensor:
        if self.model.module is None:
            raise InputError("it has no module")
        x = torch.arange(3.0 * self.widths[0], dtype=torch.float64).sin().reshape(1, 3, -1)
        return self._forward(self.members[:1])(x)


def network_belief(model: NeuralNetwork, widths: tuple[int, ...], *tensors: Any) -> NetworkBelief:
    on_cpu = (None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True) for tensor in tensors)
    return (NetworkBelief if model.module is None else ModuleBelief)(model, widths, *on_cpu)  # type: ignore[arg-type]
