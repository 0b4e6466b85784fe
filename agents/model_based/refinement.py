"""Refines a plan by iterative LQR on the posterior mean, and backs away from limits by the posterior's own spread."""

from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based import ilqr
from dubio.agents.model_based.compiled_dynamics import compiled
from dubio.agents.model_based.differences import cost_expansion, jacobians
from dubio.agents.model_based.estimation import corrections
from dubio.agents.model_based.history import Memory
from dubio.agents.model_based.known import margins_of
from dubio.agents.model_based.physics import NativeProgram
from dubio.agents.model_based.simulator import WorldSimulator

_STEPS = np.array([1.0, 2.0, 0.5, 0.25, 0.1, 0.03, 0.01])  # of the line search
_SMALL_GAIN, _SMALL_MOVE = 3e-3, 3e-3  # of the return, and of the first action's half range: the search has settled
_DAMPING, _SMOOTHING = 1e-6, 1e-3  # in the rewards' spread, for a change of half an action's range
_PACING = 1e-2  # in the rewards' spread, for a change at the full rate
_SOFTNESS, _CUSHION = 0.03, 0.005  # of a margin's spread: a breach that costs the rewards' spread; what is kept in hand
_SAMPLES, _ACTIVE_SETS, _CHECKED = 40, 2, 18


class Trajectory(NamedTuple):
    """H steps of a plan: its rows `[H + 1, I]`, the feedback `[H, A, I]` that holds a plant to them, and its return."""

    rows: np.ndarray
    gains: np.ndarray
    score: float = -np.inf
    settled: bool = False


