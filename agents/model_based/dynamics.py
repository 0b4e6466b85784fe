"""A posterior over an environment's dynamics, reward and termination, and the returns that it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.agents.control.protocols import Transition
from dubio.agents.control.spaces import Actions
from dubio.agents.model_based.planners import Objective
from dubio.core.posterior import Draws, Posterior
from dubio.core.protocols import Method, Model
from dubio.core.randomness import normal
from dubio.core.records import Record
from dubio.inference.fitting import refit


@dataclass(frozen=True, eq=False)
class Dynamics(Record, kind="dynamics"):
    """The posterior maps `[state, action]` to `[change of state, reward]`, and `terminated` once that has been seen.

    Imagined states stay between `low` and `high`, so that a wild extrapolation cannot compound.
    """

    posterior: Posterior
    actions: Actions
    low: Tensor
    high: Tensor

    @classmethod
    def learned(
        cls,
        model: Model,
        method: Method,
        actions: Actions,
        transitions: Sequence[Transition],
        seed: int,
        start: "Dynamics | None",
    ) -> "Dynamics":
        states, choices, rewards, following, terminated, *_ = zip(*transitions, strict=True)
        before, after = torch.stack(states), torch.stack(following)
        outcomes = torch.tensor([rewards, terminated] if any(terminated) else [rewards], dtype=torch.float64).T
        x, y = torch.cat([before, actions.features(torch.stack(choices))], 1), torch.cat([after - before, outcomes], 1)
        low, high = torch.cat([before, after]).aminmax(dim=0)
        posterior = refit(model, method, x, y, seed, start.posterior if start else None)
        return cls(posterior, actions, 2 * low - high, 2 * high - low)

    def objective(
        self, draws: Draws, state: Tensor, discount: float, horizon: int, generator: torch.Generator
    ) -> Objective:
        """The mean return of each plan. A particle keeps its drawn function, and gets fresh noise at every step.

        All plans meet the same noise, so that they are compared on their merits.
        """
        size, particles = len(state), len(draws)
        noise = normal(generator, horizon, particles, 1, size)
        low, high = self.low.minimum(state), self.high.maximum(state)

        def returns(plans: Tensor) -> Tensor:
            actions = self.actions.features(plans).transpose(0, 1)[:, None].expand(-1, particles, -1, -1)
            states = state.expand(particles, len(plans), size)
            total, weight = states.new_zeros(particles, len(plans)), states.new_ones(particles, len(plans))
            for action, shock in zip(actions, noise, strict=True):
                outputs, variance = draws._evaluate(torch.cat([states, action], -1))
                total = total.addcmul(weight, outputs[..., size])
                weight = weight * discount
                if outputs.shape[-1] > size + 1:
                    weight = weight * (1 - outputs[..., -1]).clamp(0, 1)
                sd = variance.expand(*variance.shape[:-1], outputs.shape[-1])[..., :size].sqrt()
                states = (states + outputs[..., :size]).addcmul(sd, shock).clamp(low, high)
            return total.mean(0)

        return returns
