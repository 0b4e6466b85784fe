"""A fully connected network with a Gaussian prior on its weights."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Count
from dubio.models.linear import LOG_NOISE_PRIOR

WEIGHT_PRIOR_SD = 10.0
_INPUT_GAIN = 3.0  # sharper first-layer features, which fine detail needs; the last layer takes it out again
_LEAST_NOISE = 1e-6

Layer = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class NeuralNetwork(BuiltInModel, kind="neural_network"):
    """A network with SiLU layers of the widths in `hidden`. The default method is `Ensemble`.

    With `heteroscedastic`, it also predicts the noise variance at each input. Several targets share one network.
    """

    hidden: tuple[Count, ...] = (50,)
    heteroscedastic: bool = False
    task: Literal["regression", "classification"] = "regression"

    _default_method = "ensemble"
    _shares_outputs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heteroscedastic and self._classifies:
            raise InputError("NeuralNetwork: heteroscedastic is for regression; a classifier has no noise variance")

    @property
    def _classifies(self) -> bool:  # type: ignore[override]
        return self.task == "classification"

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling(Units.of(x), Units.identity(1) if self._classifies else Units.of(y))

    def _widths(self, x: Tensor, y: Tensor | None) -> tuple[int, ...]:
        if self._classifies:
            return x.shape[1], *self.hidden, 2 if y is None else max(int(y.max()) + 1, 2)
        targets = 1 if y is None or y.ndim == 1 else y.shape[1]
        return x.shape[1], *self.hidden, targets * (2 if self.heteroscedastic else 1)

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        widths = self._widths(x, y)
        weights = pyro.sample("weights", dist.Normal(x.new_zeros(weight_count(widths)), WEIGHT_PRIOR_SD).to_event(1))
        outputs = forward(unpack(weights[None], widths), x[None])[0]
        if self._classifies:
            likelihood, y = dist.Categorical(logits=outputs), None if y is None else y.reshape(len(x))
        else:
            if self.heteroscedastic:
                mean, noise = mean_and_noise(outputs)
            else:
                prior = dist.LogNormal(*x.new_tensor(LOG_NOISE_PRIOR)).expand(widths[-1:]).to_event(1)
                mean, noise = outputs, pyro.sample("noise_variance", prior)
            if y is None or y.ndim == 1:
                likelihood = dist.Normal(mean[:, 0], noise[..., 0].sqrt())
            else:
                likelihood = dist.Normal(mean, noise.sqrt()).to_event(1)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=y)


def weight_count(widths: tuple[int, ...]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


def unpack(weights: Tensor, widths: tuple[int, ...]) -> list[Layer]:
    """Each layer's matrix and bias from flat `weights` `[S, P]`. They are scaled so that all widths behave alike."""
    sizes = [size for inputs, outputs in pairwise(widths) for size in (inputs * outputs, outputs)]
    pieces = weights.split(sizes, 1)
    layers = []
    for depth, (matrix, bias, shape) in enumerate(zip(pieces[::2], pieces[1::2], pairwise(widths), strict=True)):
        gain = _INPUT_GAIN ** ((depth == 0) - (depth == len(widths) - 2))
        layers.append((matrix.unflatten(1, shape) * (gain / math.sqrt(shape[0])), bias[:, None] * gain))
    return layers


def forward(layers: list[Layer], x: Tensor) -> Tensor:
    """S networks at once: `[S or 1, N, D]` to `[S, N, outputs]`."""
    x = x.expand(len(layers[0][0]), -1, -1)
    for depth, (matrix, bias) in enumerate(layers):
        x = torch.baddbmm(bias, torch.nn.functional.silu(x) if depth else x, matrix)
    return x


def mean_and_noise(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A heteroscedastic network's two halves. Softplus, unlike exp, does not explode away from the data."""
    mean, raw = outputs.chunk(2, -1)
    return mean, torch.nn.functional.softplus(raw).square() + _LEAST_NOISE
