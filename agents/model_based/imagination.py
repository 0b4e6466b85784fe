"""An actor's rollouts in a learned world, and the gradient of their returns by backpropagation through time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.spaces import BoxActions
from dubio.agents.model_based.simulator import WorldSimulator, widened
from dubio.agents.model_based.tapes import Recorded, TapedFunctions, UnrolledActor, derivatives, recorded_by_torch
from dubio.agents.model_based.world import ModelBased, WorldModel
from dubio.agents.model_free.networks import Network
from dubio.agents.model_free.passes import WEIGHTS
from dubio.agents.model_free.scales import Normaliser, ValueScale

_CLIP = 4.0  # a rollout's derivative in its state is cut to this many times the mean size of all of theirs
# Beyond the first, the input of the actor's tanh is pulled back, by this share of the typical derivative in a choice.
_SATURATION, _PULL = 1.0, 0.05
_TINY = 1e-30


class TapedSimulator(WorldSimulator):
    """Only the dynamics run step by step. Rewards and endings are then found for all steps at once."""

    functions = TapedFunctions

    def __init__(self, agent: ModelBased, world: WorldModel, *others: Any, **named: Any) -> None:
        super().__init__(agent, world, *others, **named)
        assert isinstance(world.actions, BoxActions)
        low, high = world.actions._edges
        self.middle, self.half_range = (high + low) / 2, (high - low) / 2
        self.bounds = (-np.inf, np.inf) if self.known else widened(world.seen).numpy()

    def recorded_step(self, rows: np.ndarray) -> Recorded:
        """The first D values are the change of state."""
        if self.known:
            return recorded_by_torch(self._known_change, rows)
        assert isinstance(self.steps, TapedFunctions)
        return self.steps.recorded(rows)

    def _known_change(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        assert self.known is not None
        change = self.known.step(rows.flatten(0, 1)).unflatten(0, rows.shape[:2]) - rows[..., : self.size]
        return torch.cat([change, self.steps(rows)[0]], 2), torch.zeros_like(change)


class Imagined(NamedTuple):
    """B rollouts of H steps, in the networks' units."""

    gradient: np.ndarray  # [P], of minus the mean return in the actor's weights
    inputs: np.ndarray  # [H, B, D + A]: states and choices
    returns: np.ndarray  # [H, B], from each step on
    slopes: np.ndarray  # [H, B, D + A], of those returns in those inputs
    reached: np.ndarray  # [H + 1, B]: the discount of each step, times the chance that the episode gets there
    ends: np.ndarray  # [B, D], in the environment's units


class _Paths(NamedTuple):
    rows: np.ndarray  # [H + 1, B, D + A]: states and actions, in the environment's units
    inputs: np.ndarray  # the same in the networks' units
    outputs: np.ndarray  # [H + 1, B, A], the actor's
    steps: list[Recorded]


