"""Model predictive control on a posterior over the dynamics and the reward."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Learner, Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, DiscreteActions, Observations
from dubio.agents.model_based.experience import TransitionLog
from dubio.agents.model_based.known import called
from dubio.agents.model_based.planners import CrossEntropy, GradientAscent, Planner
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.simulator import Rollouts, WorldSimulator
from dubio.agents.model_based.values import learned_value
from dubio.agents.model_based.world import ModelBased, WorldModel
from dubio.core.errors import InputError
from dubio.core.randomness import derive, torch_stream
from dubio.core.settings import Count, Positive

_SWEEPS, _FINAL_SWEEPS = 4, 25  # of value iteration: after each refit, and for a policy


def first_choice(actions: Actions, plan: Tensor) -> Any:
    return int(plan[0].argmax()) if isinstance(actions, DiscreteActions) else plan[0].numpy()


@dataclass(frozen=True, kw_only=True)
class MPC(ModelBased, kind="mpc"):
    """Model predictive control on a learned posterior, as in PETS (Chua et al., 2018).

    Unlike PETS it takes any model, learns rewards and terminations too, and can add a terminal value. Given
    functions take float64 tensors: flat observations `[N, D]`; actions `[N, A]` in their units or `[N]` if discrete.

    Args:
        planner: How the best sequence of actions is searched for.
        random_steps: The first steps, which are random.
        terminal_value: What a plan's last state is worth: "none", "learned" by fitted value iteration, or a function of
            the states. "auto" learns one under optimism, or once an episode has terminated.
        exploration: In training, plan for the posterior "mean" return, for one model an episode ("thompson"), or with
            a bonus for information ("optimism").
        optimism: That bonus, in standard deviations of the reward for each nat that a step would teach.
        warm_start: Whether each search in training begins from the last plan.
    """

    planner: Planner = field(default_factory=CrossEntropy)
    random_steps: Count = 150
    terminal_value: Literal["auto", "learned", "none"] | Callable[..., Any] = "auto"
    exploration: Literal["mean", "thompson", "optimism"] = "mean"
    optimism: Positive = 10.0
    warm_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration == "optimism" and self.particles < 2:
            raise InputError("MPC: optimism measures how particles disagree, so it needs at least 2 of them")

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Actions]:
        found = super()._spaces(observations, actions)
        differentiates = isinstance(self.planner, GradientAscent) and isinstance(found[1], DiscreteActions)
        if differentiates and (self.dynamics or self.reward):
            raise InputError("MPC: a given function has no gradient in a discrete action; use CrossEntropy()")
        return found

    def learner(self, setup: Setup) -> Learner:
        return _MPCLearner(self, setup)

    def _from_log(self, setup: Setup, transitions: Iterable[Transition]) -> Policy:
        learner = _MPCLearner(self, setup)
        for transition in transitions:
            learner.update(transition)
        return learner.policy()

    def _learns_value(self, world: WorldModel) -> bool:
        if self.terminal_value == "auto":
            ended = len(world.last_rewards)
            return ended < world.rows and (ended > 0 or self.exploration == "optimism")
        return self.terminal_value == "learned"

    @torch.inference_mode(False)
    def _planned(
        self,
        simulator: WorldSimulator,
        value: Regression | None,
        state: np.ndarray,
        guess: Tensor,
        rng: torch.Generator,
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Rollouts, Tensor | None]]]:
        """The best plan found, and what comes of any plans: their steps, and the value of their last states."""
        rollout = simulator.rollouts(torch.from_numpy(state)[None], len(guess), rng)
        learned = None if value is None else simulator.drawn(value, "value")

        def predict(plans: Tensor) -> tuple[Rollouts, Tensor | None]:
            outlook = rollout(plans)
            if callable(self.terminal_value):
                given = called(self.terminal_value, "terminal_value(states)", None, outlook.ends.flatten(0, 1))
                return outlook, given.reshape(outlook.ends.shape[:2])
            return outlook, learned.capped(outlook.ends) if learned else None

        with torch.no_grad():
            plan = self.planner._checked_plan(lambda plans: Rollouts.returns(*predict(plans)).mean(0), guess, rng)
        return plan, predict

    def _zero_plan(self, actions: Actions) -> Tensor:
        return torch.zeros(self.planner.horizon, actions.size, dtype=torch.float64)


@dataclass(frozen=True, eq=False, repr=False)
class PredictivePolicy(Policy, kind="predictive_policy"):
    """Plans afresh at every call, with the same random numbers, so the same observation gives the same action."""

    _agent: MPC
    _observations: Observations
    _world: WorldModel
    _value: Regression | None
    _seed: int

    @cached_property
    def _simulator(self) -> WorldSimulator:
        return WorldSimulator(self._agent, self._world, self._agent.particles, self._seed, pessimistic=True)

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def _planned(self, observation: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Rollouts, Tensor | None]]]:
        state, guess = self._observations.encode(observation), self._agent._zero_plan(self._world.actions)
        return self._agent._planned(self._simulator, self._value, state, guess, torch_stream(self._seed, "plan"))

    def __call__(self, observation: Any) -> Any:
        return self._world.actions.action(first_choice(self._world.actions, self._planned(observation)[0]))

    @torch.no_grad()
    def value(self, observation: Any) -> float:
        """The discounted return that the model expects of the best plan.

        With no terminal value, the plan's last step is taken to repeat for ever, unless the discount is 1.
        """
        plan, predict = self._planned(observation)
        outlook, terminal = predict(plan[None])
        if terminal is None and self._agent.discount < 1:
            terminal = (outlook.rewards / (1 - outlook.carries))[:, -1]
        return float(outlook.returns(terminal).mean())

    def __repr__(self) -> str:
        return f"Policy({self._agent})"


class _WarmStart(NamedTuple):
    episode: int
    guess: Tensor


class _MPCLearner(Resumable, Learner):
    def __init__(self, agent: MPC, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        self._log = TransitionLog(setup.observations.size, setup.actions)
        self._world: WorldModel | None = None
        self._value: Regression | None = None
        self._warm_starts: dict[int, _WarmStart] = {}
        self._episodes = 0
        self._optimism = agent.optimism if agent.exploration == "optimism" else 0.0
        self.keep("_world", "_value", "_episodes", rows="_log")

    def reset(self, env_index: int) -> None:
        self._warm_starts[env_index] = _WarmStart(self._episodes, self._agent._zero_plan(self._setup.actions))
        self._episodes += 1

    def act(self, state: Any, env_index: int) -> Any:
        agent, seen, seed = self._agent, len(self._log), self._setup.seed
        episode, guess = self._warm_starts[env_index]
        generator = torch_stream(seed, "acting", seen, env_index)
        if seen < agent.random_steps:
            plan = 2 * torch.rand(guess[:1].shape, generator=generator, dtype=torch.float64) - 1
            return first_choice(self._setup.actions, plan)
        if agent._stale(self._world, seen):
            self._world, self._value = self._refitted(_SWEEPS, optimism=self._optimism)
        assert self._world is not None
        thompson = agent.exploration == "thompson"
        draw = derive(seed, "episode", episode) if thompson else derive(seed, "draws", seen)
        simulator = WorldSimulator(agent, self._world, agent.particles, draw, shared=thompson, optimism=self._optimism)
        plan, _ = agent._planned(simulator, self._value, state, guess, generator)
        if agent.warm_start:
            self._warm_starts[env_index] = _WarmStart(episode, torch.cat([plan[1:], torch.zeros_like(plan[:1])]))
        return first_choice(self._setup.actions, plan)

    def update(self, transition: Transition) -> None:
        self._log.add(transition)

    def policy(self) -> Policy:
        world, value = self._refitted(_FINAL_SWEEPS, pessimistic=True)
        return PredictivePolicy(self._agent, self._setup.observations, world, value, derive(self._setup.seed, "policy"))

    def _refitted(
        self, sweeps: int, *, optimism: float = 0.0, pessimistic: bool = False
    ) -> tuple[WorldModel, Regression | None]:
        agent, data, seed = self._agent, self._log.experience(), self._setup.seed
        world = agent._world(data, self._setup.actions, seed, self._world)
        if not agent._learns_value(world):
            return world, None
        particles = 2 if optimism else 1  # optimism needs two draws to compare
        simulators = partial(WorldSimulator, agent, world, particles, optimism=optimism, pessimistic=pessimistic)
        return world, learned_value(simulators, data.states, sweeps, derive(seed, "value", world.rows), self._value)
