"""Training: the interaction of any agent with a Gymnasium environment."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from dubio.agents.control.checkpoints import Checkpointer
from dubio.agents.control.episodes import (
    ActionFault,
    Environment,
    EnvironmentFault,
    decoder,
    opened,
    single_transitions,
    sizes_of,
    spaces_of,
    takes_env_index,
    vector_transitions,
)
from dubio.agents.control.evaluation import evaluate
from dubio.agents.control.external import run_external
from dubio.agents.control.protocols import Agent, ExternalLearner, Learner, Policy, Setup, Transition
from dubio.agents.control.raw import RawActions
from dubio.core.errors import InputError, listing, warn
from dubio.core.progress import progress
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What training gives.

    Args:
        returns: The total reward of each finished training episode.
        steps: The step at which each of those ended.
        policy: What was learned.
        evaluations: The returns of the policy at each step at which it was evaluated.
    """

    returns: Tensor
    steps: Tensor
    policy: Policy
    evaluations: dict[int, Tensor] = field(default_factory=dict)

    def __repr__(self) -> str:
        recent = f", mean of the last returns={self.returns[-10:].mean():.4g}" if len(self.returns) else ""
        error = getattr(self.policy, "held_out_error", math.nan)
        model = "" if math.isnan(error) else f', held-out error={error:.2g} of "nothing changes"'
        return f"Run(episodes={len(self.returns)}{recent}{model})"


@dataclass(frozen=True, eq=False)
class Episode:
    """What a callback is given: the episode's `number` from 1, the `step` at which it ended, its `total` reward."""

    number: int
    step: int
    total: float
    _learner: Learner = field(repr=False)

    @cached_property
    def policy(self) -> Policy:
        """The policy so far. Ask for it during the call, while the agent is still at this step."""
        return _policy_of(self._learner)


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
    log: Any = None,
) -> Run:
    """Let an agent learn in an environment.

    Args:
        agent: Any `Agent`.
        env: An id, a Gymnasium environment or a vector of them.
        steps: The number of transitions, over all members of a vector.
        seed: The source of the agent's and the episodes' randomness.
        callback: Is given an `Episode` when one ends, and stops the run by returning True.
        evaluate_every: The steps between evaluations of the policy, always on the same episodes. None makes none.
        evaluation_episodes: The episodes in each evaluation.
        evaluation_env: Where they run. None uses `env`, between its episodes.
        evaluation_seed: Their seed, as in `evaluate`. None uses `seed`.
        checkpoint: A file that is written between episodes. If it exists, the run goes on from it exactly as if it had
            never stopped, provided that `env` keeps nothing between episodes, which rules out wrappers that normalise.
        checkpoint_every: The least steps between checkpoints. None spends a twentieth of the time on them.
        log: Earlier operation, from which a model-based agent begins: a DataFrame or a dict with a row for each step,
            and the columns `observations`, `actions` and `rewards`. A vector may take several, as in `action_0` and
            `action_1`. Without `next_observations`, each row is followed by the next of its `episode`. `terminated`
            and `truncated` are optional.
    """
    if not isinstance(agent, Agent):
        raise not_one_of(Agent, agent, "the agent")
    steps, callback = checked(steps, Count, "steps"), checked(callback, Callable[..., Any] | None, "callback")
    every = checked(evaluate_every, Count | None, "evaluate_every")
    episodes = checked(evaluation_episodes, Count, "evaluation_episodes")
    if checked(checkpoint_every, Count | None, "checkpoint_every") and checkpoint is None:
        raise InputError("checkpoint_every needs checkpoint=, the path of the file")
    derive(evaluation_seed := seed if evaluation_seed is None else evaluation_seed)
    with ExitStack() as stack:
        train_env = stack.enter_context(opened(env))
        eval_env = train_env if evaluation_env is None else stack.enter_context(opened(evaluation_env))
        vector = isinstance(train_env, VectorEnv)
        if vector and checkpoint is not None:
            raise InputError("a checkpoint needs a single environment: the episodes of a vector do not end together")
        if every and isinstance(eval_env, VectorEnv):
            raise InputError("evaluate_every with a vector environment needs evaluation_env=, a single one or an id")
        observations, actions = agent._spaces(*spaces_of(train_env))
        setup = Setup(observations, actions, steps, derive(seed, "agent"), train_env.num_envs if vector else 1)
        if every and sizes_of(eval_env) != sizes_of(train_env):
            raise InputError(f"evaluation_env has other spaces than env: {listing(spaces_of(eval_env))}")
        learner = _new_learner(agent, setup, vector, checkpoint is not None)
        if log is not None:
            agent._take_log(learner, setup, log)
        score = partial(evaluate, env=eval_env, episodes=episodes, seed=evaluation_seed)
        training = _Training(learner, setup, callback, every, score, eval_env is not train_env)
        if checkpoint is not None:
            run = {"seed": seed, "evaluate_every": every, "evaluation_episodes": every and episodes}
            run["evaluation_seed"] = None if evaluation_seed == seed else evaluation_seed
            training.resume(Checkpointer(checkpoint, checkpoint_every, agent, train_env, run))
        training.run(type(agent).__name__, train_env, seed)
        if checkpoint is not None and not Path(checkpoint).exists():
            warn(f"no checkpoint was written to {checkpoint}, because no episode ended in time", UserWarning)
        return training.finished()


