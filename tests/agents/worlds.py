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


class Regulator(gymnasium.Env):
    """x' = x + a + noise, at the cost x^2 + a^2. It shows `offset + scale * x`, and pays in units of `pay`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, noise=0.0, offset=0.0, scale=1.0, pay=1.0, length=10):
        self.noise, self.offset, self.scale, self.pay, self.length = noise, offset, scale, pay, length

    def observe(self):
        return np.array([self.offset + self.scale * self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1.5, 1.5), 0
        return self.observe(), {}

    def step(self, action):
        cost = self.x**2 + action[0] ** 2
        self.x, self.time = self.x + action[0] + self.noise * self.np_random.normal(), self.time + 1
        return self.observe(), -self.pay * cost, False, self.time == self.length, {}


class Ledge(gymnasium.Env):
    """Moves by a tenth of the action, and pays only at its ends: `prize` beyond `goal`, and -1 below -0.3.

    Each step costs `effort` times the squared action. The last observation is blanked, as some environments do.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, goal=0.3, prize=1.0, effort=0.0, pit=-0.3):
        self.goal, self.prize, self.effort, self.pit = goal, prize, effort, pit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-0.1, 0.1), 0
        return np.array([self.x]), {}

    def step(self, action):
        self.x, self.time = self.x + 0.1 * action[0], self.time + 1
        won, lost = self.x > self.goal, self.x < self.pit
        reward = self.prize * won - lost - self.effort * action[0] ** 2
        return np.array([0.0 if won or lost else self.x]), reward, won or lost, self.time == 40, {}
