"""Model predictive control on a posterior over the dynamics and the reward."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.agents.control.protocols import Agent, Learner, Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, DiscreteActions, Observations
from dubio.agents.model_based.dynamics import Dynamics
from dubio.agents.model_based.planners import CrossEntropy, Planner
from dubio.core.posterior import Draws
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive, torch_stream
from dubio.core.settings import Count, Discount
from dubio.inference.fitting import regression_method_for
from dubio.models import NeuralNetwork


def _choice(actions: Actions, scores: Tensor) -> Any:
    return int(scores.argmax()) if isinstance(actions, DiscreteActions) else scores.numpy()


@dataclass(frozen=True, kw_only=True)
class MPC(Agent, kind="mpc"):
    """Learns how the state changes and what it pays, plans ahead, takes the first action and plans again.

    A plan's score is its mean return over `particles` functions drawn from the posterior. The first `random_steps`
    steps are random; after them the model is fitted again every `refit_every` steps.
    """

    model: Model = field(default_factory=lambda: NeuralNetwork(hidden=(48, 48)))
    method: Method | None = None
    planner: Planner = field(default_factory=CrossEntropy)
    discount: Discount = 0.99
    particles: Count = 5
    random_steps: Count = 30
    refit_every: Count = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model, self.method))

    def _learner(self, setup: Setup) -> Learner:
        return _Learner(self, setup.observations, setup.actions, setup.seed)

    def _plan(
        self, dynamics: Dynamics, draws: Draws, state: Tensor, guess: Tensor, generator: torch.Generator
    ) -> Tensor:
        with torch.no_grad():
            objective = dynamics.objective(draws, state, self.discount, len(guess), generator)
            return self.planner._plan(objective, guess, generator)


@dataclass(frozen=True, eq=False, repr=False)
class PlanningPolicy(Policy, kind="planning_policy"):
    """Plans afresh at every call, with the same random numbers, so the same observation gives the same action."""

    _agent: MPC
    _observations: Observations
    _dynamics: Dynamics
    _seed: int

    @cached_property
    def _draws(self) -> Draws:
        return self._dynamics.posterior.draw(self._agent.particles, self._seed)

    def __call__(self, observation: Any) -> Any:
        state, actions = torch.from_numpy(self._observations.encode(observation)), self._dynamics.actions
        guess = state.new_zeros(self._agent.planner.horizon, actions.size)
        plan = self._agent._plan(self._dynamics, self._draws, state, guess, torch_stream(self._seed, "plan"))
        return actions.action(_choice(actions, plan[0]))

    def __repr__(self) -> str:
        return f"Policy({self._agent})"


class _Learner(Learner):
    def __init__(self, agent: MPC, observations: Observations, actions: Actions, seed: int) -> None:
        self._agent, self._observations, self._actions, self._seed = agent, observations, actions, seed
        self._generator = torch_stream(seed, "acting")
        self._transitions: list[Transition] = []
        self._dynamics: Dynamics | None = None
        self._fitted_on = 0
        self.reset(0)

    def reset(self, lane: int) -> None:
        self._guess = torch.zeros(self._agent.planner.horizon, self._actions.size, dtype=torch.float64)

    def act(self, state: Any, lane: int) -> Any:
        self._scores = self._planned(torch.from_numpy(state))
        return _choice(self._actions, self._scores)

    def snapshot(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, snapshot: dict[str, Any]) -> None:
        raise NotImplementedError

    def _planned(self, state: Tensor) -> Tensor:
        agent, seen = self._agent, len(self._transitions)
        if seen < agent.random_steps:
            return 2 * torch.rand(self._actions.size, generator=self._generator, dtype=torch.float64) - 1
        dynamics = self._fitted(agent.refit_every)
        draws = dynamics.posterior.draw(agent.particles, derive(self._seed, "draws", seen))
        plan = agent._plan(dynamics, draws, state, self._guess, self._generator)
        self._guess = torch.cat([plan[1:], torch.zeros_like(plan[:1])])
        return plan[0]

    def update(self, transition: Transition) -> None:
        before, after = torch.from_numpy(transition.state), torch.from_numpy(transition.next_state)
        self._transitions.append(transition._replace(state=before, choice=self._scores, next_state=after))

    def policy(self) -> Policy:
        return PlanningPolicy(self._agent, self._observations, self._fitted(1), derive(self._seed, "policy"))

    def _fitted(self, stale_after: int) -> Dynamics:
        agent, seen = self._agent, len(self._transitions)
        if self._dynamics is None or seen - self._fitted_on >= stale_after:
            assert agent.method is not None
            self._dynamics = Dynamics.learned(
                agent.model, agent.method, self._actions, self._transitions, self._seed, self._dynamics
            )
            self._fitted_on = seen
        return self._dynamics
