"""Semi-gradient TD(0): the value of a given policy, learned by following it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Space

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, BoxActions, Observations
from dubio.agents.model_free.base import NetworkAgent, NetworkLearner
from dubio.agents.model_free.policies import NetworkPolicy
from dubio.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SemiGradientTD(NetworkAgent, kind="semi_gradient_td"):
    """Follows `policy`, a function from an observation to an action, and learns its value: `run.policy.value`.

    Each step descends half the squared TD error, with the target held constant. `hidden=()` makes the value linear.
    """

    policy: Callable[[Any], Any]

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Any]:
        flat, known = super()._spaces(observations, actions)
        return _WithRaw(flat), _AsGiven(known, actions)

    def learner(self, setup: Setup) -> "ValueLearner":
        own = not isinstance(self.policy, Policy)
        if setup.lanes > 1 and (hasattr(self.policy, "reset") if own else getattr(self.policy, "memory", 1) > 1):
            raise InputError("SemiGradientTD: a policy with a memory can follow only one environment at a time")
        return ValueLearner(self, setup)


class _WithRaw(NamedTuple):
    """The given policy needs the observation as it came."""

    flat: Observations

    def encode(self, observation: Any) -> tuple[np.ndarray, Any]:
        return self.flat.encode(observation), observation


class _AsGiven(NamedTuple):
    known: Actions
    space: Any

    def action(self, choice: Any) -> Any:
        action = choice
        if isinstance(self.known, BoxActions) and np.size(choice) == self.known.size:
            action = np.asarray(choice, self.space.dtype).reshape(self.space.shape)
        if not self.space.contains(action):
            raise InputError(f"SemiGradientTD: the policy chose {choice!r:.80}, which is not in {self.space}")
        return action


@dataclass(frozen=True, eq=False, repr=False)
class EvaluatedPolicy(Policy, kind="evaluated_policy"):
    """The policy that was given, with its learned value."""

    _agent: SemiGradientTD
    _values: NetworkPolicy

    def __repr__(self) -> str:
        return f"EvaluatedPolicy({self._agent.policy!r})"

    def __call__(self, observation: Any) -> Any:
        self._values._inputs(observation, remember=True)
        return self._agent.policy(observation)

    def value(self, observation: Any) -> float:
        """The estimate of the discounted return from this observation."""
        return self._values.value(observation)

    def reset(self) -> None:
        self._values.reset()
        _reset(self._agent.policy)


def _reset(policy: Any) -> None:
    if hasattr(policy, "reset"):
        policy.reset()


class ValueLearner(NetworkLearner):
    agent: SemiGradientTD

    def __init__(self, agent: SemiGradientTD, setup: Setup) -> None:
        actions = cast(_AsGiven, setup.actions).known
        super().__init__(agent, setup._replace(observations=setup.observations.flat, actions=actions))
        # A copy, so that an evaluation in the middle of an episode cannot disturb its memory.
        self._policy = replace(agent.policy) if isinstance(agent.policy, Policy) else agent.policy
        self.critic = self.network("critic", 1)
        self._acted: dict[int, np.ndarray] = {}

    def reset(self, lane: int) -> None:
        super().reset(lane)
        _reset(self._policy)

    def act(self, state: tuple[np.ndarray, Any], lane: int) -> Any:
        self._acted[lane] = self.inputs(state[0], lane)
        return self._policy(state[1])

    def update(self, transition: Transition) -> None:
        self.count(transition)
        target = self.one_step_target(self.critic, transition._replace(next_state=transition.next_state[0]))
        self.critic.backward_one(self.critic.forward_one(self._acted[transition.lane]) - target)
        self.critic.step(self.rate)

    def policy(self) -> Policy:
        return EvaluatedPolicy(self.agent, self.frozen(None, self.critic))
