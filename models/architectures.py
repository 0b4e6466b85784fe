"""Networks as functions of flat weights `[S, P]`, in units in which every layer starts at about N(0, 1)."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.randomness import derive, normal, torch_stream

_INPUT_GAIN = 3.0  # sharper first-layer features, which fine detail needs; the last layer takes it out again

Forward = Callable[[Tensor], Tensor]


class Architecture(ABC):
    """The flat weights are pieces of these `shapes`, in turn. A matrix has its inputs on `input_axis`."""

    shapes: list[tuple[int, ...]]
    input_axis: int

    @abstractmethod
    def bound(self, weights: Tensor) -> Forward:
        """S networks at once: `[S or 1, N, D]` to `[S, N, outputs]`."""

    @abstractmethod
    def initial(self, count: int, seed: int) -> Tensor:
        """Different starting weights `[count, P]`."""

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def _matrices(self) -> list[int]:
        return [position for position, shape in enumerate(self.shapes) if len(shape) > 1] or [0]

    @property
    def last_layer(self) -> int:
        """Where the last matrix starts."""
        return sum(self.sizes[: self._matrices[-1]])

    def layer_means(self, values: Tensor) -> Tensor:
        """Each of `values` `[S, P]` replaced by the mean over its matrix or bias."""
        return torch.cat([piece.mean(1, keepdim=True).expand_as(piece) for piece in values.split(self.sizes, 1)], 1)

    def dropped(self, weights: Tensor, rate: float, generator: torch.Generator) -> Tensor:
        """Each network without a random share of its hidden units, or of its inputs if it has none."""
        masks = [torch.ones(len(weights), size) for size in self.sizes]
        for position in self._matrices[1:] or self._matrices:
            shape = self.shapes[position]
            units = [length if axis == self.input_axis else 1 for axis, length in enumerate(shape)]
            kept = torch.rand(len(weights), *units, generator=generator, dtype=torch.float32) >= rate
            masks[position] = kept.expand(-1, *shape).flatten(1) / (1 - rate)
        return weights * torch.cat(masks, 1).to(weights)


class Dense(Architecture):
    """SiLU layers of these `widths`, from the inputs to the outputs."""

    input_axis = 0

    def __init__(self, widths: tuple[int, ...]) -> None:
        self.widths = widths
        self.shapes = [shape for pair in pairwise(widths) for shape in (pair, pair[1:])]
        gains = [_INPUT_GAIN ** ((depth == 0) - (depth == len(widths) - 2)) for depth in range(len(widths) - 1)]
        # Of each layer's matrix and bias, so that all widths behave alike.
        self.scales = [(gain / math.sqrt(inputs), gain) for gain, inputs in zip(gains, widths, strict=False)]

    def bound(self, weights: Tensor) -> Forward:
        pieces = weights.split(self.sizes, 1)
        layers = [
            (matrix.unflatten(1, shape) * scales[0], bias[:, None] * scales[1])
            for matrix, bias, shape, scales in zip(
                pieces[::2], pieces[1::2], self.shapes[::2], self.scales, strict=True
            )
        ]

        def forward(x: Tensor) -> Tensor:
            x = x.expand(len(weights), -1, -1)
            for depth, (matrix, bias) in enumerate(layers):
                x = torch.baddbmm(bias, torch.nn.functional.silu(x) if depth else x, matrix)
            return x

        return forward

    def initial(self, count: int, seed: int) -> Tensor:
        return normal(torch_stream(seed, "weights"), count, self.size)


def evaluation_copy(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    module = copy.deepcopy(module).to(device, dtype).eval()
    for part in module.modules():
        if isinstance(part, torch.nn.RNNBase):  # cuDNN differentiates these only in training mode
            part.train().dropout = 0.0
    return module


class ModuleArchitecture(Architecture):
    """The trainable parameters of a user's module. It always runs in evaluation mode, so it is a fixed function."""

    input_axis = 1

    def __init__(self, module: torch.nn.Module, input_shape: tuple[int, ...] | None) -> None:
        self._module, self._input_shape = module, input_shape
        self._copies: dict[tuple[torch.device, torch.dtype], torch.nn.Module] = {}
        self._checked: dict[int, Tensor] = {}
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise InputError("the module has lazy layers; call it once on some rows before passing it in")
        free = {name: tuple(value.shape) for name, value in module.named_parameters() if value.requires_grad}
        if not free:
            raise InputError("the module has no trainable parameters")
        self._names, self.shapes = list(free), list(free.values())
        self._units = [math.prod(shape[1:]) ** -0.5 for shape in self.shapes]
        self._convolves = any(len(shape) > 2 for shape in self.shapes)
        # vmap has no rules for recurrent layers.
        self._supports_vmap = not any(isinstance(part, torch.nn.RNNBase) for part in module.modules())

    def checked_outputs(self, inputs: int) -> Tensor:
        """Its outputs `[3, outputs]` for some rows of this width, once it has proved to be a function of each row."""
        if inputs in self._checked:
            return self._checked[inputs]
        weights, x = self._flat(self._module), normal(torch_stream(0), 3, inputs)
        try:
            with isolated():
                together, alone = self._call(weights, x), self._call(weights, x[:2])
        except (RuntimeError, AttributeError, IndexError, ValueError) as error:
            raise InputError(
                f"the module does not turn a batch of shape {(3, *(self._input_shape or (inputs,)))} into a tensor of "
                f"outputs for each row; check its sizes and input_shape: {error}"
            ) from error
        if together[:2].shape != alone.shape or not torch.allclose(together[:2], alone):
            raise InputError("the module's output for a row is random, or depends on the other rows, in eval mode")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.bound(weights.expand(2, -1))(x[None, :1])
        except RuntimeError:  # it branches on a value, say
            self._supports_vmap = False
        return self._checked.setdefault(inputs, together)

    def bound(self, weights: Tensor) -> Forward:
        self._copy(weights.device, weights.dtype)  # it cannot be made under vmap

        def forward(x: Tensor) -> Tensor:
            x = x.expand(len(weights), -1, -1)
            if x.shape[1] == 0:
                return x.new_zeros(len(weights), 0, self.checked_outputs(x.shape[2]).shape[1])
            # On a CPU, a batch of convolutions with different weights is slower than taking turns.
            if self._supports_vmap and len(weights) > 1 and (x.is_cuda or x.shape[1] == 1 or not self._convolves):
                return torch.vmap(self._call)(weights, x)
            return torch.stack([self._call(*pair) for pair in zip(weights, x, strict=True)])

        return forward

    def initial(self, count: int, seed: int) -> Tensor:
        """The module's own values, and then fresh ones from each layer's own rule."""
        starts = [self._flat(self._module)]
        for member in range(1, count):
            with isolated(derive(seed, "weights", member)):
                fresh = copy.deepcopy(self._module)
                for part in fresh.modules():
                    getattr(part, "reset_parameters", lambda: None)()
            starts.append(self._flat(fresh))
        return torch.stack(starts)

    def _flat(self, module: torch.nn.Module) -> Tensor:
        pairs = zip(self._names, self._units, strict=True)
        return torch.cat([module.get_parameter(name).detach().double().flatten() / unit for name, unit in pairs])

    def _call(self, weights: Tensor, x: Tensor) -> Tensor:
        pieces = zip(self._names, weights.split(self.sizes), self.shapes, self._units, strict=True)
        values = {name: piece.reshape(shape) * unit for name, piece, shape, unit in pieces}
        rows = x.reshape(len(x), *(self._input_shape or (-1,)))
        outputs: Any = torch.func.functional_call(self._copy(x.device, x.dtype), values, (rows,))
        return outputs.reshape(len(x), -1)

    def _copy(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        if (device, dtype) not in self._copies:
            self._copies[device, dtype] = evaluation_copy(self._module, device, dtype).requires_grad_(False)
        return self._copies[device, dtype]
