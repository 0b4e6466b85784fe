"""Environments that the agents with networks must learn in seconds, and a learner to test from inside."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from dubio.agents.control.protocols import Setup


class Point(gymnasium.Env):
    """Steer a point to the origin. Moving costs nothing at once, so the reward comes only through later steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, discrete=False, scale=1.0, offset=0.0):
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, (1,))
        self.scale, self.offset = scale, offset

    def observe(self):
        return np.array([self.scale * self.x + self.offset])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -abs(self.x) * self.scale + self.offset
        self.x, self.time = min(max(self.x + 0.25 * np.asarray(action).item(), -2), 2), self.time + 1
        return self.observe(), reward, False, self.time == 10, {}


def best_move(observation):
    return np.clip(-4 * observation, -1, 1).astype(np.float32)


class Hill(gymnasium.Env):
    """One state that never ends. The best action, 0.3, pays 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1 - (action[0] - 0.3) ** 2, False, False, {}


class Cue(gymnasium.Env):
    """The first observation says which action pays at the third step."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        ended = self.time == 3
        return np.array([0, self.time / 3], np.float32), float(ended and action == self.cue), ended, False, {}


class Spot(gymnasium.Env):
    """An image holds a bar, upright or lying, at a random place. Naming its direction pays 1."""

    observation_space, action_space = spaces.Box(0, 255, (1, 8, 8), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.upright, (row, column) = self.np_random.integers(2), self.np_random.integers(5, size=2)
        self.image = np.zeros((1, 8, 8), np.uint8)
        self.image[0, row : row + 1 + 2 * self.upright, column : column + 3 - 2 * self.upright] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.upright), True, False, {}


class Table(gymnasium.Env):
    """A finite process: `moves` `[S, A, S]` and `rewards` `[S, A]`. It starts in state 0."""

    def __init__(self, moves, rewards):
        self.moves, self.rewards = np.array(moves, float), np.array(rewards, float)
        self.observation_space, self.action_space = map(spaces.Discrete, self.rewards.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = self.rewards[self.state, action]
        self.state = int((self.np_random.random() > self.moves[self.state, action].cumsum()).sum())
        return self.state, reward, False, False, {}

    def values(self, probs, discount):
        """V and Q of the policy `probs` `[S, A]`."""
        chain = np.einsum("sa,sat->st", probs, self.moves)
        v = np.linalg.solve(np.eye(len(chain)) - discount * chain, (probs * self.rewards).sum(1))
        return v, self.rewards + discount * self.moves @ v


def two_states():
    return Table([[[0.9, 0.1], [0.2, 0.8]], [[0.6, 0.4], [0.1, 0.9]]], [[1, 0], [-1, 2]])


def one_state(reward):
    return TimeLimit(Table([[[1], [1]]], [reward]), 5)


def learner_of(agent, env, steps=10**6):
    return agent.learner(Setup(*agent._spaces(env.observation_space, env.action_space), steps, 0))