class Imagination:
    """Stochastic value gradients (Heess et al., 2015) for as many `rows` over up to the `longest` steps.

    Unlike theirs, the noise is drawn afresh, and each rollout's gradient is clipped at each step: one impact would
    otherwise outweigh all other rollouts.
    """

    def __init__(
        self, actor: Network, critic: Network, normaliser: Normaliser, scale: ValueScale, longest: int, rows: int
    ) -> None:
        self._actor, self._critic, self._normaliser, self._scale = actor, critic, normaliser, scale
        self.rows, self._unrolled = rows, UnrolledActor(actor.widths, longest + 1, rows)

    def __call__(
        self, simulator: TapedSimulator, starts: np.ndarray, horizon: int, noise: float, pull: float, rng: Any
    ) -> Imagined:
        """From `starts` `[B, D]`, which the particles share out. `noise` is the sd of what is added to choices, and
        `pull`, from 0 to 1, is how firmly the actor is kept from saturating.
        """
        weights, size, unrolled = self._actor.state[WEIGHTS].cpu().numpy()[None], simulator.size, self._unrolled
        rows, inputs, outputs, steps = paths = self._paths(simulator, weights, starts, horizon, noise, rng)
        critics = self._critic.forward(*np.hsplit(inputs[-1], [size]))[..., 0]
        least, last = np.arange(len(critics))[:, None] == critics.argmin(0), critics.min(0)
        returns, reached, in_rows, in_values = self._returns(simulator, paths, last.clip(*self._scale.possible()))

        # Backwards. `in_x` is the derivative of the rollout's return in x.
        gain, half, squash = self._normaliser.units[1], simulator.half_range, 1 - np.tanh(outputs) ** 2
        spread = 1 / np.where(gain > 0, gain, np.inf)
        excess = pull * _PULL * (outputs - outputs.clip(-_SATURATION, _SATURATION))
        in_last = self._critic.choice_gradient((least * reached[-1])[..., None], simulator.width)
        through_actor = unrolled.backward(weights, horizon, in_last[:, size:] * squash[-1])
        in_state = in_rows[-1, :, :size] + gain * (in_last[:, :size] + through_actor)
        for step in reversed(range(horizon)):
            in_state, in_row, upstream = _clipped(in_state, spread), in_rows[step], in_values[:, step]
            upstream[..., :size] += in_state.reshape(len(upstream), -1, size)
            in_row += steps[step][2](upstream).reshape(in_row.shape)
            in_row[:, :size] += in_state
            in_choices = in_row[:, size:] * half
            in_outputs = in_choices * squash[step] - np.abs(in_choices).sum() / in_choices.size * excess[step]
            in_state = in_row[:, :size] + gain * unrolled.backward(weights, step, in_outputs)
        gradient = np.nan_to_num(unrolled.weight_gradient(weights, horizon) / -self.rows, posinf=0, neginf=0)
        slopes = in_rows[:-1] * np.concatenate([spread, half]) / (reached[:-1, :, None] + _TINY)
        return Imagined(gradient, inputs[:-1], returns, slopes, reached, rows[-1, :, :size])

    def _paths(
        self, simulator: TapedSimulator, weights: np.ndarray, starts: np.ndarray, horizon: int, noise: float, rng: Any
    ) -> _Paths:
        size, half, (low, high) = simulator.size, simulator.half_range, simulator.bounds
        shape = horizon + 1, self.rows, simulator.width
        draws = rng.standard_normal(shape, np.float32)
        shocks, jitter = draws[..., :size], noise * draws[..., size:]
        paths = _Paths(np.empty(shape), np.empty(shape, np.float32), np.empty(jitter.shape, np.float32), [])
        states, jitter[-1] = starts, 0
        for step, (row, inputs, outputs) in enumerate(zip(*paths[:3], strict=True)):
            row[:, :size] = states
            inputs[:, :size] = x = self._normaliser(states)
            outputs[:] = self._unrolled.forward(weights, step, x)
            inputs[:, size:] = choices = np.minimum(np.maximum(np.tanh(outputs) + jitter[step], -1), 1)
            row[:, size:] = simulator.middle + half * choices
            if step < horizon:
                paths.steps.append(simulator.recorded_step(row.reshape(simulator.particles, -1, shape[2])))
                change, sds = (part.reshape(self.rows, -1)[:, :size] for part in paths.steps[-1][:2])
                states = np.fmin(np.fmax(states + change + sds * shocks[step], low), high)
        return paths

    def _returns(self, simulator: TapedSimulator, paths: _Paths, last: np.ndarray) -> tuple[np.ndarray, ...]:
        """`returns` and `reached`; and, with all else held, the first returns' derivatives in the rows and in the
        model's values `[S, H, N, L]`. The last states are worth `last`.
        """
        values, scale = np.stack([each[0] for each in paths.steps], 1), self._scale
        particles, horizon, each = values.shape[:3]

        def by_step(part: Any) -> np.ndarray:
            part = np.asarray(part.detach() if isinstance(part, Tensor) else np.full(values.shape[:3], part))
            return part.swapaxes(0, 1).reshape(part.shape[1], self.rows, *part.shape[3:])

        def by_particle(part: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(part.reshape(len(part), particles, each, *part.shape[2:]).swapaxes(0, 1))

        rows, outputs = (torch.from_numpy(part).requires_grad_() for part in (by_particle(paths.rows), values))
        outlook = simulator._with_rewards(rows[:, :-1], outputs, rows[:, -1, :, : simulator.size])
        rewards, carries = by_step(outlook.rewards), by_step(outlook.carries)
        returns = np.concatenate([scale.rewards(rewards, carries), last[None]])
        for step in reversed(range(horizon)):
            returns[step] += carries[step] * returns[step + 1]
        reached = np.concatenate([np.ones((1, self.rows)), carries.cumprod(0)])
        upstream = [by_particle(reached[:-1] * part / scale.unit) for part in (1, scale.values(returns[1:]))]
        in_rows, in_values = derivatives([outlook.rewards, outlook.carries], upstream, [rows, outputs])
        return returns[:-1], reached, by_step(torch.from_numpy(in_rows)), in_values


def _clipped(in_states: np.ndarray, spread: np.ndarray) -> np.ndarray:
    sizes = np.abs(in_states) @ spread + _TINY
    return in_states * np.minimum(_CLIP * sizes.sum() / len(sizes) / sizes, 1)[:, None]
