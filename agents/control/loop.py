"""Training and evaluation: the interaction of any agent with a Gymnasium environment."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from torch import Tensor

from dubio.agents.control.protocols import Agent, Policy, Transition
from dubio.agents.control.spaces import Observations, actions_of
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of


@dataclass(frozen=True, eq=False)
class Run:
    """`returns` holds the total reward of each finished training episode, and `steps` the step at which it ended."""

    returns: Tensor
    steps: Tensor
    policy: Policy


@contextmanager
def opened(env: str | gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The environment itself, or a new one for an id, which is closed afterwards."""
    if isinstance(env, gymnasium.Env):
        yield env
        return
    try:
        made = gymnasium.make(checked(env, str, "the environment"))
    except gymnasium.error.Error as error:
        raise InputError(f"cannot make the environment {env!r}: {error}") from error
    with made:
        yield made


def _reset(env: gymnasium.Env, seed: int, purpose: str, episode: int) -> Any:
    return env.reset(seed=derive(seed, purpose, episode) % 2**32)[0]


def train(agent: Agent, env: str | gymnasium.Env, steps: int, seed: int = 0) -> Run:
    """Let `agent` learn for `steps` steps in `env`, which is an id or a Gymnasium environment."""
    if not isinstance(agent, Agent):
        raise not_one_of(Agent, agent, "the agent")
    steps = checked(steps, Count, "steps")
    returns: list[float] = []
    ends: list[int] = []
    with opened(env) as env, progress(f"training {type(agent).__name__}", steps) as bar:
        observations, actions = Observations.of(env.observation_space), actions_of(env.action_space)
        learner, state, total = agent._learner(observations, actions, derive(seed, "agent")), None, 0.0
        for step in range(1, steps + 1):
            if state is None:
                state, total = observations.vector(_reset(env, seed, "training", len(returns))), 0.0
                learner.reset()
            choice = learner.act(state)
            observation, reward, terminated, truncated, _ = env.step(actions.action(choice))
            try:
                following = observations.vector(observation)
                if not math.isfinite(reward := float(reward)):
                    raise InputError(f"the reward is {reward}")
            except InputError as error:
                raise InputError(f"the environment failed at step {step}: {error}") from None
            learner.update(Transition(state, choice, reward, following, bool(terminated)))
            state, total = None if terminated or truncated else following, total + reward
            if state is None:
                returns.append(total)
                ends.append(step)
            bar.update()
    return Run(torch.tensor(returns, dtype=torch.float64), torch.tensor(ends, dtype=torch.long), learner.policy())


def evaluate(
    policy: Callable[[Any], Any],
    env: str | gymnasium.Env,
    episodes: int = 10,
    seed: int = 0,
    *,
    max_steps: int = 10_000,
) -> Tensor:
    """The total reward of each of `episodes` fresh episodes. One that outlasts `max_steps` is cut off, and warns."""
    episodes, max_steps = checked(episodes, Count, "episodes"), checked(max_steps, Count, "max_steps")
    returns = torch.zeros(episodes, dtype=torch.float64)
    with opened(env) as env, progress("evaluating", episodes, "episode") as bar:
        for episode in range(episodes):
            observation = _reset(env, seed, "evaluation", episode)
            for _ in range(max_steps):
                observation, reward, terminated, truncated, _info = env.step(policy(observation))
                returns[episode] += float(reward)
                if terminated or truncated:
                    break
            else:
                warn(f"an episode had not ended after max_steps={max_steps}, and was cut off", UserWarning)
            bar.update()
    return returns
