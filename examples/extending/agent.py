"""An agent of your own: its settings, a learner that changes as it acts, and the policy that it leaves."""

from dataclasses import dataclass

import numpy as np

import dubio
from dubio import agents


@dataclass(frozen=True, kw_only=True)
class ExpectedSarsa(agents.Agent):
    """Expected Sarsa (van Seijen et al., 2009) with linear action values, for discrete actions."""

    rate: float = 0.2
    epsilon: float = 0.2
    discount: float = 0.95

    def learner(self, setup):
        return SarsaLearner(self, setup)


class SarsaLearner(agents.Learner):
    def __init__(self, agent, setup):
        self.agent, self.setup, self.rng = agent, setup, np.random.default_rng(setup.seed)
        self.weights = np.zeros((setup.actions.size, setup.observations.size))

    def probabilities(self, state):
        best = (values := self.weights @ state) == values.max()
        return self.agent.epsilon / len(best) + (1 - self.agent.epsilon) * best / best.sum()

    def act(self, state, env_index):  # without env_index, it would be refused vector environments
        return self.rng.choice(len(self.weights), p=self.probabilities(state))

    def update(self, step):
        future = 0 if step.terminated else self.probabilities(step.next_state) @ self.weights @ step.next_state
        error = step.reward + self.agent.discount * future - self.weights[step.choice] @ step.state
        self.weights[step.choice] += self.agent.rate * error * step.state

    def policy(self):
        return Greedy(self.setup, self.weights.copy())

    def snapshot(self):  # this and restore are needed only for checkpoints
        return {"weights": self.weights, "rng": self.rng.bit_generator.state}

    def restore(self, snapshot):
        self.weights, self.rng.bit_generator.state = snapshot["weights"], snapshot["rng"]


@dataclass
class Greedy(agents.Policy):
    setup: agents.Setup
    weights: np.ndarray

    def __call__(self, observation):
        return self.setup.decode((self.weights @ self.setup.encode(observation)).argmax())


if __name__ == "__main__":
    agents.check_agent(ExpectedSarsa())

    agents.train(ExpectedSarsa(), "dubio/GridWorld-v0", steps=20_000).policy.save("sarsa.dubio")
    policy = dubio.load("sarsa.dubio", code=ExpectedSarsa)
    print("mean return:", agents.evaluate(policy, "dubio/GridWorld-v0", episodes=50).mean().item())
