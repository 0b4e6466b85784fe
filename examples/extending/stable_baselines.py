"""Any Stable-Baselines3 algorithm as a dubio agent. As an arm of a config beside this file:

agent = { kind = "stable_baselines:SB3", algorithm = "PPO", options = { n_steps = 512 } }
"""

from dataclasses import dataclass, field
from functools import cached_property

import gymnasium
import stable_baselines3
import torch

import dubio
from dubio import agents


@dataclass(frozen=True, kw_only=True)
class SB3(agents.Agent):
    """`options` go to the algorithm's constructor."""

    algorithm: str = "PPO"
    policy: str = "MlpPolicy"
    options: dict = field(default_factory=dict)

    raw_spaces = True

    def learner(self, setup):
        return SB3Learner(self, setup)

    def build(self, env, seed=None):
        layers = dict(self.options.get("policy_kwargs", {}))
        if isinstance(layers.get("net_arch"), tuple):  # a saved list comes back as a tuple, which SB3 refuses
            layers["net_arch"] = list(layers["net_arch"])
        options = {"device": "cpu", **self.options, "policy_kwargs": layers, "seed": seed}
        return getattr(stable_baselines3, self.algorithm)(self.policy, env, **options)


class SB3Learner(agents.ExternalLearner):
    def __init__(self, agent, setup):
        self.agent, self.setup = agent, setup

    def learn(self, env):
        self.model = self.agent.build(env, self.setup.seed % 2**32)
        self.model.learn(self.setup.steps)

    def policy(self):
        weights = {name: value.clone() for name, value in self.model.policy.state_dict().items()}
        return SB3Policy(self.agent, self.setup, weights)


@dataclass
class SB3Policy(agents.Policy):
    """Its fields are what is saved. The torch module is built from them when it is first needed."""

    agent: SB3
    setup: agents.Setup
    weights: dict

    @cached_property
    def network(self):
        env = gymnasium.Env()
        env.observation_space, env.action_space = self.setup.observations.space, self.setup.actions.space
        with torch.random.fork_rng(devices=[]):  # initialising it must not disturb a run in progress
            network = self.agent.build(env).policy
        network.load_state_dict(self.weights)
        return network

    def __call__(self, observation):
        return self.setup.decode(self.network.predict(observation, deterministic=True)[0])


if __name__ == "__main__":
    agent = SB3(algorithm="PPO", options={"n_steps": 512})
    agents.train(agent, "CartPole-v1", steps=2048).policy.save("ppo.dubio")
    print("mean return:", agents.evaluate(dubio.load("ppo.dubio", code=SB3), "CartPole-v1", episodes=5).mean().item())
