"""A posterior that is an equal mixture of networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.predictive import ClassPredictive, GaussianMixture, Predictive
from dubio.core.protocols import Belief, Functions
from dubio.core.randomness import balanced_choice
from dubio.models.neural_network import NeuralNetwork, forward, mean_and_noise, unpack

_CHUNK = 8192


@dataclass(frozen=True, eq=False)
class NetworkBelief(Belief, kind="network_belief"):
    model: NeuralNetwork
    widths: tuple[int, ...]
    members: Tensor  # [K, P]
    noise: Tensor  # [L], a constant variance
    noise_factor: Tensor  # [L], on the variance that a heteroscedastic network predicts

    def predict(self, x: Tensor) -> Predictive:
        layers = unpack(self.members, self.widths)
        values, noise = self._observed(torch.cat([forward(layers, rows[None]) for rows in x.split(_CHUNK)], 1))
        return ClassPredictive._mixing(values) if self.model._classifies else GaussianMixture(values, 0.0, noise)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = balanced_choice(generator, len(self.members), count)
        distinct, repeats = chosen.unique(return_inverse=True)
        shared, own = unpack(self.members[distinct], self.widths), unpack(self.members[chosen], self.widths)
        return lambda x: self._observed(forward(shared, x)[repeats] if len(x) == 1 else forward(own, x))

    def _observed(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.model._classifies:
            probs = outputs.softmax(-1)
            return probs, probs * (1 - probs)
        if self.model.heteroscedastic:
            mean, noise = mean_and_noise(outputs)
            return mean, self.noise + self.noise_factor * noise
        return outputs, self.noise
