"""What tasks in a Gymnasium environment share."""

from abc import ABC
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from dubio.agents.control.episodes import made
from dubio.agents.control.protocols import Agent
from dubio.core.errors import InputError
from dubio.core.isolation import seeded
from dubio.experiments.tasks.base import Arm, Task
from dubio.experiments.user_code.references import located, user_errors


def environment_of(source: str | Callable[..., Any], options: dict[str, Any]) -> gymnasium.Env:
    """A new environment, from a Gymnasium id or from the user's function or class. Use it in a `with` block.

    One that is laid out at random is the same each time, so that a policy is judged where it was trained.
    """
    with seeded(0):
        env = made(source, **deepcopy(options)) if isinstance(source, str) else _from_code(source, deepcopy(options))
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env.unwrapped, name, getattr(env, name, None)), gymnasium.Space):
            raise InputError(f"the environment {source!r} needs an {name} from gymnasium.spaces")
        space.seed(np.random.randint(2**31))  # from the trial's stream: `reset` does not seed what `sample` draws
    return env


def _from_code(source: Callable[..., Any], options: dict[str, Any]) -> gymnasium.Env:
    with located(f"cannot make the environment {source!r}"), user_errors("it"):
        env = source(**options)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"the environment's function returned {env!r:.80}, which is not a Gymnasium environment")
    return env


@dataclass(frozen=True, kw_only=True)
class AgentArm(Arm):
    """An arm that trains an agent.

    Args:
        agent: The agent.
    """

    agent: Agent


@dataclass(frozen=True, kw_only=True)
class EnvironmentTask(Task, ABC):
    """A task in a Gymnasium environment.

    Args:
        environment: A Gymnasium id, or your own class or function as "module:name".
        options: The keyword arguments with which it is made.
    """

    environment: str | Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        with closing(self._environment()) as env:
            return env.observation_space, env.action_space

    def _environment(self) -> gymnasium.Env:
        return environment_of(self.environment, self.options)

    @property
    def _environment_name(self) -> str:
        return getattr(self.environment, "name", None) or str(self.environment)
