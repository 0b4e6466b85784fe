"""The returns that a world predicts for plans, by trajectory sampling."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.spaces import DiscreteActions
from dubio.agents.model_based.known import KnownDynamics, as_taken, called
from dubio.agents.model_based.regression import ParticleFunctions, Regression
from dubio.agents.model_based.world import ModelBased, WorldModel
from dubio.core.randomness import derive, normal

_CROWD = 4  # times the particles. An ensemble has no more members to give
_NEGLIGIBLE = 1e-3  # a chance of ending below which the last reward is taken to be the usual one
_HAZARD, _MAX_HAZARD = 0.01, 0.25  # chances of ending, a step: in a corner of the range of states seen, and far outside


class Rollouts(NamedTuple):
    """S particles follow N plans for H steps."""

    rewards: Tensor  # [S, H, N], expected of each step if it is reached
    carries: Tensor | float  # the discount, times the chance `[S, H, N]` of going on if an episode can end
    ends: Tensor  # [S, N, D + P]: the last states, and their past

    def returns(self, terminal: Tensor | None = None) -> Tensor:
        """`[S, N]`, where the last states are worth `terminal`."""
        if not isinstance(self.carries, Tensor):
            horizon = self.rewards.shape[1]
            total = (self.rewards * torch.from_numpy(self.carries ** np.arange(horizon)[:, None])).sum(1)
            return total if terminal is None else total.add(terminal, alpha=self.carries**horizon)
        weights = self.carries.cumprod(1)
        total = self.rewards[:, 0] + (weights[:, :-1] * self.rewards[:, 1:]).sum(1)
        return total if terminal is None else total + weights[:, -1] * terminal


def widened(span: Tensor) -> Tensor:
    """Simulated states stay within a range's width of it, so that extrapolation errors cannot compound."""
    return 2 * span - span.flip(0)


