"""The policies that the first `MPC` saved. Their planner is kept as it was, so that they go on acting as they did."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.agents.control.protocols import Policy
from dubio.agents.control.spaces import Actions, Observations
from dubio.agents.model_based.policy import first_choice
from dubio.core.posterior import Draws, Posterior
from dubio.core.randomness import normal, torch_stream
from dubio.core.records import Record

_INITIAL_SD, _AUTOCORRELATION = 0.9, 0.8


@dataclass(frozen=True, eq=False)
class LegacyDynamics(Record, kind="dynamics"):
    """The posterior maps `[state, action]` to `[change of state, reward]`, and `terminated` if that had been seen."""

    posterior: Posterior
    actions: Actions
    low: Tensor
    high: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class LegacyMPCPolicy(Policy, kind="planning_policy"):
    _agent: Any
    _observations: Observations
    _dynamics: LegacyDynamics
    _seed: int

    @cached_property
    def _draws(self) -> Draws:
        return self._dynamics.posterior.draw(self._agent.particles, self._seed)

    @torch.no_grad()
    def __call__(self, observation: Any) -> Any:
        state, actions = torch.from_numpy(self._observations.encode(observation)), self._dynamics.actions
        planner, generator = self._agent.planner, torch_stream(self._seed, "plan")
        shocks = normal(generator, planner.horizon, len(self._draws), 1, len(state))
        steps, best = torch.arange(planner.horizon, dtype=torch.float64), state.new_zeros(planner.horizon, actions.size)
        mean, sd = best, torch.full_like(best, _INITIAL_SD)
        for iteration in range(planner.iterations):
            lags = (1 + iteration / 3) * (steps[:, None] - steps).abs()
            smoothing = torch.linalg.cholesky(_AUTOCORRELATION**lags)
            noise = smoothing @ normal(generator, planner.candidates, *best.shape)
            plans = torch.cat([torch.stack([best, mean]), (mean + sd * noise).clamp(-1, 1)])
            order = self._returns(state, plans, shocks).nan_to_num(-torch.inf).argsort(descending=True, stable=True)
            elites = plans[order[: max(2, round(planner.elite * planner.candidates))]]
            mean, sd, best = elites.mean(0), (elites - mean).square().mean(0).sqrt(), elites[0]
        return actions.action(first_choice(actions, best))

    def _returns(self, state: Tensor, plans: Tensor, shocks: Tensor) -> Tensor:
        dynamics, size, particles = self._dynamics, len(state), len(self._draws)
        low, high = dynamics.low.minimum(state), dynamics.high.maximum(state)
        actions = dynamics.actions.features(plans).transpose(0, 1)[:, None].expand(-1, particles, -1, -1)
        states = state.expand(particles, len(plans), size)
        total, weight = states.new_zeros(particles, len(plans)), states.new_ones(particles, len(plans))
        for action, shock in zip(actions, shocks, strict=True):
            outputs, variance = self._draws._evaluate(torch.cat([states, action], -1))
            total = total.addcmul(weight, outputs[..., size])
            weight = weight * self._agent.discount
            if outputs.shape[-1] > size + 1:
                weight = weight * (1 - outputs[..., -1]).clamp(0, 1)
            sd = variance.expand(*variance.shape[:-1], outputs.shape[-1])[..., :size].sqrt()
            states = (states + outputs[..., :size]).addcmul(sd, shock).clamp(low, high)
        return total.mean(0)

    def __repr__(self) -> str:
        return f"Policy({self._agent})"
