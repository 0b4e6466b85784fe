"""One episode under model predictive control: what is remembered, and how each action is found."""

import math
from collections.abc import Callable
from contextlib import suppress
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.spaces import BoxActions, DiscreteActions
from dubio.agents.model_based.history import Memory
from dubio.agents.model_based.known import called, margins_of
from dubio.agents.model_based.planners import CrossEntropy, Planner, RandomShooting
from dubio.agents.model_based.refinement import Refinement, Trajectory
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.simulator import Rollouts, WorldSimulator
from dubio.native.clock import working_time

_WARM_ITERATIONS, _COLD_ITERATIONS, _LIMITED_ITERATIONS, _LAST_ITERATIONS = 2, 5, 3, 12
_FIRST_ITERATIONS = 12  # for a plan that will be carried through its episode
_SAMPLE_EVERY = 5  # steps, while a refined plan is carried along: sampling looks for another valley
_SAMPLERS = CrossEntropy | RandomShooting
_LONG_HORIZON = 32
_MOST_COLUMNS = 16  # of a state and action, beyond which differencing a network takes too long
_FINE = 100.0  # in the rewards' spread, for a sampled plan that breaks a limit by the margin's spread
_TOLERATED_ENDING = 0.2  # how much likelier a refined plan may be to end the episode than the sampled one


class Decision(NamedTuple):
    """`plan` `[H, A]` is in choices. `trajectory` is the refined plan, if that was taken."""

    plan: Tensor
    trajectory: Trajectory | None = None
    backoff: Any = 0.0
    safe: bool = True


class _Late(Exception):
    """The time for sampling is up."""


def predictor(
    simulator: WorldSimulator, value: Regression | None, memory: Memory, generator: torch.Generator, fines: Any = None
) -> Callable[[Tensor], tuple[Rollouts, Tensor | None]]:
    """What comes of any plans: their steps, and the value of their last states."""
    agent: Any = simulator.agent
    row, size, width = torch.from_numpy(memory.row), simulator.size, simulator.width
    start = torch.cat([row[:size], row[width : width * (simulator.world.history + 1)]])[None]
    rollout = simulator.rollouts(start, agent.planner.horizon, generator, torch.from_numpy(memory.disturbance), fines)
    learned = None if value is None else simulator.drawn(value, "value")

    def predict(plans: Tensor) -> tuple[Rollouts, Tensor | None]:
        outlook = rollout(plans)
        if callable(agent.terminal_value):
            given = called(agent.terminal_value, "terminal_value(states)", None, outlook.ends[..., :size].flatten(0, 1))
            return outlook, given.reshape(outlook.ends.shape[:2])
        return outlook, learned.capped(outlook.ends) if learned else None

    return predict


