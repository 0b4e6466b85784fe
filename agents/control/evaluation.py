"""The returns of a fixed policy."""

from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from torch import Tensor

from dubio.agents.control.episodes import episode_seed, finite_reward, opened
from dubio.core.errors import InputError, counted, warn
from dubio.core.progress import progress
from dubio.core.settings import Count, Discount, checked


def evaluate(
    policy: Callable[[Any], Any],
    env: str | gymnasium.Env,
    episodes: int = 10,
    seed: int = 0,
    *,
    max_steps: int = 10_000,
    discount: float = 1.0,
) -> Tensor:
    """The return `[episodes]` of a policy in each of some fresh episodes, whose seeds are never those of training.

    Args:
        policy: A function from observation to action. Its `reset()`, if it has one, is called before each episode.
        env: An id or a Gymnasium environment.
        episodes: How many to run.
        seed: The source of the episodes' seeds.
        max_steps: An episode that outlasts this is cut off, with a warning.
        discount: The reward of step t counts `discount**t` times.
    """
    if not callable(policy):
        raise InputError(f"the policy cannot be {policy!r:.80}: it should be a function, such as run.policy")
    episodes, max_steps = checked(episodes, Count, "episodes"), checked(max_steps, Count, "max_steps")
    discount, returns, cut = checked(discount, Discount, "discount"), [], 0
    with opened(env) as environment, progress("evaluating", episodes, "episode") as bar:
        if not isinstance(environment, gymnasium.Env):
            raise InputError("evaluation needs a single environment or an id, not a vector environment")
        for episode in range(episodes):
            observation, total = environment.reset(seed=episode_seed(seed, "evaluation", episode))[0], 0.0
            if hasattr(policy, "reset"):
                policy.reset()
            for step in range(max_steps):
                try:
                    observation, reward, terminated, truncated, _ = environment.step(policy(observation))
                    total += discount**step * finite_reward(reward)
                except InputError as error:
                    place = f"step {step + 1} of episode {episode + 1}"
                    raise InputError(f"evaluation failed at {place}: {error}") from None
                if terminated or truncated:
                    break
            else:
                cut += 1
            returns.append(total)
            bar.update()
    if cut:
        warn(f"{counted(cut, 'episode')} had not ended after max_steps={max_steps}, and got cut off", UserWarning)
    return torch.tensor(returns, dtype=torch.float64)
