"""A network with a Gaussian prior on its weights: fully connected, or the user's own torch module."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, TamedUnits, Units, far_values
from dubio.core.settings import Count, Positive
from dubio.models.architectures import Architecture, Dense, ModuleArchitecture
from dubio.models.linear import LOG_NOISE_PRIOR

WEAK_PRIOR_SCALE = 10.0  # for methods that stop early, and so need little else
SAMPLING_PRIOR_SCALE = 1.0  # under which the prior's functions vary about as much as the targets
LEAST_NOISE = 1e-6


@dataclass(frozen=True, kw_only=True)
class NeuralNetwork(BuiltInModel, kind="neural_network"):
    """A Bayesian neural network (MacKay, 1992; Neal, 1996), of SiLU layers or your own torch module.

    Its default method is `Ensemble`. Several targets share one network.

    Args:
        hidden: The widths of the hidden layers. With none it is linear regression.
        heteroscedastic: Whether it also predicts the noise variance at each input (Nix and Weigend, 1994).
        task: "regression" or "classification".
        module: A `torch.nn.Module` in place of `hidden`. For each row it gives a value for each target, a logit for
            each class, or the targets' means followed by their noise scales before a softplus.
        input_shape: The shape in which `module` gets a row, such as (channels, height, width). None is flat.
        prior_scale: The sd of each weight on standardised data, in units of its usual starting size. None leaves it
            to the method.
        noise_variance: A known constant noise variance, in your units. None means learned.
    """

    hidden: tuple[Count, ...] = (50,)
    heteroscedastic: bool = False
    task: Literal["regression", "classification"] = "regression"
    module: Any = None
    input_shape: tuple[Count, ...] | None = None
    prior_scale: Positive | None = None
    noise_variance: Positive | None = None

    default_method = "ensemble"
    _shares_outputs = True
    _runs_on_cuda = True
    _predicts_by_program = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heteroscedastic and self.classifies:
            raise InputError("NeuralNetwork: heteroscedastic is for regression; a classifier has no noise variance")
        if self.noise_variance and (self.heteroscedastic or self.classifies):
            raise InputError("NeuralNetwork: noise_variance is for regression with constant noise")
        if self.module is None:
            if self.input_shape:
                raise InputError("NeuralNetwork: input_shape is for a module of your own; pass module= as well")
        elif not isinstance(self.module, torch.nn.Module):
            raise InputError(f"NeuralNetwork: module cannot be {self.module!r}: it should be a torch.nn.Module")
        elif self.hidden != NeuralNetwork.hidden:
            raise InputError("NeuralNetwork: give hidden or module, not both")
        else:
            object.__setattr__(self, "module", copy.deepcopy(self.module).cpu())

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        return self.task == "classification"

    def _holds_own_code(self) -> bool:
        return self.module is not None

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        targets = Units.identity(1) if self.classifies else Units.of(y)
        inputs = self._input_units(x)
        # Taming would bend a linear network, and would leave a cliff before far targets that far inputs explain.
        if self.hidden and self.input_shape is None and (tamed := TamedUnits.of_far(x)) is not None:
            explained = not self.classifies and len(x) == len(y) and (far_values(x).any(1) & far_values(y).any(1)).any()
            inputs = inputs if explained else tamed
        return Scaling(inputs, targets)

    def _input_units(self, x: Tensor) -> Units:
        """The pixels of a channel share their units, or a convolution would meet a different image in each place."""
        if self.input_shape is None:
            return Units.of(x)
        if (size := torch.Size(self.input_shape).numel()) != x.shape[1]:
            raise InputError(f"input_shape {self.input_shape} holds {size} values, but x has {x.shape[1]} columns")
        channels = Units.of(x.reshape(len(x), self.input_shape[0], -1).mT.flatten(0, 1))
        return Units(*(part.repeat_interleave(size // len(part)) for part in (channels.shift, channels.scale)))

    def _widths(self, x: Tensor, y: Tensor | None) -> tuple[int, ...]:
        hidden = self.hidden if self.module is None else ()
        if y is None and self.module is not None:
            return x.shape[1], self._module_architecture.checked_outputs(x.shape[1]).shape[1]
        if self.classifies:
            return x.shape[1], *hidden, 2 if y is None else max(int(y.max()) + 1, 2)
        targets = 1 if y is None or y.ndim == 1 else y.shape[1]
        return x.shape[1], *hidden, targets * (2 if self.heteroscedastic else 1)

    def _architecture(self, widths: tuple[int, ...]) -> Architecture:
        if self.module is None:
            return Dense(widths)
        if (found := (outputs := self._module_architecture.checked_outputs(widths[0])).shape[1]) != widths[-1]:
            each = "class" if self.classifies else "mean and noise scale" if self.heteroscedastic else "target"
            raise InputError(f"the module gives {found} outputs for a row, but needs {widths[-1]}: one for each {each}")
        if self.classifies and torch.allclose(outputs.sum(1), outputs.new_ones(())):
            raise InputError("the module gives probabilities, but a classifier needs logits; remove its last softmax")
        return self._module_architecture

    @cached_property
    def _module_architecture(self) -> ModuleArchitecture:
        return ModuleArchitecture(self.module, self.input_shape)

    def _given_noise(self, scaling: Scaling) -> Tensor | None:
        return None if self.noise_variance is None else self.noise_variance / scaling.y.scale**2

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        widths = self._widths(x, y)
        network, scale = self._architecture(widths), self.prior_scale or WEAK_PRIOR_SCALE
        weights = pyro.sample("weights", dist.Normal(x.new_zeros(network.size), scale).to_event(1))
        outputs = network.bound(weights[None])(x[None])[0]
        if self.classifies:
            likelihood, y = dist.Categorical(logits=outputs), None if y is None else y.reshape(len(x))
        else:
            if self.heteroscedastic:
                mean, noise = mean_and_noise(outputs)
            elif (given := self._given_noise(scaling)) is not None:
                mean, noise = outputs, given.to(x.dtype)
            else:
                prior = dist.LogNormal(*x.new_tensor(LOG_NOISE_PRIOR)).expand(widths[-1:]).to_event(1)
                mean, noise = outputs, pyro.sample("noise_variance", prior)
            if mean.shape[1] == 1 if y is None else y.ndim == 1:
                likelihood = dist.Normal(mean[:, 0], noise[..., 0].sqrt())
            else:
                likelihood = dist.Normal(mean, noise.sqrt()).to_event(1)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=y)


def mean_and_noise(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A heteroscedastic network's two halves. Softplus, unlike exp, does not explode away from the data."""
    mean, raw = outputs.chunk(2, -1)
    return mean, torch.nn.functional.softplus(raw).square() + LEAST_NOISE
