"""Training: the interaction of any agent with a Gymnasium environment."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor

from dubio.agents.control.checkpoints import Keeper
from dubio.agents.control.episodes import Environment, EnvironmentFault, in_one, in_several, opened, spaces_of
from dubio.agents.control.evaluation import evaluate
from dubio.agents.control.protocols import Agent, Learner, Policy, Setup, Transition
from dubio.core.errors import InputError, listing, warn
from dubio.core.progress import progress
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`returns` holds the total reward of each finished training episode, and `steps` the step at which it ended.

    `evaluations` maps each step at which the policy was evaluated to its returns.
    """

    returns: Tensor
    steps: Tensor
    policy: Policy
    evaluations: dict[int, Tensor] = field(default_factory=dict)

    def __repr__(self) -> str:
        recent = f", mean of the last returns={self.returns[-10:].mean():.4g}" if len(self.returns) else ""
        return f"Run(episodes={len(self.returns)}{recent})"


@dataclass(frozen=True, eq=False)
class Episode:
    """What a callback is given: the episode's `number` from 1, the `step` at which it ended, its `total` reward."""

    number: int
    step: int
    total: float
    learner: Learner = field(repr=False)

    @cached_property
    def policy(self) -> Policy:
        """The policy so far. Ask for it during the call, while the agent is still at this step."""
        return self.learner.policy()


def train(
    agent: Agent,
    env: Environment,
    steps: int,
    seed: int = 0,
    *,
    callback: Callable[[Episode], Any] | None = None,
    evaluate_every: int | None = None,
    evaluation_episodes: int = 5,
    evaluation_env: str | gymnasium.Env | None = None,
    evaluation_seed: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: int | None = None,
) -> Run:
    """Let `agent` learn for `steps` steps in `env`: an id, a Gymnasium environment or a vector of them.

    `callback(episode)` is called when an episode ends, and stops the run by returning True.

    Every `evaluate_every` steps the policy is scored on the same `evaluation_episodes` episodes, those of
    `evaluate(..., seed=evaluation_seed)`, which is `seed` by default. They run in `evaluation_env`, or else in `env`
    between its episodes.

    `checkpoint` is a file, written between episodes at least `checkpoint_every` steps apart (by default, as often as
    a twentieth of the time allows). If it exists, the run goes on from it exactly as if it had never stopped,
    provided that `env` keeps nothing from one episode to the next, which rules out wrappers that normalise.
    """
    if not isinstance(agent, Agent):
        raise not_one_of(Agent, agent, "the agent")
    steps, callback = checked(steps, Count, "steps"), checked(callback, Callable[..., Any] | None, "callback")
    every = checked(evaluate_every, Count | None, "evaluate_every")
    episodes = checked(evaluation_episodes, Count, "evaluation_episodes")
    if checked(checkpoint_every, Count | None, "checkpoint_every") and checkpoint is None:
        raise InputError("checkpoint_every needs checkpoint=, the path of the file")
    derive(judged_by := seed if evaluation_seed is None else evaluation_seed)
    with ExitStack() as stack:
        world = stack.enter_context(opened(env))
        judge = world if evaluation_env is None else stack.enter_context(opened(evaluation_env))
        several = isinstance(world, VectorEnv)
        if several and checkpoint is not None:
            raise InputError("a checkpoint needs a single environment: the episodes of a vector do not end together")
        if every and isinstance(judge, VectorEnv):
            raise InputError("evaluate_every with a vector environment needs evaluation_env=, a single one or an id")
        lanes = world.num_envs if several else 1
        setup = Setup(*agent._spaces(*spaces_of(world)), steps, derive(seed, "agent"), lanes)
        if every and [*map(flatdim, spaces_of(judge))] != [*map(flatdim, spaces_of(world))]:
            raise InputError(f"evaluation_env has other spaces than env: {listing(spaces_of(judge))}")
        training = _Training(agent.learner(setup), lambda policy: evaluate(policy, judge, episodes, judged_by))
        keeper = None
        if checkpoint is not None:
            run = {"seed": seed, "evaluate_every": every, "evaluation_episodes": every and episodes}
            run["evaluation_seed"] = None if judged_by == seed else judged_by
            keeper = Keeper(checkpoint, checkpoint_every, agent, world, run)
            training.resume(keeper, steps)
        if several:
            transitions = in_several(world, training.learner, setup, seed)
        else:
            transitions = in_one(world, training.learner, setup, seed, len(training.returns))
        bar = stack.enter_context(progress(f"training {type(agent).__name__}", steps - training.step))
        for total in training.episodes(transitions, setup, every, judge is not world, bar):
            bar.set_postfix_str(f"return {total:.4g}", refresh=False)
            episode = Episode(len(training.returns), training.step, total, training.learner)
            verdict = callback(episode) if callback else None
            stop = verdict is True or verdict is np.True_
            if keeper:
                keeper.offer(training.step, stop or training.step == steps, training.learner, training.history)
            if stop:
                break
        if keeper and not keeper.path.exists():
            warn(f"no checkpoint was written to {keeper.path}, because no episode ended in time", UserWarning)
        return training.finished()


class _Training:
    """A learner and what it has earned."""

    def __init__(self, learner: Learner, score: Callable[[Policy], Tensor]) -> None:
        self.learner, self.step, self._score = learner, 0, score
        self.returns: list[float] = []
        self._ends: list[int] = []
        self._evaluations: dict[int, Tensor] = {}
        self._unscored: dict[int, Policy] = {}

    @property
    def history(self) -> dict[str, Any]:
        return {"returns": self.returns, "ends": self._ends, "evaluations": self._evaluations}

    def resume(self, keeper: Keeper, steps: int) -> None:
        if found := keeper.resume(self.learner, steps):
            self.step, history = found
            self.returns, self._ends = list(history["returns"]), list(history["ends"])
            self._evaluations = history["evaluations"]

    def episodes(
        self, transitions: Iterator[Transition], setup: Setup, every: int | None, score_at_once: bool, bar: Any
    ) -> Iterator[float]:
        """Learn from each transition, and yield an episode's total reward when it ends."""
        totals = [0.0] * setup.lanes
        while self.step < setup.steps:
            self.step += 1
            try:
                transition = next(transitions)
                self.learner.update(transition)
            except EnvironmentFault as error:
                raise InputError(f"the environment failed at step {self.step}: {error}") from None
            except FloatingPointError as error:
                raise FloatingPointError(f"at step {self.step}, {error}") from error
            totals[transition.lane] += transition.reward
            ended = transition.terminated or transition.truncated
            if every and self.step % every == 0:
                self._unscored[self.step] = self.learner.policy()
            if self._unscored and (ended or score_at_once):
                self._score_waiting()
            bar.update()
            if ended:
                self.returns.append(totals[transition.lane])
                self._ends.append(self.step)
                totals[transition.lane] = 0.0
                yield self.returns[-1]

    def finished(self) -> Run:
        self._score_waiting()
        returns, ends = torch.tensor(self.returns, dtype=torch.float64), torch.tensor(self._ends, dtype=torch.long)
        return Run(returns, ends, self.learner.policy(), self._evaluations)

    def _score_waiting(self) -> None:
        self._evaluations |= {step: self._score(policy) for step, policy in self._unscored.items()}
        self._unscored.clear()
