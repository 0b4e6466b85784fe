"""The belief MDP of a POMDP, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from dubio.agents.pomdp.simulation import as_pomdp, sample_index, steps_until
from dubio.core.errors import InputError
from dubio.core.settings import Count, checked
from dubio.models import POMDP


class BeliefMDP(gymnasium.Env):
    """An environment whose observation is the belief `[S]` (Astrom, 1965), so that any agent can act in a POMDP.

    The reward is its mean under the belief, and `info["observation"]` is the position of what was observed. Rewards are
    not discounted here, so give the agent `discount=pomdp.discount`.

    Args:
        pomdp: The `models.POMDP`.
        max_steps: Episodes are truncated after this many. None is when the discount has fallen to a thousandth.
    """

    def __init__(self, pomdp: POMDP, *, max_steps: int | None = None) -> None:
        self.pomdp = as_pomdp(pomdp)
        default = max_steps is None
        self.max_steps = steps_until(1e-3, pomdp, "max_steps") if default else checked(max_steps, Count, "max_steps")
        self.observation_space = gymnasium.spaces.Box(0, 1, (len(pomdp.states),), np.float64)
        self.action_space = gymnasium.spaces.Discrete(len(pomdp.actions))
        self._belief, self._steps = pomdp._start, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Begin at the POMDP's start, or at `options["belief"]`. `seed` fixes the observations."""
        super().reset(seed=seed)
        self._belief, self._steps = self.pomdp._belief((options or {}).get("belief", self.pomdp._start)), 0
        return self._belief.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take `action`, draw an observation, and update the belief."""
        if not self.action_space.contains(action):
            raise InputError(f"the action {action!r:.80} is not in {self.action_space}")
        pomdp, action = self.pomdp, int(action)
        reward, predicted = float(self._belief @ pomdp._rewards[:, action]), pomdp._predicted(self._belief, action)
        observation = sample_index(pomdp._by_action[action][1] @ predicted, self.np_random)
        joint = pomdp._joint(predicted, action, observation)
        self._belief, self._steps = joint / joint.sum(), self._steps + 1
        return self._belief.copy(), reward, False, self._steps >= self.max_steps, {"observation": observation}
