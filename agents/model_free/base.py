"""The settings and the machinery that every agent with networks shares."""

import copy
from abc import ABC
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from pydantic import Field

from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Agent, Learner, Setup, Transition
from dubio.agents.control.spaces import Actions, BoxActions, DiscreteActions
from dubio.agents.model_free.encoders import Encoder, is_recurrent
from dubio.agents.model_free.networks import NativeNetwork, Network, initial_weights
from dubio.agents.model_free.policies import Layers, NetworkPolicy, encoder_shape, window
from dubio.agents.model_free.scales import Normaliser, ValueScale
from dubio.agents.model_free.targets import td_target
from dubio.agents.model_free.torch_network import TorchNetwork
from dubio.core.devices import CPU, checked_device
from dubio.core.errors import InputError
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Discount, Positive

MAX_WEIGHTS = 10**8  # in the fully connected layers of one network
_RECURRENT_MEMORY = 8
_ADVICE = {BoxActions: "a Box of actions; use DQN or A2C", DiscreteActions: "Discrete actions; use SAC, TD3 or A2C"}


@dataclass(frozen=True, kw_only=True)
class NetworkAgent(Agent, ABC):
    """An agent with networks. Unlike the papers', they see standardised states and learn standardised values, and the
    policy has their averaged weights.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead.
        hidden: The widths of the ReLU layers.
        learning_rate: Adam's step size.
        anneal: Whether the learning rate falls to 0 over the second half of the run.
        encoder: A torch module in front of the layers, or None.
        memory: How many observations make a state. None is 1, or 8 if the encoder is recurrent.
        device: Where the networks train.
    """

    discount: Discount = 0.99
    hidden: tuple[Count, ...] = (64, 64)
    learning_rate: Positive = 1e-3
    anneal: bool = True
    encoder: Any = None
    memory: Annotated[Count, Field(le=1000)] | None = None
    device: str = "cpu"

    _needs: ClassVar[type | None] = None  # the only kind of actions that it can use

    def __post_init__(self) -> None:
        if isinstance(self.device, torch.device):
            object.__setattr__(self, "device", str(self.device))
        super().__post_init__()
        if self.encoder is not None:
            name = type(self).__name__
            if not isinstance(self.encoder, torch.nn.Module):
                raise InputError(f"{name}: encoder cannot be {self.encoder!r:.80}: it should be a torch.nn.Module")
            if any(map(torch.nn.parameter.is_lazy, self.encoder.parameters())):
                raise InputError(f"{name}: the encoder has lazy layers; call it once before passing it in")
            object.__setattr__(self, "encoder", copy.deepcopy(self.encoder).cpu())

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Actions]:
        found = super()._spaces(observations, actions)
        if self._needs and not isinstance(found[1], self._needs):
            raise InputError(f"{type(self).__name__} cannot act in {actions}: it needs {_ADVICE[self._needs]}")
        return found


class NetworkLearner(Resumable, Learner, ABC):
    def __init__(self, agent: NetworkAgent, setup: Setup) -> None:
        self.agent, self.setup, self._device = agent, setup, checked_device(agent.device)
        self.memory = agent.memory or (_RECURRENT_MEMORY if is_recurrent(agent.encoder) else 1)
        self.normaliser, self.scale = Normaliser(setup.observations.space), ValueScale(agent.discount)
        self.rng, self.step = numpy_stream(setup.seed, "learning"), 0
        self._windows: list[Any] = [None] * setup.num_envs
        self.keep("step", "rng", "normaliser", "scale")

    def network(self, name: str, outputs: int, *, choices: int = 0, members: int = 1) -> Network:
        """A new network on the states, and on this many `choices`, for the attribute `name`, which is kept."""
        agent, observations = self.agent, self.setup.observations
        encoder, inputs = None, self.memory * observations.size
        if agent.encoder is not None:
            encoder = Encoder(agent.encoder, encoder_shape(observations, self.memory), self._device)
            inputs = encoder.width()
        widths = (inputs + choices, *agent.hidden, outputs)
        if members * sum((below + 1) * above for below, above in pairwise(widths)) > MAX_WEIGHTS:
            raise InputError(f"layers of widths {widths} have more than the limit of {MAX_WEIGHTS:,} weights")
        weights = initial_weights(widths, members, numpy_stream(self.setup.seed, "weights", name))
        self.keep(name)
        native = encoder is None and self._device == CPU
        return NativeNetwork(widths, weights) if native else TorchNetwork(widths, weights, encoder, self._device)

    @property
    def annealing(self) -> float:
        """1 for half of the run, and then falling to 0 in a straight line."""
        return min(2 - 2 * (self.step - 1) / self.setup.steps, 1.0) if self.agent.anneal else 1.0

    @property
    def rate(self) -> float:
        return self.agent.learning_rate * self.annealing

    def reset(self, env_index: int) -> None:
        self._windows[env_index] = None

    def inputs(self, state: np.ndarray, env_index: int) -> np.ndarray:
        """Take in the state in which `env_index` is to act, and give what the networks see."""
        self.normaliser.observe(state)
        self._windows[env_index] = window(self._windows[env_index], state, self.memory)
        return self.normaliser(self._windows[env_index])

    def next_inputs(self, transition: Transition) -> np.ndarray:
        return self.normaliser(window(self._windows[transition.env_index], transition.next_state, self.memory))

    def one_step_target(self, critic: Network, transition: Transition) -> float:
        """For a critic whose first output is the value of a state."""
        discount, (low, high) = 0.0 if transition.terminated else self.agent.discount, self.scale.possible()
        next_value = min(max(float(critic.forward_one(self.next_inputs(transition))[0]), low), high)
        return td_target(self.scale.rewards(transition.reward, discount), discount, next_value)

    def count(self, transition: Transition) -> None:
        self.step += 1
        self.scale.observe(transition.reward, transition.terminated)

    def frozen_policy(
        self, actor: Network | None, critic: Network | None, *, takes_choices: bool = False
    ) -> NetworkPolicy:
        return NetworkPolicy(
            self.setup.observations,
            self.setup.actions,
            self.normaliser.tamed_units.copy(),
            Layers.of(actor) if actor else None,
            Layers.of(critic) if critic else None,
            takes_choices,
            (self.scale.level, self.scale.unit),
            self.memory,
            None if self.agent.encoder is None else self.agent,
        )
