"""A user's torch module in front of a network's layers."""

from typing import Any

import torch
from torch import Tensor, nn

from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.randomness import normal, torch_stream
from dubio.models.architectures import evaluation_copy


def is_recurrent(module: Any) -> bool:
    return module is not None and any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in module.modules())


class Encoder:
    """A float32 copy of `module`, which gets each state in this `shape`. It runs in evaluation mode."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...], device: torch.device) -> None:
        self._module, self._shape = evaluation_copy(module, device, torch.float32), shape
        self.parameters = [value for value in self._module.parameters() if value.requires_grad]
        self.sizes, self._device = [value.numel() for value in self.parameters], device

    def __call__(self, states: Tensor) -> Tensor:
        """`[B, D]` to features `[B, F]`. Of a bare GRU, LSTM or RNN they are its last output."""
        module, x = self._module, states.reshape(len(states), *self._shape)
        if isinstance(module, nn.RNNBase):
            x = x.reshape(len(x), self._shape[0] if len(self._shape) > 1 else 1, -1)
            return module(x)[0][:, -1] if module.batch_first else module(x.transpose(0, 1))[0][-1]
        return module(x).reshape(len(x), -1)

    def width(self) -> int:
        """The number of features, once the module has proved to be a function of each state."""
        x = normal(torch_stream(0), 3, torch.Size(self._shape).numel()).to(self._device, torch.float32)
        try:
            with isolated(), torch.no_grad():
                torch.set_default_dtype(torch.float32)
                together, alone = self(x), self(x[1:])
        except (RuntimeError, AttributeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"the encoder does not turn a batch of shape {(3, *self._shape)} into a tensor of features for each "
                f"row; check its sizes, the order of its axes and memory=: {error}"
            ) from error
        if together[1:].shape != alone.shape or not torch.allclose(together[1:], alone, rtol=1e-2, atol=1e-4):
            raise InputError(
                "the encoder's output for a row is random, or depends on the other rows, in eval mode; "
                "a recurrent layer inside it needs batch_first=True"
            )
        return together.shape[1]

    def load(self, flat: Tensor) -> None:
        with torch.no_grad():
            for value, piece in zip(self.parameters, flat.split(self.sizes), strict=True):
                value.copy_(piece.view_as(value))