def _new_learner(agent: Agent, setup: Setup, vector: bool, checkpoints: bool) -> Any:
    """The agent's learner, unless it lacks something that this run needs."""
    learner, name = agent.learner(setup), type(agent).__name__
    if not isinstance(learner, Learner | ExternalLearner):
        raise InputError(f"{name}.learner should give an agents.Learner, not {learner!r:.80}")
    if isinstance(learner, ExternalLearner):
        if vector or checkpoints:
            raise InputError(f"{name} runs its own loop, so it takes neither a vector environment nor a checkpoint")
    elif setup.num_envs > 1 and not (takes_env_index(learner.act, 1) and takes_env_index(learner.reset, 0)):
        raise InputError(f"for a vector environment, {name}'s learner needs act(state, env_index) and reset(env_index)")
    elif checkpoints and not (hasattr(learner, "snapshot") and hasattr(learner, "restore")):
        raise InputError(f"for checkpoints, {name}'s learner must define snapshot() and restore(snapshot)")
    return learner


def _policy_of(learner: Learner) -> Policy:
    if not isinstance(policy := learner.policy(), Policy):
        raise InputError(f"{type(learner).__name__}.policy should give an agents.Policy, not {policy!r:.80}")
    return policy


class _Training:
    """A learner, what it has earned, and all that is due after each of its steps."""

    def __init__(
        self,
        learner: Any,
        setup: Setup,
        callback: Callable[[Episode], Any] | None,
        evaluate_every: int | None,
        score: Callable[[Policy], Tensor],
        separate_env: bool,
    ) -> None:
        self._learner, self._setup, self._callback, self._every = learner, setup, callback, evaluate_every
        self._score, self._scores_mid_episode = score, separate_env and learner._policy_is_a_copy
        self.step, self.totals, self._last_step = 0, [0.0] * setup.num_envs, setup.steps
        self._returns: list[float] = []
        self._ends: list[int] = []
        self._evaluations: dict[int, Tensor] = {}
        self._unscored: dict[int, Policy] = {}
        self._checkpointer: Checkpointer | None = None

    @property
    def over(self) -> bool:
        return self.step >= self._last_step

    def resume(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        if found := checkpointer.resume(self._learner, self._setup.steps):
            self.step, history = found
            self._returns, self._ends = list(history["returns"]), list(history["ends"])
            self._evaluations = history["evaluations"]

    def run(self, name: str, env: Any, seed: int) -> None:
        learner, setup = self._learner, self._setup
        try:
            with progress(f"training {name}", setup.steps - self.step) as self._bar:
                if isinstance(learner, ExternalLearner):
                    run_external(env, learner, seed, self, decoder(learner, RawActions(env.action_space)))
                elif isinstance(env, VectorEnv):
                    self._learn_from(vector_transitions(env, learner, setup, seed))
                else:
                    self._learn_from(single_transitions(env, learner, setup, seed, len(self._returns)))
        except EnvironmentFault as error:
            raise InputError(f"the environment failed at step {self.step}: {error}") from None
        except ActionFault as error:
            raise InputError(f"{name} chose no valid action at step {self.step}: {error}") from None
        except FloatingPointError as error:
            raise FloatingPointError(f"at step {self.step}, {error}") from error

    def _learn_from(self, transitions: Iterator[Transition]) -> None:
        while self.step < self._last_step:
            self.step += 1
            self._learner.update(transition := next(transitions))
            self.record(transition.reward, transition.terminated or transition.truncated, transition.env_index)

    def record(self, reward: float, ended: bool, env_index: int) -> None:
        self.totals[env_index] += reward
        if self._every and self.step % self._every == 0:
            self._unscored[self.step] = _policy_of(self._learner)
        if self._unscored and (ended or self._scores_mid_episode):
            self._score_waiting()
        self._bar.update()
        if ended:
            total, self.totals[env_index] = self.totals[env_index], 0.0
            self._end_episode(total)

    def _end_episode(self, total: float) -> None:
        self._returns.append(total)
        self._ends.append(self.step)
        self._bar.set_postfix_str(f"return {total:.4g}", refresh=False)
        if self._callback:
            verdict = self._callback(Episode(len(self._returns), self.step, total, self._learner))
            if verdict is True or verdict is np.True_:
                self._last_step = self.step
        if self._checkpointer:
            history = {"returns": self._returns, "ends": self._ends, "evaluations": self._evaluations}
            self._checkpointer.offer(self.step, self.over, self._learner, history)

    def finished(self) -> Run:
        self._score_waiting()
        returns, ends = torch.tensor(self._returns, dtype=torch.float64), torch.tensor(self._ends, dtype=torch.long)
        return Run(returns, ends, _policy_of(self._learner), self._evaluations)

    def _score_waiting(self) -> None:
        self._evaluations |= {step: self._score(policy) for step, policy in self._unscored.items()}
        self._unscored.clear()
