"""What these agents have learned, as a function that can be saved."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dubio.agents.control.protocols import Policy
from dubio.agents.control.spaces import Actions, BoxActions, Observations
from dubio.agents.model_free import passes
from dubio.agents.model_free.encoders import Encoder
from dubio.agents.model_free.networks import Network
from dubio.agents.model_free.scales import normalised
from dubio.core.devices import CPU
from dubio.core.errors import InputError, Unavailable
from dubio.core.records import Record


def window(previous: np.ndarray | None, frame: np.ndarray, memory: int) -> np.ndarray:
    """The last `memory` frames, flat and oldest first. An episode's first frame stands for those before it."""
    if memory == 1:
        return frame
    return np.tile(frame, memory) if previous is None else np.concatenate((previous[len(frame) :], frame))


def encoder_shape(observations: Observations, memory: int) -> tuple[int, ...]:
    shape = observations.space.shape or (observations.size,)
    return shape if memory == 1 else (memory, *shape)


@dataclass(frozen=True, eq=False, repr=False)
class Layers(Record, kind="relu_layers"):
    """A network's averaged `weights` `[K, P]`, and those of its encoder."""

    widths: tuple[int, ...]
    weights: np.ndarray
    encoder_weights: np.ndarray

    @classmethod
    def of(cls, network: Network) -> "Layers":
        flat, widths = network.state[passes.AVERAGE].cpu().numpy().copy(), np.array(network.widths)
        if not np.isfinite(flat).all():
            raise FloatingPointError("the agent has diverged: its weights are not finite; lower its learning_rate")
        split = network.members * int((widths[:-1] + 1) @ widths[1:])
        return cls(network.widths, flat[:split].reshape(network.members, -1), flat[split:])

    @cached_property
    def _widths(self) -> np.ndarray:
        widths = np.array(self.widths)
        if (widths < 1).any() or self.weights.shape[1] != (widths[:-1] + 1) @ widths[1:]:
            raise InputError("the policy's weights do not fit its layers")
        return widths

    def __call__(self, x: np.ndarray, member: int = 0) -> np.ndarray:
        if len(x) != self.widths[0]:
            raise InputError(f"the policy's layers take {self.widths[0]} inputs, not {len(x)}; check its encoder")
        values = np.empty(sum(self.widths) + len(self.widths) - 1, np.float32)
        passes.forward_one(self.weights[member], self._widths, x, values)
        return values[-self.widths[-1] :]


@dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy(Policy, kind="network_policy"):
    """The best or most probable action under a network, with no exploration. It runs on the CPU.

    With a `memory` above 1 it remembers the observations that it is called with, until `reset()`.
    """

    _observations: Observations
    _actions: Actions
    _units: np.ndarray  # [2 or 3, D], as `normalised` takes them
    _actor: Layers | None  # None: the best action under the critic
    _critic: Layers | None
    _critic_takes_choices: bool
    _value_units: tuple[float, float]
    memory: int
    _agent: Any  # only if it holds an encoder

    def __repr__(self) -> str:
        layers = self._actor or self._critic
        return f"{type(self).__name__}(layers={layers and layers.widths}, memory={self.memory})"

    def __call__(self, observation: Any) -> Any:
        return self._actions.action(self._choice(self._inputs(observation, remember=True)))

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return from this observation, which is not remembered."""
        if self._critic is None:
            raise Unavailable('this policy has no value estimate; train with baseline="value"')
        x = self._inputs(observation, remember=False)
        features, (level, unit) = self._features(self._critic, x), self._value_units
        if self._critic_takes_choices:
            features = np.concatenate((features, self._choice(x)), dtype=np.float32)
        outputs = np.array([self._critic(features, member) for member in range(len(self._critic.weights))])
        return level + unit * float(outputs.max() if self._actor is None else outputs[:, 0].mean())

    def reset(self) -> None:
        self._episode.clear()

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    @cached_property
    def _episode(self) -> dict[str, np.ndarray]:
        return {}

    @cached_property
    def _encoders(self) -> dict[Layers, Encoder]:
        return {}

    def _inputs(self, observation: Any, remember: bool) -> np.ndarray:
        frames = window(self._episode.get("frames"), self._observations.encode(observation), self.memory)
        if remember:
            self._episode["frames"] = frames
        return normalised(frames, self._units)

    def _features(self, layers: Layers, x: np.ndarray) -> np.ndarray:
        if self._agent is None:
            return x
        if layers not in self._encoders:
            self._encoders[layers] = self._loaded_encoder(layers)
        with torch.no_grad():
            return self._encoders[layers](torch.tensor(x[None]))[0].contiguous().numpy()

    def _loaded_encoder(self, layers: Layers) -> Encoder:
        if self._agent.encoder is None:
            raise InputError("this policy was trained with an encoder; load it with the agent that holds that")
        encoder = Encoder(self._agent.encoder, encoder_shape(self._observations, self.memory), CPU)
        if (given := sum(encoder.sizes)) != (saved := len(layers.encoder_weights)):
            raise InputError(f"the encoder has {given} trainable weights, but this policy's had {saved}")
        if saved:
            encoder.load(torch.from_numpy(layers.encoder_weights))
        return encoder

    def _choice(self, x: np.ndarray) -> Any:
        layers = self._actor or self._critic
        assert layers is not None
        outputs = layers(self._features(layers, x))
        return np.tanh(outputs[: self._actions.size]) if isinstance(self._actions, BoxActions) else outputs.argmax()
