"""The returns that a world predicts for plans, by trajectory sampling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.spaces import DiscreteActions
from dubio.agents.model_based.known import as_taken, called
from dubio.agents.model_based.regression import ParticleFunctions, Regression
from dubio.agents.model_based.world import ModelBased, WorldModel
from dubio.core.randomness import derive, normal

_NEGLIGIBLE = 1e-3  # a chance of ending below which the last reward is taken to be the usual one
_HAZARD, _MAX_HAZARD = 0.01, 0.25  # chances of ending, a step: in a corner of the range of states seen, and far outside


class Rollouts(NamedTuple):
    """S particles follow N plans for H steps."""

    rewards: Tensor  # [S, H, N], expected of each step if it is reached
    carries: Tensor | float  # the discount, times the chance `[S, H, N]` of going on if an episode can end
    ends: Tensor  # [S, N, D]

    def returns(self, terminal: Tensor | None = None) -> Tensor:
        """`[S, N]`, where the last states are worth `terminal`."""
        if not isinstance(self.carries, Tensor):
            horizon = self.rewards.shape[1]
            total = (self.rewards * torch.from_numpy(self.carries ** np.arange(horizon)[:, None])).sum(1)
            return total if terminal is None else total.add(terminal, alpha=self.carries**horizon)
        weights = self.carries.cumprod(1)
        total = self.rewards[:, 0] + (weights[:, :-1] * self.rewards[:, 1:]).sum(1)
        return total if terminal is None else total + weights[:, -1] * terminal


def _widened(span: Tensor) -> Tensor:
    """Simulated states stay within a range's width of it, so that extrapolation errors cannot compound."""
    return 2 * span - span.flip(0)