class Search:
    """The search for one action: a planner samples, and iterative LQR refines."""

    def __init__(
        self,
        simulator: WorldSimulator,
        value: Regression | None,
        memory: Memory,
        generator: torch.Generator,
        deadline: float | None = None,
    ) -> None:
        self._simulator, self._value, self._memory, self._generator = simulator, value, memory, generator
        agent: Any = simulator.agent
        self._agent: Any = agent
        self._actions, self._structure = simulator.world.actions, simulator.world.structure
        self._began, self._allowed, self._pace = working_time(), deadline or math.inf, 0.0
        self._rates, self._lap = agent._rates(self._actions), math.inf
        self._carries = agent._remembers(simulator.world.history)
        self._noise = np.random.default_rng(generator.initial_seed())

    def _refines(self) -> bool:
        """Refinement knows of rewards and limits, but not of terminal values, bonuses, or endings that are wanted."""
        agent, simulator, world, structure = self._agent, self._simulator, self._simulator.world, self._structure
        if structure is None or not agent._refines or not isinstance(self._actions, BoxActions):
            return False
        if callable(agent.terminal_value) or agent.terminal_value == "learned" or simulator.optimistic:
            return False
        learned = (world.reward or world.steps).varies[-1:].any()
        if not (agent.reward or structure.costs or (learned and (world.reward or structure.joint))):
            return False
        if world.steps.networks and simulator.width > _MOST_COLUMNS and agent.refine is not True:
            return False
        return (
            not len(world.last_rewards)
            or float(world.last_rewards.max()) * (1 - agent.discount) < structure.good_reward
        )

    def refinement(self) -> Refinement:
        """The default horizon is lengthened where steps are cheap, or the plant has lags to see past."""
        horizon, structure = self._agent.planner.horizon, self._structure
        if horizon == Planner.horizon and structure and (structure.shape == "linear" or structure.history):
            horizon = _LONG_HORIZON + structure.history // 2
        return Refinement(self._simulator, self._memory, horizon, self._rates)

    def decision(self, last: Decision | None) -> Decision:
        """`last` is the decision of the step before, if the search may begin from it."""
        guess = torch.zeros(self._agent.planner.horizon, self._actions.size, dtype=torch.float64)
        if last:
            guess[:-1] = last.plan[1:]
        found = self._refined(guess, last) if self._refines() else Decision(self._sampled(guess))
        if found.trajectory is None and self._agent.limits:
            refinement = self.refinement()
            return found._replace(safe=self._is_safe(refinement, self.trajectory(refinement, found)))
        return found

    def trajectory(self, refinement: Refinement, decision: Decision) -> Trajectory:
        return decision.trajectory or refinement.followed(
            refinement.open_loop(self._actions.features(decision.plan).numpy())
        )

    def _is_safe(self, refinement: Refinement, plan: Trajectory) -> bool:
        margins = refinement.margins(refinement.samples(plan, self._noise))[: self._agent.planner.horizon]
        return bool((margins.mean(1) + NormalDist().inv_cdf(self._agent.risk) * margins.std(1) >= 0).all())

    def _in_time(self) -> bool:
        """Whether there is time for one more iteration, to judge by the longest so far."""
        now = working_time() - self._began
        self._pace, self._lap = max(self._pace, now - self._lap), now
        return now + 1.5 * self._pace < self._allowed

    def _iterated(self, refinement: Refinement, plan: Trajectory, iterations: int) -> Trajectory:
        for _ in range(iterations):
            if plan.settled or not self._in_time():
                break
            plan = refinement.improved(plan)
        return plan

    def _refined(self, guess: Tensor, last: Decision | None) -> Decision:
        refinement, agent, simulator = self.refinement(), self._agent, self._simulator
        can_end, sampled = bool(agent.termination or simulator.world.ending), None
        convex = self._structure and self._structure.shape == "linear" and simulator.costs and simulator.costs.is_convex
        carried = last and last.trajectory
        if last and carried and carried.rows.shape == (refinement.horizon + 1, len(self._memory.row)):
            refinement.backoff = last.backoff
            rows, gains = (np.concatenate([part[1:], part[-1:]]) for part in (carried.rows, carried.gains))
            starts = [refinement.followed(Trajectory(rows, gains))]
        else:
            carried, starts = None, []
        trusted = carried and self._memory.age % _SAMPLE_EVERY
        if (can_end and not (trusted and self._survival(starts[0]) > 1 - _TOLERATED_ENDING)) or not (convex or trusted):
            sampled = self._sampled(guess, 0.5, roughly=not can_end and isinstance(agent.planner, _SAMPLERS))
            starts.append(self.trajectory(refinement, Decision(sampled)))
        if not starts or (not trusted and self._in_time()):
            starts.append(refinement.from_rest())
        rivals = starts if len(starts) == 1 else [self._iterated(refinement, start, 1) for start in starts]
        plan = max(rivals, key=lambda each: each.score)
        iterations = _WARM_ITERATIONS if carried else _FIRST_ITERATIONS if self._carries else _COLD_ITERATIONS
        plan = self._iterated(refinement, plan, iterations // 2 if agent.limits else iterations)
        if not (safe := not agent.limits):
            refinement.back_off(plan, agent.risk, self._noise)
            plan = self._iterated(refinement, refinement.rescored(plan), _LIMITED_ITERATIONS)
            if not (safe := self._is_safe(refinement, plan)) and (not last or last.safe):  # try harder before saying so
                plan, safe = self._rescued(refinement, plan)
        if not np.isfinite(plan.score):
            return Decision(self._sampled(guess))
        if can_end and sampled is not None:
            rival = self.trajectory(refinement, Decision(sampled))
            if self._survival(plan) < self._survival(rival) - _TOLERATED_ENDING:
                return Decision(sampled)
        choices = self.choices(plan.rows[: len(guess), simulator.size : simulator.width])
        return Decision(torch.from_numpy(choices), plan, refinement.backoff, safe)

    def _rescued(self, refinement: Refinement, plan: Trajectory) -> tuple[Trajectory, bool]:
        """The best safe plan on the way from this one, or from holding the action; or else the least unsafe."""
        held = refinement.open_loop(self._memory.row[None, self._simulator.size : self._simulator.width])
        tried = []
        for start in (plan._replace(settled=False), refinement.followed(held)):
            tried.append(start)
            for _ in range(_LAST_ITERATIONS):
                if tried[-1].settled or not self._in_time():
                    break
                tried.append(refinement.improved(tried[-1]))
        tried.sort(key=lambda each: -each.score)
        for each in tried:
            if not refinement.breaks(each) and self._in_time() and self._is_safe(refinement, each):
                return each, True
        return tried[0], False

    def choices(self, actions: np.ndarray) -> np.ndarray:
        assert isinstance(self._actions, BoxActions)
        return self._actions.choices(actions).clip(-1, 1)

    def _survival(self, plan: Trajectory) -> float:
        simulator = self._simulator
        rows = torch.from_numpy(plan.rows[: self._agent.planner.horizon + 1]).expand(simulator.particles, -1, -1)
        ending = simulator.ending(rows[:, :-1], lambda: rows[:, 1:, : simulator.size])
        return 1.0 if ending is None else float((1 - ending).prod(1).mean())

    def _paced(self, plans: Tensor) -> Tensor:
        """Plans `[C, H, A]`, slowed to the limit on their rate."""
        if self._agent.max_rate is None or isinstance(self._actions, DiscreteActions):
            return plans
        simulator = self._simulator
        steps: list[Tensor] = []
        rates = torch.from_numpy(2 * self._rates / np.maximum(np.ptp(self._actions._edges, axis=0), 1e-300))
        last = torch.from_numpy(self.choices(self._memory.row[simulator.width + simulator.size : 2 * simulator.width]))
        for step in plans.unbind(1):
            steps.append(last := step.clamp(last - rates, last + rates) if steps or self._memory.age else step)
        return torch.stack(steps, 1)

    def _fines(self, states: Tensor) -> Tensor:
        assert self._structure is not None
        margins = margins_of(self._agent.limits, states) / torch.from_numpy(self._structure.margin_spread)
        if len(margins) > 1:
            spread = (margins.var(0) + 1e-30).sqrt()
            margins = margins.mean(0) + NormalDist().inv_cdf(self._agent.risk / (2 * margins.shape[-1])) * spread
        return (
            _FINE * self._structure.reward_spread * (-margins).relu().sum(-1).flatten(0, -3 if margins.ndim == 4 else 0)
        )

    def _objective(self, roughly: bool) -> Callable[[Tensor], Tensor]:
        if roughly:
            return Refinement(self._simulator, self._memory, self._agent.planner.horizon, self._rates).returns
        fines = self._fines if self._agent.limits else None
        predict = predictor(self._simulator, self._value, self._memory, self._generator, fines)
        return lambda plans: Rollouts.returns(*predict(self._paced(plans))).mean(0)

    def _sampled(self, guess: Tensor, share: float = 0.8, *, roughly: bool = False) -> Tensor:
        """If its `share` of the time runs out, the best plan that the planner has tried."""
        returns = self._objective(roughly)
        best, best_score, spent = guess, -math.inf, 0.0

        def objective(plans: Tensor) -> Tensor:
            nonlocal best, best_score, spent
            if (began := working_time()) - self._began + spent > share * self._allowed and spent:
                raise _Late
            scores = returns(plans)
            if self._allowed < math.inf:
                score, place = scores.detach().nan_to_num(-math.inf).max(0)
                if score > best_score:
                    best, best_score = plans[place].detach().clone(), float(score)
                spent = working_time() - began
            return scores

        with torch.inference_mode(False), torch.no_grad(), suppress(_Late):
            best = self._agent.planner._checked_plan(objective, guess.clone(), self._generator)
        return self._paced(best[None])[0]