class Refinement:
    """The problem at one step. Actions are in the environment's units, or one-hot."""

    def __init__(self, simulator: WorldSimulator, memory: Memory, horizon: int, rates: np.ndarray) -> None:
        agent, world, structure = simulator.agent, simulator.world, simulator.world.structure
        self._simulator, self._memory, self._limits = simulator, memory, getattr(agent, "limits", None)
        self.size, self.width, self.horizon = simulator.size, simulator.width, horizon
        self._dynamics, self._structure = simulator.known or simulator.steps, structure
        self._bounds = np.stack(getattr(world.actions, "_edges", (np.zeros(len(rates)), np.ones(len(rates)))))
        self._rates = np.tile(rates, (horizon, 1))
        self._rates[0] = rates if memory.age else np.inf
        self._box = simulator.box(
            torch.from_numpy(memory.row[None, : self.size]), torch.from_numpy(memory.disturbance)
        ).numpy()
        if simulator.known:
            self._box[:2] = [[-np.inf], [np.inf]]
        self._discounts = agent.discount ** np.arange(horizon)
        self._reach = np.maximum(np.ptp(self._bounds, axis=0) / 2, 1e-300)
        self._stiffness = (structure.reward_spread if structure else 1.0) / self._reach**2
        # A learned model is least sure of quick changes, so they cost a little.
        self._smoothing = self._stiffness * _SMOOTHING * bool(world.history and not simulator.known)
        # Under a limit on the rate, that also keeps the search from stalling at a jagged plan.
        self._smoothing += (
            _PACING * self._stiffness * (self._reach / rates.clip(1e-300)) ** 2 * (rates < 2 * self._reach)
        )
        self._slopes: np.ndarray | None = None
        self.backoff: np.ndarray | float = 0.0  # [H, K]: how far inside each limit the mean must stay

    @cached_property
    def _scales(self) -> np.ndarray:
        """Of a row's columns, and zero for those that a plan cannot move."""
        assert self._structure is not None
        still = self._structure.setpoints & (not self._simulator.known)
        return np.resize(
            np.r_[self._structure.spread * ~still, np.ptp(self._bounds, axis=0) / 2], len(self._memory.row)
        )

    @property
    def _known_noise(self) -> np.ndarray:
        held_out = self._structure and self._structure.held_out
        return held_out.noise if held_out else np.zeros(self.size)

    @cached_property
    def _compiled(self) -> NativeProgram | None:
        """The given dynamics, checked around the present state and over the range seen."""
        world, known = self._simulator.world, self._simulator.known
        assert known is not None
        low, high = np.hstack([world.seen.numpy(), self._bounds])
        rows = low + (high - low) * np.random.default_rng(0).random((_CHECKED, self.width))
        rows[: _CHECKED // 3, : self.size] = self._memory.row[: self.size]
        return compiled(known, rows, self._known_noise)

    def _mean(self, rows: np.ndarray) -> np.ndarray:
        return (
            self._compiled(rows[None])[0][0] if self._simulator.known and self._compiled else self._dynamics.mean(rows)
        )

    def _rollout(self, plans: np.ndarray, around: Trajectory, shocks: np.ndarray | None = None) -> np.ndarray:
        """Rows `[H + 1, S, N, I]` for `plans` `[H, N, A]`: under `shocks` `[H, S, N, D]`, or else of the mean."""
        noise = np.zeros((len(plans), 1, 1, self.size)) if shocks is None else shocks
        x = np.zeros((len(plans) + 1, noise.shape[1], plans.shape[1], len(self._memory.row)))
        x[0], known = self._memory.row, self._simulator.known
        course = ilqr.Course(np.ascontiguousarray(plans), *around[:2], self._bounds, self._rates, noise, self._box)
        if known and self._compiled:
            self._compiled.follow(course, x)
        elif known:
            sds = np.zeros((*x.shape[1:3], self.size)) + self._known_noise
            ilqr.follow(lambda now: (known.mean(now[0])[None], sds), course, x)
        else:
            (self._simulator.steps if shocks is None else self._simulator.crowd).follow(course, x, mean=shocks is None)
        return x

    def _best(self, x: np.ndarray, around: Trajectory) -> Trajectory:
        scores = self._scores(x)
        return Trajectory(np.ascontiguousarray(x[:, scores.argmax()]), around.gains, scores.max())

    def _steps(self, x: np.ndarray) -> np.ndarray:
        """What a reward reads: the next state, and the row up to the last action."""
        return np.concatenate([x[1:, ..., : self.size], x[:-1, ..., : 2 * self.width]], -1)

    def _rewards(self, z: np.ndarray, rough: bool = False) -> np.ndarray:
        """A learned reward is the mean of its draws, or if `rough` just one of them."""
        simulator, (following, rows) = self._simulator, np.hsplit(z, [self.size])
        if simulator.agent.reward:
            parts = torch.from_numpy(rows), torch.from_numpy(following)
            return simulator.given(simulator.agent.reward, "reward", *parts).detach().numpy()
        if simulator.costs:
            return simulator.costs(z)
        if simulator.reward and self._structure:
            reward = simulator.one_reward if rough else simulator.reward
            return reward.mean(np.ascontiguousarray(self._structure.reward_inputs(following, rows)))[:, 0]
        return simulator.steps.mean(np.ascontiguousarray(rows))[:, -1]

    def margins(self, states: np.ndarray) -> np.ndarray:
        assert self._limits is not None
        return margins_of(self._limits, torch.from_numpy(states[..., : self.size])).detach().numpy()

    def _breaches(self, margins: np.ndarray) -> np.ndarray:
        """`[..., H, K]`, in units in which the square is the cost."""
        return (self.backoff - margins).clip(0) * self._severity

    @cached_property
    def _severity(self) -> np.ndarray:
        assert self._structure is not None
        return self._structure.reward_spread**0.5 / (_SOFTNESS * self._structure.margin_spread)

    @np.errstate(all="ignore")
    def _scores(self, x: np.ndarray, rough: bool = False) -> np.ndarray:
        z = self._steps(x)
        rewards = self._rewards(z.reshape(-1, z.shape[2]), rough).reshape(z.shape[:2])
        moves = np.square(x[:-1, :, self.size : self.width] - z[..., -len(self._reach) :]) @ self._smoothing / 2
        moves[0] *= self._memory.age > 0
        scores = self._discounts @ (rewards - moves)
        if self._limits:
            scores -= np.square(self._breaches(self.margins(x[1:]).swapaxes(0, 1))).sum((1, 2)) / 2
        return np.where(np.isfinite(scores), scores, -np.inf)

    def _expansion(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        simulator, size, z = self._simulator, self.size, self._steps(rows)
        rough = simulator.world.steps.networks is not None  # float32, so differences need longer steps
        linear = simulator.world.steps.autoregressive and self._structure and self._structure.shape == "linear"
        read = self._scales * (
            np.arange(rows.shape[1]) < self.width * (1 if simulator.known else simulator.world.history + 1)
        )
        if self._slopes is None or not linear:
            slopes = jacobians(self._mean, rows[: 1 if linear else -1], read * (1e-2 if rough else 1e-4))
            self._slopes = slopes[:, :size] + np.eye(size, rows.shape[1]) + np.zeros((len(z), 1, 1))
        if simulator.costs and not simulator.agent.reward:
            gradients, curvatures = simulator.costs.expansion(z)
        else:
            scales = np.r_[self._scales[:size], self._scales[: self.width], np.zeros(self.width)]
            scales[:size] *= bool(simulator.agent.reward or simulator.world.history)
            gradients, curvatures = cost_expansion(self._rewards, z, scales, sharp=bool(simulator.agent.reward))
        moves = np.eye(z.shape[1])[2 * size : size + self.width] - np.eye(z.shape[1])[-len(self._reach) :]
        smoothing, first = moves.T * self._smoothing @ moves, int(self._memory.age == 0)
        gradients[first:] += z[first:] @ smoothing
        curvatures[first:] += smoothing
        gradients, curvatures = gradients * self._discounts[:, None], curvatures * self._discounts[:, None, None]
        return self._slopes, gradients, curvatures

    def _with_limits(self, rows: np.ndarray, active: Any, *cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `cost`'s expansion, with the Gauss-Newton terms of the `active` limits `[H, K]` at the next `rows`."""
        size, (gradients, curvatures) = self.size, (part.copy() for part in cost)
        normals = (
            jacobians(self.margins, rows[:, :size], 1e-4 * self._scales[:size]) * (self._severity * active)[..., None]
        )
        gradients[:, :size] -= (((self.backoff - self.margins(rows)) * self._severity)[..., None] * normals).sum(1)
        curvatures[:, :size, :size] += normals.swapaxes(1, 2) @ normals
        return gradients, curvatures

    def followed(self, plan: Trajectory) -> Trajectory:
        """What comes of a plan, under its feedback, from the present state."""
        return self._best(self._rollout(plan.rows[:-1, None, self.size : self.width], plan)[:, 0], plan)

    def open_loop(self, actions: np.ndarray) -> Trajectory:
        """For `actions` `[H or fewer, A]`, of which the last is held."""
        rows = np.zeros((self.horizon + 1, len(self._memory.row)))
        rows[:, self.size : self.width] = actions[np.minimum(np.arange(len(rows)), len(actions) - 1)]
        return Trajectory(rows, np.zeros((self.horizon, actions.shape[1], rows.shape[1])))

    def returns(self, plans: Tensor) -> Tensor:
        """`[C]`, of plans `[C, H, A]` of choices, on the mean model: enough to find where a refinement should begin."""
        actions = self._simulator.world.actions.features(plans).numpy().swapaxes(0, 1)
        return torch.from_numpy(self._scores(self._rollout(actions, self.open_loop(self._bounds))[:, 0], rough=True))

    def from_rest(self) -> Trajectory:
        """LQR around the present state. Where a plant is unstable, every open-loop plan is a worse place to begin."""
        now = np.resize(self._memory.row[: self.width], (self.horizon + 1, len(self._memory.row)))
        drift = self._mean(now[:1])[0, : self.size] + self._memory.disturbance
        return self.improved(Trajectory(now, self.open_loop(self._bounds).gains), drift)

    @np.errstate(all="ignore")
    def improved(self, plan: Trajectory, defect: np.ndarray | float = 0.0) -> Trajectory:
        """One iteration. The plan never gets worse."""
        rows, (slopes, *cost) = plan.rows, self._expansion(plan.rows)
        defects, planned = np.zeros((self.horizon, self.size)) + defect, rows[:-1, None, self.size : self.width]
        found, active = None, self._breaches(self.margins(rows[1:])) > 0 if self._limits else np.zeros(0, bool)
        for _ in range(_ACTIVE_SETS):
            local = slopes, defects, *(self._with_limits(rows[1:], active, *cost) if self._limits else cost)
            steps, gains = ilqr.backward(local, rows[:-1], self._bounds, self._rates, _DAMPING * self._stiffness)
            around = Trajectory(rows, np.where(np.isfinite(gains), gains, 0.0))
            x = self._rollout(planned + _STEPS[:, None] * steps[:, None], around)[:, 0]
            best = self._best(x, around)
            found = best if found is None or best.score > found.score else found
            # A limit that the full step would run into counts as reached, or every step would stop short at it.
            if not self._limits or not ((reached := self._breaches(self.margins(x[1:, 0])) > 0) & ~active).any():
                break
            active = active | reached
        assert found is not None
        if not found.score > plan.score:
            return plan._replace(gains=found.gains, settled=True)
        moved = np.abs(found.rows - rows)[0, self.size : self.width] / self._reach
        small = found.score - plan.score < _SMALL_GAIN * abs(found.score) and moved.max() < _SMALL_MOVE
        return found._replace(settled=bool(small and not self.breaks(found)))

    def breaks(self, plan: Trajectory) -> bool:
        return bool(self._limits and (self.margins(plan.rows[1:]) < 0).any())

    def rescored(self, plan: Trajectory) -> Trajectory:
        return plan._replace(score=self._scores(plan.rows[:, None])[0], settled=False)

    def samples(self, plan: Trajectory, generator: np.random.Generator, count: int = _SAMPLES) -> np.ndarray:
        """States `[H, M, D]` under the plan's feedback, with about `count` draws of the model and of its noise."""
        particles = 1 if self._simulator.known else self._simulator.crowd.particles
        each = -(-count // particles)
        shocks = generator.standard_normal((self.horizon, particles, each, self.size))
        shocks = (shocks - shocks.mean((1, 2), keepdims=True)) / shocks.std((1, 2), keepdims=True)
        plans = plan.rows[:-1, None, self.size : self.width].repeat(each, 1)
        if self._structure and self._structure.observer:
            return self._readings(plans, plan, shocks).reshape(self.horizon, -1, self.size)
        return self._rollout(plans, plan, shocks)[1:, ..., : self.size].reshape(self.horizon, -1, self.size)

    @cached_property
    def _corrections(self) -> tuple[np.ndarray, ...]:
        return corrections(self._simulator, self._memory, self.horizon)

    def _readings(self, plans: np.ndarray, around: Trajectory, shocks: np.ndarray) -> np.ndarray:
        """`[H, S, N, D]`, where `shocks` are innovations, which move an observer's row and disturbance by its gains."""
        rows, loads, rest = (shocks @ part[:, None] for part in self._corrections)
        rows[1:, ..., : self.size] += loads.cumsum(0)[:-1]
        x, still = np.zeros((len(rows) + 1, *rows.shape[1:])), np.zeros((*shocks.shape[1:3], self.size))
        x[0], crowd = self._memory.row, self._simulator.crowd
        for t in range(self.horizon):
            ilqr.steer(x[t], plans[t], around.rows[t], around.gains[t], self._bounds, self._rates[t], self.size)
            ilqr.advance(x[t], *crowd.evaluate(x[t]), still, self._box, self.width, x[t + 1])
            x[t + 1] += rows[t]
        return x[1:, ..., : self.size] + rest

    def back_off(self, plan: Trajectory, risk: float, generator: np.random.Generator) -> None:
        """Tighten each limit, so that all together break with half of the `risk`: the rest allows for a wrong model."""
        assert self._structure is not None
        margins = np.nan_to_num(self.margins(self.samples(plan, generator)))
        spread = -NormalDist().inv_cdf(risk / (2 * margins.shape[2])) * margins.std(1)
        bias = (self.margins(plan.rows[1:]) - margins.mean(1)).clip(0)
        self.backoff = spread + np.minimum(bias, spread) + _CUSHION * self._structure.margin_spread
