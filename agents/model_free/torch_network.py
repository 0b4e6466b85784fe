"""The plain twin of the native network. It serves encoders and GPUs."""

import copy

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_free.encoders import Encoder
from dubio.agents.model_free.networks import Network, dense
from dubio.agents.model_free.passes import AVERAGE, GRADIENT, TARGET, WEIGHTS
from dubio.inference.networks.trainer import deterministic_cudnn
from dubio.native.adam import BETA2, torch_adam_step


class TorchNetwork(Network):
    """The flat weights are those of the members' layers, and then those of the encoder, which the members share."""

    def __init__(
        self, widths: tuple[int, ...], weights: np.ndarray, encoder: Encoder | None, device: torch.device
    ) -> None:
        self.widths, self.members, self._split = widths, len(weights), weights.size
        self._encoders = {WEIGHTS: encoder, TARGET: copy.deepcopy(encoder)} if encoder else {}
        self._encoder_parameters = encoder.parameters if encoder else []
        pieces = [torch.from_numpy(weights).to(device), *self._encoder_parameters]
        flat = torch.cat([piece.detach().flatten() for piece in pieces])
        self.state = flat.new_zeros(6, len(flat))
        for row in (WEIGHTS, TARGET, AVERAGE):
            self.state[row] = flat

    def forward(
        self, states: np.ndarray, choices: np.ndarray | None = None, *, target: bool = False, members: int | None = None
    ) -> np.ndarray:
        row = TARGET if target else WEIGHTS
        with torch.set_grad_enabled(not target), deterministic_cudnn(self.state.device):
            self._layers = self.state[row, : self._split].detach().requires_grad_()
            x = self._encoders[row](self._tensor(states)) if self._encoders else self._tensor(states)
            if choices is not None:
                x = self._inputs = torch.cat([x, self._tensor(choices)], 1).requires_grad_()
            self._outputs = dense(self._layers.view(self.members, -1)[:members], self.widths, x)
        outputs = self._outputs.detach().cpu().numpy().copy()
        if not np.isfinite(outputs).all():
            raise FloatingPointError("a network's output is not finite; check the encoder, or lower the learning_rate")
        return outputs

    def backward(self, upstream: np.ndarray) -> None:
        pieces = self._derivatives([self._layers, *self._encoder_parameters], upstream)
        self.state[GRADIENT] = torch.cat([piece.flatten() for piece in pieces])

    def choice_gradient(self, upstream: np.ndarray, size: int) -> np.ndarray:
        return self._derivatives([self._inputs], upstream)[0][:, -size:].cpu().numpy()

    def step(self, rate: float) -> None:
        share, (weights, gradient, first, second, _, average) = self.count_step(), self.state
        torch_adam_step(weights, gradient, first, second, rate, self.steps, BETA2)
        average.lerp_(weights, share)
        self._load(WEIGHTS)

    def move_target(self, share: float) -> None:
        self.state[TARGET].lerp_(self.state[WEIGHTS], share)
        self._load(TARGET)

    def restore(self, snapshot: dict) -> None:
        super().restore(snapshot | {"state": snapshot["state"].to(self.state.device)})
        self._load(WEIGHTS)
        self._load(TARGET)

    def _load(self, row: int) -> None:
        if self._encoder_parameters:
            self._encoders[row].load(self.state[row, self._split :])

    def _tensor(self, values: np.ndarray) -> Tensor:
        # A copy, since an encoder may work in place.
        return torch.from_numpy(np.array(values, np.float32, order="C")).to(self.state.device)

    def _derivatives(self, inputs: list, upstream: np.ndarray) -> tuple[Tensor, ...]:
        with deterministic_cudnn(self.state.device):
            return torch.autograd.grad(self._outputs, inputs, self._tensor(upstream), materialize_grads=True)