class WorldSimulator:
    """Trajectory sampling, TS-infinity in Chua et al. (2018): a particle keeps one function drawn from the posterior.

    Unlike theirs, all plans meet the same noise, and states are clipped to a box around those seen. With `shared`, all
    particles keep the same function. `optimism` weighs a bonus for information gain. If all terminations are bad, a
    `pessimistic` simulator adds a chance of one at each state, the larger the further out that lies among those seen.
    """

    functions = ParticleFunctions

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

        def drawn(source: Regression, name: str, count: int = particles) -> ParticleFunctions:
            fixed = held
            if held is not None and world.history:  # the inputs are a row, but for these two
                row = torch.nn.functional.pad(held, (0, world.actions.size), value=torch.nan).repeat(world.history + 1)
                fixed = {"reward": held.repeat(2), "value": torch.cat([held, row[: -len(held)]])}.get(name, row)
            return self.functions(source, count, derive(seed, name), shared=shared, held=fixed, native=native)

        self.agent, self.world, self.particles, self.drawn, self._optimism = agent, world, particles, drawn, optimism
        self.optimistic = optimism > 0
        self.size, last = world.seen.shape[1], world.last_rewards
        self.width, self.costs = self.size + world.actions.size, world.structure and world.structure.costs
        self.steps, self.reward = drawn(world.steps, "steps"), world.reward and drawn(world.reward, "reward")
        self.known = KnownDynamics(agent.dynamics, world.actions, self.size) if agent.dynamics else None
        self._ending = world.ending and drawn(world.ending, "ending")
        self._last_reward = world.last_reward and drawn(world.last_reward, "last reward")
        learned = not (agent.termination or agent.dynamics)
        self._pessimistic = (
            pessimistic and learned and len(last) > 0 and float(last.max()) * (1 - agent.discount) < world.mean_reward
        )

    @cached_property
    def crowd(self) -> ParticleFunctions:
        """More draws of the dynamics, for judging a risk."""
        return self.drawn(self.world.steps, "steps", self.particles * (1 if self.world.steps.networks else _CROWD))

    @cached_property
    def one_reward(self) -> ParticleFunctions:
        """A single draw of a reward that is learned apart."""
        assert self.world.reward is not None
        return self.drawn(self.world.reward, "reward", 1)

    def box(self, states: Tensor, disturbance: Tensor | None) -> Tensor:
        """`[3, D]`: the bounds of a simulation that begins at `states` `[N, D]`, and what each step adds."""
        bounds = widened(torch.stack(torch.cat([self.world.seen, states]).aminmax(dim=0)))
        return torch.cat([bounds, torch.zeros_like(bounds[:1]) if disturbance is None else disturbance[None]])

    def rollouts(
        self,
        starts: Tensor,
        horizon: int,
        generator: torch.Generator,
        disturbance: Tensor | None = None,
        fines: Callable[[Tensor], Tensor] | None = None,
    ) -> Callable[[Tensor], Rollouts]:
        """What comes of plans `[N, H, A]` of choices in [-1, 1], from `starts` `[N or 1, D + P]`: states and pasts.

        All plans meet the same noise, so that they are compared on their merits. `fines` maps the states that are
        reached, `[S, H, N, D]`, to what is taken from the rewards.
        """
        shocks, count = normal(generator, self.particles, horizon, self.size), self.particles
        if count > 1:  # still standard normal, but a few particles then have no drift
            shocks = (shocks - shocks.mean(0)) * math.sqrt(count / (count - 1))
        box = self.box(starts[:, : self.size], disturbance)

        def outlook(plans: Tensor) -> Rollouts:
            actions = self._features(plans).transpose(0, 1)
            if self.known:
                x, ends = self._known_rollout(self.known, starts, actions, box[2])
                values = self.steps(x.flatten(1, 2))[0].unflatten(1, x.shape[1:3])
            else:
                x, values, ends = self.steps.rollout(starts, actions, shocks, box)
            found = self._with_rewards(x, values, ends)
            return found._replace(rewards=found.rewards - fines(self._following(x, ends))) if fines else found

        return outlook

    def step(self, states: Tensor, choices: Tensor, generator: torch.Generator) -> Rollouts:
        """One step from each particle's own `states` `[S, N, D]`, with fresh noise for every row."""
        x = torch.cat([states, self._features(choices)], 2)
        values, sds = self.steps(x)
        if self.known:
            ends = self.known.step(x.flatten(0, 1)).reshape(states.shape)
        else:
            moves = values[..., : self.size].addcmul(sds[..., : self.size], normal(generator, *states.shape))
            ends = (states + moves).clamp(*widened(self.world.seen))
        return self._with_rewards(x[:, None], values[:, None], ends)

    def _features(self, choices: Tensor) -> Tensor:
        features = self.world.actions.features(choices)
        if choices.requires_grad and isinstance(self.world.actions, DiscreteActions):
            soft = choices.softmax(-1)
            return features + (soft - soft.detach())  # the best action is taken, with a straight-through gradient
        return features

    def _known_rollout(
        self, known: KnownDynamics, starts: Tensor, actions: Tensor, disturbance: Tensor
    ) -> tuple[Tensor, Tensor]:
        path, past = known.path(starts[:, : self.size], actions, disturbance), starts[:, self.size :]
        rows = torch.cat([path[:-1], actions, past.expand(*actions.shape[:2], -1)], 2)
        for step in range(1, len(rows) if past.numel() else 0):
            rows[step, :, self.width :] = rows[step - 1, :, : past.shape[1]].clone()
        return rows.expand(self.particles, -1, -1, -1), path[-1].expand(self.particles, -1, -1)

    def _following(self, x: Tensor, ends: Tensor) -> Tensor:
        return torch.cat([x[:, 1:, :, : self.size], ends[:, None]], 1)

    def given(self, function: Callable[..., Any], name: str, rows: Tensor, following: Tensor) -> Tensor:
        """A user's function of a step, at `rows` `[..., I]` and the states `[..., D]` that follow them."""
        flat = rows.flatten(0, -2)
        arguments = flat[:, : self.size], as_taken(self.world.actions, flat[:, self.size : self.width])
        found = called(function, f"{name}(states, actions, next_states)", None, *arguments, following.flatten(0, -2))
        return found.reshape(rows.shape[:-1])

    def _rewards(self, rows: Tensor, values: Tensor, following: Callable[[], Tensor]) -> Tensor:
        if self.agent.reward:
            return self.given(self.agent.reward, "reward", rows, following())
        if self.costs:
            z = torch.cat([following(), rows[..., : 2 * self.width]], 2)
            return self.costs(torch.nn.functional.pad(z, (0, self.size + 2 * self.width - z.shape[2])))
        if self.reward:
            structure = self.world.structure
            return self.reward(structure.reward_inputs(following(), rows) if structure else rows)[0][..., 0]
        return values[..., -1]

    def ending(self, rows: Tensor, following: Callable[[], Tensor]) -> Tensor | None:
        """The chance `[S, N]` that each step ends the episode, if any can."""
        if self.agent.termination:
            return self.given(self.agent.termination, "termination", rows, following()).clamp(0, 1)
        return self._termination_probability(self._ending(rows)[0][..., 0]) if self._ending else None

    def _with_rewards(self, x: Tensor, values: Tensor, last: Tensor) -> Rollouts:
        agent, rows, values = self.agent, x.flatten(1, 2), values.flatten(1, 2)
        ends, following = (
            torch.cat([last, x[:, -1, :, : -self.width]], 2),
            lambda: self._following(x, last).flatten(1, 2),
        )
        rewards = self._rewards(rows, values, following)
        if self._optimism:
            rewards = rewards + self._optimism * self.world.reward_scale * self._information_gain(rows, values)
        if (ending := self.ending(rows, following)) is None:
            return Rollouts(rewards.reshape(x.shape[:3]), agent.discount, ends)
        if self._last_reward:
            rewards = rewards.lerp(self._terminal_reward(self._last_reward, rows, ending), ending)
        survival = 1 - ending
        if self._pessimistic:
            hazard = self._novelty_hazard(rows[..., : self.size])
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
        others, sds = (part.roll(-1, 0) for part in self.steps(rows.roll(1, 0)))
        ratios = ((values - others) / sds.where(sds > 0, torch.inf)).square() / 2
        return ratios.log1p().sum(2) / (2 * max(1, int(self.world.steps.varies.sum())))

    def _novelty_hazard(self, states: Tensor) -> Tensor:
        """It grows smoothly from the middle of the range, so that there is always a gradient back towards it."""
        low, high = self.world.seen
        places = (states - (low + high) / 2) * (2 / (high - low).where(high > low, torch.inf))
        weights = torch.full_like(low, _HAZARD / max(1, int((high > low).sum())))
        return (places.square() @ weights).clamp_max(_MAX_HAZARD)
