"""Training for a learner that runs its own loop: the environment does the bookkeeping."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium

from dubio.agents.control.episodes import encoded, episode_seed
from dubio.agents.control.protocols import ExternalLearner
from dubio.agents.control.raw import RawObservations
from dubio.core.errors import InputError
from dubio.core.isolation import seeded


class _Finished(BaseException):
    """Not an `Exception`, so that a library's own handlers let it through."""


class _Monitor(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, seed: int, training: Any, decode: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._seed, self._training, self._decode, self._episodes = seed, training, decode, 0
        self._observations = RawObservations(env.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._episodes, self._training.totals[0] = self._episodes + 1, 0.0
        return self.env.reset(seed=episode_seed(self._seed, "training", self._episodes - 1), options=options)

    def step(self, action: Any) -> Any:
        if self._training.over:  # not at the last step itself, which the learner has yet to learn from
            raise _Finished
        self._training.step += 1
        observation, reward, terminated, truncated, info = self.env.step(self._decode(action))
        observation, reward = encoded(self._observations, observation, reward)
        self._training.record(reward, terminated or truncated, 0)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """The environment is the caller's to close."""


def run_external(
    env: gymnasium.Env, learner: ExternalLearner, seed: int, training: Any, decode: Callable[[Any], Any]
) -> None:
    with seeded(seed), suppress(_Finished):
        learner.learn(_Monitor(env, seed, training, decode))
    if not training.over:
        raise InputError(f"{type(learner).__name__}.learn returned after {training.step} steps; take setup.steps")
