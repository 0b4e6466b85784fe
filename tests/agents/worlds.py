"""Tiny environments whose best behaviour is known."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Pays the position before the move. The action is a speed, offset by 15 and scaled by 5."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(10, 20, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        return np.array([self.position]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.position + 0.02 * self.np_random.normal()
        self.position += (float(action[0]) - 15) / 5 + 0.02 * self.np_random.normal()
        return np.array([self.position]), reward, False, False, {}


class OneShot(gymnasium.Env):
    """Episodes of one step, with observations of about 1000 and always 3."""

    observation_space = spaces.Dict({"level": spaces.Box(-np.inf, np.inf, (2,)), "mode": spaces.Discrete(2, start=1)})

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def observe(self):
        return {"level": np.array([1000 + self.np_random.normal(), 3], np.float32), "mode": 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observe(), self.reward(action), True, False, {}


class Cliff(gymnasium.Env):
    """Action 0 pays 1 and goes on. Action 1 pays 2 and ends the episode."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0 + action, action == 1, False, {}
