"""A planner of your own, which searches the returns that MPC's posterior predicts."""

from dataclasses import dataclass

import torch

import dubio
from dubio import agents


@dataclass(frozen=True, kw_only=True)
class MPPI(agents.Planner):
    """Model predictive path integral control (Williams et al., 2017), with no cost of control.

    `temperature` is in standard deviations of the candidates' returns, so the units of the rewards do not matter.
    """

    candidates: int = 64
    iterations: int = 3
    noise: float = 0.8
    temperature: float = 0.2

    def plan(self, objective, guess, generator):
        for _ in range(self.iterations):
            noise = torch.randn(self.candidates, *guess.shape, generator=generator, dtype=guess.dtype)
            plans = (guess + self.noise * noise).clamp(-1, 1)
            returns = objective(plans)
            weights = (returns / (self.temperature * returns.std() + 1e-12)).softmax(0)
            guess = torch.tensordot(weights, plans, 1)
        return guess


if __name__ == "__main__":
    agents.train(agents.MPC(planner=MPPI(horizon=20)), "Pendulum-v1", steps=400).policy.save("mppi.dubio")
    policy = dubio.load("mppi.dubio", code=MPPI)
    print("return:", agents.evaluate(policy, "Pendulum-v1", episodes=1).item())