class WorldSimulator:
    """Trajectory sampling, TS-infinity in Chua et al. (2018): a particle keeps one function drawn from the posterior.

    Unlike theirs, all plans meet the same noise, and states are clipped to a box around those seen. With `shared`, all
    particles keep the same function. `optimism` weighs a bonus for information gain. If all terminations are bad, a
    `pessimistic` simulator adds a chance of one at each state, the larger the further out that lies among those seen.
    """

    def __init__(
        self,
        agent: ModelBased,
        world: WorldModel,
        particles: int,
        seed: int,
        *,
        shared: bool = False,
        optimism: float = 0.0,
        pessimistic: bool = False,
        native: bool = True,
    ) -> None:
        low, high = world.seen
        # A column that has never varied has no known effect, so what is learned always sees its one value.
        held = None if agent.dynamics or (low < high).all() else low.where(low == high, torch.nan)

        def drawn(source: Regression, name: str) -> ParticleFunctions:
            return ParticleFunctions(source, particles, derive(seed, name), shared=shared, held=held, native=native)

        self.agent, self.world, self.particles, self.drawn, self._optimism = agent, world, particles, drawn, optimism
        self._steps = drawn(world.steps, "steps")
        self._ending = world.ending and drawn(world.ending, "ending")
        self._last_reward = world.last_reward and drawn(world.last_reward, "last reward")
        self._size, last = world.seen.shape[1], world.last_rewards
        learned = not (agent.termination or agent.dynamics)
        self._pessimistic = (
            pessimistic and learned and len(last) > 0 and float(last.max()) * (1 - agent.discount) < world.mean_reward
        )

    def rollouts(self, starts: Tensor, horizon: int, generator: torch.Generator) -> Callable[[Tensor], Rollouts]:
        """What comes of plans `[N, H, A]` of choices in [-1, 1], from `starts` `[N or 1, D]`.

        All plans meet the same noise, so that they are compared on their merits.
        """
        shocks, count = normal(generator, self.particles, horizon, self._size), self.particles
        if count > 1:  # still standard normal, but a few particles then have no drift
            shocks = (shocks - shocks.mean(0)) * math.sqrt(count / (count - 1))
        box = _widened(torch.stack(torch.cat([self.world.seen, starts]).aminmax(dim=0)))

        def outlook(plans: Tensor) -> Rollouts:
            actions = self._features(plans).transpose(0, 1)
            if not self.agent.dynamics:
                return self._with_rewards(*self._steps.rollout(starts, actions, shocks, box))
            x, ends = self._known_rollout(self.agent.dynamics, starts, actions)
            return self._with_rewards(x, self._steps(x.flatten(1, 2))[0].unflatten(1, x.shape[1:3]), ends)

        return outlook

    def step(self, states: Tensor, choices: Tensor, generator: torch.Generator) -> Rollouts:
        """One step from each particle's own `states` `[S, N, D]`, with fresh noise for every row."""
        x = torch.cat([states, self._features(choices)], 2)
        values, sds = self._steps(x)
        if self.agent.dynamics:
            ends = self._known_step(self.agent.dynamics, x.flatten(0, 1)).reshape(states.shape)
        else:
            moves = values[..., : self._size].addcmul(sds[..., : self._size], normal(generator, *states.shape))
            ends = (states + moves).clamp(*_widened(self.world.seen))
        return self._with_rewards(x[:, None], values[:, None], ends)

    def _features(self, choices: Tensor) -> Tensor:
        features = self.world.actions.features(choices)
        if choices.requires_grad and isinstance(self.world.actions, DiscreteActions):
            soft = choices.softmax(-1)
            return features + (soft - soft.detach())  # the best action is taken, with a straight-through gradient
        return features

    def _known_step(self, dynamics: Callable[..., Any], x: Tensor) -> Tensor:
        states, actions = x[:, : self._size], as_taken(self.world.actions, x[:, self._size :])
        return called(dynamics, "dynamics(states, actions)", self._size, states, actions)

    def _known_rollout(self, dynamics: Callable[..., Any], starts: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        states, inputs = starts.expand(actions.shape[1], -1), []
        for action in actions:
            inputs.append(torch.cat([states, action], 1))
            states = self._known_step(dynamics, inputs[-1])
        return torch.stack(inputs).expand(self.particles, -1, -1, -1), states.expand(self.particles, -1, -1)

    def _known_function(self, function: Callable[..., Any], name: str, x: Tensor, ends: Tensor) -> Tensor:
        following = torch.cat([x[:, 1:, :, : self._size], ends[:, None]], 1).flatten(0, 2)
        rows = x.flatten(0, 2)
        arguments = rows[:, : self._size], as_taken(self.world.actions, rows[:, self._size :]), following
        return called(function, f"{name}(states, actions, next_states)", None, *arguments).reshape(len(x), -1)

    def _with_rewards(self, x: Tensor, values: Tensor, ends: Tensor) -> Rollouts:
        agent, rows, values = self.agent, x.flatten(1, 2), values.flatten(1, 2)
        rewards = self._known_function(agent.reward, "reward", x, ends) if agent.reward else values[..., -1]
        if self._optimism:
            rewards = rewards + self._optimism * self.world.reward_scale * self._information_gain(rows, values)
        if agent.termination:
            ending = self._known_function(agent.termination, "termination", x, ends).clamp(0, 1)
        elif self._ending:
            ending = self._termination_probability(self._ending(rows)[0][..., 0])
        else:
            return Rollouts(rewards.reshape(x.shape[:3]), agent.discount, ends)
        if self._last_reward:
            rewards = rewards.lerp(self._terminal_reward(self._last_reward, rows, ending), ending)
        survival = 1 - ending
        if self._pessimistic:
            hazard = self._novelty_hazard(rows[..., : self._size])
            rewards, survival = rewards.lerp(self.world.last_rewards.min(), hazard), survival * (1 - hazard)
        return Rollouts(rewards.reshape(x.shape[:3]), (agent.discount * survival).reshape(x.shape[:3]), ends)

    def _termination_probability(self, values: Tensor) -> Tensor:
        posterior = self.world.ending and self.world.ending.posterior
        if posterior and posterior.model.classifies:
            return (values - math.log(self.world.repeats)).sigmoid()
        return values.clamp(0, 1)

    def _terminal_reward(self, last_reward: ParticleFunctions, rows: Tensor, ending: Tensor) -> Tensor:
        paid = self.world.last_rewards
        if paid.min() == paid.max() or not len(near := (ending > _NEGLIGIBLE).any(0).nonzero()[:, 0]):
            return paid.mean()
        x, can_wait = rows.index_select(1, near), len(paid) < self.world.rows
        predicted = last_reward.capped(x) if can_wait else last_reward(x)[0][..., 0]
        return paid.mean().expand_as(ending).index_copy(1, near, predicted)

    def _information_gain(self, rows: Tensor, values: Tensor) -> Tensor:
        """About the nats that a step would give of each target. Two draws differ by twice the epistemic variance."""
        others, sds = (part.roll(-1, 0) for part in self._steps(rows.roll(1, 0)))
        ratios = ((values - others) / sds.where(sds > 0, torch.inf)).square() / 2
        return ratios.log1p().sum(2) / (2 * max(1, int(self.world.steps.varies.sum())))

    def _novelty_hazard(self, states: Tensor) -> Tensor:
        """It grows smoothly from the middle of the range, so that there is always a gradient back towards it."""
        low, high = self.world.seen
        places = (states - (low + high) / 2) * (2 / (high - low).where(high > low, torch.inf))
        weights = torch.full_like(low, _HAZARD / max(1, int((high > low).sum())))
        return (places.square() @ weights).clamp_max(_MAX_HAZARD)
