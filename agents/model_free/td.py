"""Semi-gradient TD(0): the value of a given policy, learned by following it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from dubio.agents.control.baselines import Controller, GivenPolicy
from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.control.raw import EncodedAndRaw, RawActions
from dubio.agents.control.spaces import actions_of
from dubio.agents.model_free.base import NetworkAgent, NetworkLearner
from dubio.agents.model_free.policies import NetworkPolicy


@dataclass(frozen=True, kw_only=True)
class SemiGradientTD(NetworkAgent, kind="semi_gradient_td"):
    """Semi-gradient TD(0) (Sutton, 1988), by Adam: follows a policy and learns its value, which is `run.policy.value`.

    Each step descends half the squared TD error, with the target held constant. `hidden=()` makes the value linear.

    Args:
        policy: A callable from observation to action, as for `Fixed`.
    """

    policy: Callable[[Any], Any]

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Any]:
        return EncodedAndRaw(super()._spaces(observations, actions)[0]), RawActions(actions)

    def learner(self, setup: Setup) -> "TDLearner":
        return TDLearner(self, setup)


@dataclass(frozen=True, eq=False, repr=False)
class EvaluatedPolicy(GivenPolicy, kind="evaluated_policy"):
    """The policy that was given, with its learned value."""

    _values: NetworkPolicy

    def __call__(self, observation: Any) -> Any:
        self._values._inputs(observation, remember=True)
        return self._controller.act(observation)

    def value(self, observation: Any) -> float:
        """The estimate of the discounted return from this observation."""
        return self._values.value(observation)

    def reset(self) -> None:
        self._values.reset()
        super().reset()


class TDLearner(NetworkLearner):
    agent: SemiGradientTD

    def __init__(self, agent: SemiGradientTD, setup: Setup) -> None:
        observations, actions = setup.observations.encoded, actions_of(setup.actions.space)
        super().__init__(agent, replace(setup, observations=observations, actions=actions))
        self._controllers = Controller.for_each_env(agent.policy, setup.num_envs)
        self._policy_is_a_copy = not self._controllers[0].shared
        self.critic = self.network("critic", 1)
        self._acted: dict[int, np.ndarray] = {}

    def reset(self, env_index: int) -> None:
        super().reset(env_index)
        self._controllers[env_index].reset()

    def act(self, state: tuple[np.ndarray, Any], env_index: int) -> Any:
        self._acted[env_index] = self.inputs(state[0], env_index)
        return self._controllers[env_index].act(state[1])

    def update(self, transition: Transition) -> None:
        self.count(transition)
        target = self.one_step_target(self.critic, transition._replace(next_state=transition.next_state[0]))
        self.critic.backward_one(self.critic.forward_one(self._acted[transition.env_index]) - target)
        self.critic.step(self.rate)

    def policy(self) -> Policy:
        return EvaluatedPolicy(self.agent, self.frozen_policy(None, self.critic))
