"""A learner's transitions in one environment or in a vector of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from inspect import signature
from itertools import count
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from dubio.agents.control.protocols import Learner, Setup, Transition
from dubio.agents.control.raw import RawActions
from dubio.core.errors import InputError
from dubio.core.randomness import derive
from dubio.core.records import is_users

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


def sizes_of(env: gymnasium.Env | VectorEnv) -> list[int | None]:
    """Of the flattened observations and actions. None for a space with no fixed size, such as a Sequence."""

    def size(space: gymnasium.Space) -> int | None:
        try:
            return gymnasium.spaces.flatdim(space)
        except (ValueError, NotImplementedError):
            return None

    return [size(space) for space in spaces_of(env)]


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


class ActionFault(InputError):
    """A choice that stands for no action. The loop adds the agent and the step."""


def decoder(learner: Any, actions: Any) -> Callable[[Any], Any]:
    """From choices to actions. Only those that come from a user's code are checked."""

    def decode(choice: Any) -> Any:
        try:
            return actions.decode(choice)
        except InputError as error:
            raise ActionFault(error) from None

    return decode if is_users(type(learner)) or isinstance(actions, RawActions) else actions.action


def takes_env_index(hook: Callable[..., Any], others: int) -> bool:
    return len(signature(hook).parameters) > others


def _hooks(learner: Any) -> tuple[Callable[[int], None], Callable[[Any, int], Any]]:
    """`reset` and `act`, as if both took `env_index`."""
    reset = learner.reset if takes_env_index(learner.reset, 0) else lambda _: learner.reset()
    return reset, learner.act if takes_env_index(learner.act, 1) else lambda state, _: learner.act(state)


def encoded(observations: Any, observation: Any, reward: Any = 0.0) -> tuple[Any, float]:
    try:
        return observations.encode(observation), finite_reward(reward)
    except InputError as error:
        raise EnvironmentFault(error) from None


def single_transitions(
    env: gymnasium.Env, learner: Learner, setup: Setup, seed: int, first_episode: int
) -> Iterator[Transition]:
    """Each episode has a seed of its own, so a run can resume between any two."""
    (reset, act), decode = _hooks(learner), decoder(learner, setup.actions)
    for episode in count(first_episode):
        state, _ = encoded(setup.observations, env.reset(seed=episode_seed(seed, "training", episode))[0])
        reset(0)
        terminated = truncated = False
        while not (terminated or truncated):
            choice = act(state, 0)
            observation, paid, terminated, truncated, _info = env.step(decode(choice))
            following, reward = encoded(setup.observations, observation, paid)
            yield Transition(state, choice, reward, following, bool(terminated), bool(truncated))
            state = following


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Before Gymnasium 1.4, all vectors of one class share their `metadata`, which has the mode of the newest."""
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if not isinstance(env, VectorWrapper):
        return AutoresetMode(getattr(env, "autoreset_mode", declared))
    is_inherited = env.metadata.get("autoreset_mode") in (None, env.env.metadata.get("autoreset_mode"))
    return _autoreset_mode(env.env) if is_inherited else AutoresetMode(declared)


def vector_transitions(env: VectorEnv, learner: Learner, setup: Setup, seed: int) -> Iterator[Transition]:
    """Whatever the mode of resetting, no transition joins the end of an episode to the start of the next."""
    mode = _autoreset_mode(env)
    (reset, act), decode, space = _hooks(learner), decoder(learner, setup.actions), env.single_action_space
    states: list[Any] = [None] * env.num_envs  # None while a member waits for its next episode
    actions: list[Any] = [None] * env.num_envs

    def begin(batch: Any, starting: Any) -> None:
        for env_index, observation in enumerate(iterate(env.observation_space, batch)):
            if starting[env_index]:
                states[env_index], _ = encoded(setup.observations, observation)
                reset(env_index)

    begin(env.reset(seed=episode_seed(seed, "training", 0))[0], [True] * env.num_envs)
    while True:
        waiting = [state is None for state in states]
        live = [env_index for env_index in range(env.num_envs) if not waiting[env_index]]
        choices = [act(states[env_index], env_index) for env_index in live]
        for env_index, choice in zip(live, choices, strict=True):
            actions[env_index] = decode(choice)
        batch: Any = create_empty_array(space, env.num_envs)
        batch = concatenate(space, actions, batch)
        batch, rewards, terminated, truncated, info = env.step(batch)
        observations, ended = list(iterate(env.observation_space, batch)), np.logical_or(terminated, truncated)
        for env_index, choice in zip(live, choices, strict=True):
            was_reset = ended[env_index] and mode is AutoresetMode.SAME_STEP
            last = info["final_obs"][env_index] if was_reset else observations[env_index]
            following, reward = encoded(setup.observations, last, rewards[env_index])
            ending = bool(terminated[env_index]), bool(truncated[env_index])
            yield Transition(states[env_index], choice, reward, following, *ending, env_index)
            states[env_index] = None if ended[env_index] else following
        if mode is AutoresetMode.DISABLED and ended.any():
            batch = env.reset(options={"reset_mask": ended.copy()})[0]
        if any(starting := waiting if mode is AutoresetMode.NEXT_STEP else ended):
            begin(batch, starting)
