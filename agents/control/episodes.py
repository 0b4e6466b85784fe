"""A learner's transitions in one environment or in a vector of them."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from dubio.agents.control.protocols import Learner, Setup, Transition
from dubio.core.errors import InputError
from dubio.core.randomness import derive

Environment = str | gymnasium.Env | VectorEnv


def made(name: str, **options: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(name, **options)
    except Exception as error:  # an environment may refuse its options in any way
        raise InputError(f"cannot make the environment {name!r}: {type(error).__name__}: {error}") from error


@contextmanager
def opened(env: Environment) -> Iterator[Any]:
    """The environment itself, or a new one for an id, which is closed afterwards."""
    if isinstance(env, gymnasium.Env | VectorEnv):
        yield env
    elif isinstance(env, str):
        with closing(made(env)) as new:
            yield new
    else:
        raise InputError(f"the environment cannot be {env!r:.80}: it should be an id or a Gymnasium environment")


def spaces_of(env: gymnasium.Env | VectorEnv) -> tuple[gymnasium.Space, gymnasium.Space]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def episode_seed(seed: int, purpose: str, episode: int) -> int:
    return derive(seed, purpose, episode) % 2**32


def finite_reward(reward: Any) -> float:
    try:
        value = float(reward) if isinstance(reward, float | int) else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(f"the reward is {reward!r:.80}, which is not one number") from None
    if not math.isfinite(value):
        raise InputError(f"the reward is {value}")
    return value


class EnvironmentFault(InputError):
    """An observation or reward that no agent can use. The loop adds the step."""


def _encoded(setup: Setup, observation: Any, reward: Any = 0.0) -> tuple[Any, float]:
    try:
        return setup.observations.encode(observation), finite_reward(reward)
    except InputError as error:
        raise EnvironmentFault(error) from None


def in_one(env: gymnasium.Env, learner: Learner, setup: Setup, seed: int, first_episode: int) -> Iterator[Transition]:
    """Each episode has a seed of its own, so a run can resume between any two."""
    for episode in count(first_episode):
        state, _ = _encoded(setup, env.reset(seed=episode_seed(seed, "training", episode))[0])
        learner.reset(0)
        terminated = truncated = False
        while not (terminated or truncated):
            choice = learner.act(state, 0)
            observation, paid, terminated, truncated, _info = env.step(setup.actions.action(choice))
            following, reward = _encoded(setup, observation, paid)
            yield Transition(state, choice, reward, following, bool(terminated), bool(truncated))
            state = following


def in_several(env: VectorEnv, learner: Learner, setup: Setup, seed: int) -> Iterator[Transition]:
    """Whatever the mode of resetting, no transition joins the end of an episode to the start of the next."""
    mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    lanes, space = range(env.num_envs), env.single_action_space
    states: list[Any] = [None] * env.num_envs  # None while a lane waits for its next episode
    actions: list[Any] = [None] * env.num_envs

    def begin(batch: Any, starting: Any) -> None:
        for lane, observation in enumerate(iterate(env.observation_space, batch)):
            if starting[lane]:
                states[lane], _ = _encoded(setup, observation)
                learner.reset(lane)

    begin(env.reset(seed=episode_seed(seed, "training", 0))[0], [True] * env.num_envs)
    while True:
        waiting = [state is None for state in states]
        live = [lane for lane in lanes if not waiting[lane]]
        choices = learner.act_in([states[lane] for lane in live], live) if live else []
        for lane, choice in zip(live, choices, strict=True):
            actions[lane] = setup.actions.action(choice)
        batch: Any = create_empty_array(space, env.num_envs)
        batch = concatenate(space, actions, batch)
        batch, rewards, terminated, truncated, info = env.step(batch)
        observations, ended = list(iterate(env.observation_space, batch)), np.logical_or(terminated, truncated)
        for lane, choice in zip(live, choices, strict=True):
            last = info["final_obs"][lane] if ended[lane] and mode is AutoresetMode.SAME_STEP else observations[lane]
            following, reward = _encoded(setup, last, rewards[lane])
            yield Transition(
                states[lane], choice, reward, following, bool(terminated[lane]), bool(truncated[lane]), lane
            )
            states[lane] = None if ended[lane] else following
        if mode is AutoresetMode.DISABLED and ended.any():
            batch = env.reset(options={"reset_mask": ended.copy()})[0]
        if any(starting := waiting if mode is AutoresetMode.NEXT_STEP else ended):
            begin(batch, starting)
