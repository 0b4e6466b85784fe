"""The policy of a trained `MPC`, which plans at every call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio.agents.control.protocols import Policy, Setup
from dubio.agents.control.raw import member_of
from dubio.agents.control.spaces import Actions, DiscreteActions, Observations
from dubio.agents.model_based.controller import Decision, Search, predictor
from dubio.agents.model_based.estimation import at_rest, remembered
from dubio.agents.model_based.forecast import ControlForecast
from dubio.agents.model_based.history import Memory
from dubio.agents.model_based.known import as_taken, margins_of
from dubio.agents.model_based.logs import logged_transitions
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.agents.model_based.structure import AHEAD
from dubio.agents.model_based.world import WorldModel
from dubio.core.errors import Unavailable, listing, warn
from dubio.core.posterior import Posterior
from dubio.core.randomness import torch_stream

_FORECAST_SAMPLES, _FEWEST_BROKEN, _BLIND = 400, 10, 5
_SHORTEST_RUN, _UNLIKELY = 5, 2e-6  # of broken steps in a row that are warned of, and their chance
_OFTEN = 0.5  # the share of recent readings that may miss their predictions
UNSAFE = "no plan that was found keeps within the limits at this risk, so the least unsafe one is taken"


def first_choice(actions: Actions, plan: Tensor) -> Any:
    return int(plan[0].argmax()) if isinstance(actions, DiscreteActions) else plan[0].numpy()


@dataclass
class _Episode:
    memory: Memory | None = None
    decision: Decision | None = None
    held: np.ndarray | None = None  # the action under which the plant stood when it was taken over
    differs: bool = False  # whether it has been said that the plant differs from the model
    begun: bool = False  # by `reset`, which says that calls are a plant's steps
    warned: bool = False
    was_safe: bool = False  # the last plan
    promised: int = 0  # steps that followed a safe plan
    broken: int = 0  # those of them at which a limit was broken
    in_a_row: int = 0
    strayed: bool = False  # whether a column that training held still has moved

    def watch(self, margins: Tensor, risk: float, safe: bool) -> None:
        """Checks the risk by the `margins` of what is seen. Broken steps come in runs, so it is lenient."""
        self.promised += self.was_safe
        self.broken += (broken := self.was_safe and bool((margins < 0).any()))
        self.in_a_row = (self.in_a_row + 1) * broken
        self.was_safe, allowed = safe, min(2 * risk * margins.numel(), 0.5)
        often = self.broken >= _FEWEST_BROKEN + allowed * self.promised
        if not self.warned and (often or (self.in_a_row >= _SHORTEST_RUN and allowed**self.in_a_row < _UNLIKELY)):
            self.warned = True
            warn(
                f"MPC: a limit was broken after {self.broken} of the {self.promised} steps that the model held safe, "
                "so the plant differs from it; learn from these steps with policy.condition(log)"
            )


@dataclass(frozen=True, eq=False, repr=False)
class PredictivePolicy(Policy, kind="predictive_policy"):
    """Plans at every call. With a `history` or a limit on the rate, call it once for each step, and `reset` it between
    episodes. Otherwise it is a function of the observation, but for one thing: after a `reset`, it takes a steady error
    for a load, and removes it. A saved policy begins with an empty memory.
    """

    _agent: Any
    _observations: Observations
    _world: WorldModel
    _value: Regression | None
    _seed: int
    _log: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self._agent.deadline:  # so that the first action does not wait for code to be loaded
            self._searched(self._world.seen.mean(0).numpy(), None)

    @cached_property
    def _simulator(self) -> WorldSimulator:
        return WorldSimulator(self._agent, self._world, self._agent.particles, self._seed, pessimistic=True)

    @cached_property
    def _episode(self) -> _Episode:
        return _Episode()

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def reset(self, action: Any = None) -> None:
        """Begin an episode, and forget the last: its observations and actions, the disturbance and the last plan.

        To take over a plant without a bump, give the `action` under which it has come to rest.
        """
        vars(self)["_episode"] = _Episode(begun=True, held=None if action is None else self._features(action))

    @property
    def _remembers(self) -> bool:
        return self._agent._remembers(self.history)

    @property
    def _seeks_loads(self) -> bool:
        return self._agent.history == "auto" and (self._episode.begun or self._agent.max_rate is not None)

    @torch.no_grad()
    def _searched(self, state: np.ndarray, deadline: float | None) -> tuple[Search, Memory, Decision]:
        memory = remembered(self._simulator, self._episode.memory, state, loads=self._seeks_loads)
        if self._episode.memory is None and self._episode.held is not None:
            memory = at_rest(self._simulator, state, self._episode.held)
        afresh = not (self._remembers or memory.disturbance.any())
        start = remembered(self._simulator, None, state) if afresh else memory
        search = Search(self._simulator, self._value, start, torch_stream(self._seed, "plan"), deadline)
        return search, memory, search.decision(self._episode.decision)

    def __call__(self, observation: Any) -> Any:
        actions, episode = self._world.actions, self._episode
        _, memory, decision = self._searched(state := self._observations.encode(observation), self._agent.deadline)
        if not episode.strayed and len(moved := self._unlearned(state)):
            episode.strayed = True
            warn(
                f"MPC: the observation has moved in columns {listing(moved.tolist())}, which never varied in training, "
                "so the policy cannot know what that means; train over several values, or give a target's reward="
            )
        if limits := self._agent.limits:
            episode.watch(margins_of(limits, torch.tensor(state)[None]), self._agent.risk, decision.safe)
        if self._remembers or self._seeks_loads:
            episode.memory = memory.acted(actions.features(decision.plan[0]).numpy())
            episode.decision = decision if self._remembers else None
        if self.history and memory.run == _BLIND:
            warn(
                f"MPC: {_BLIND} readings in a row were far beyond all those of training, and it has acted without them"
            )
        if not episode.differs and not memory.run and np.max(memory.misses) > _OFTEN:
            episode.differs = True
            warn(
                "MPC: most recent readings are much further from its predictions than in training, so the plant or "
                "a sensor has changed, and its control may be poor; learn from a log of the plant as it is now"
            )
        if not (decision.safe or episode.warned):
            episode.warned = True
            warn(f"MPC: {UNSAFE}; policy.forecast(observation) shows it")
        return actions.action(first_choice(actions, decision.plan))

    def _unlearned(self, state: np.ndarray) -> np.ndarray:
        """The columns that have left their one value, and may be targets: it was within the range of another column.

        A given reward may read them, and a flag may just be rare.
        """
        low, high = self._world.seen.numpy()
        moved = (low == high) & ~np.isclose(state, low, 1e-6, 0) & ~(np.isin(state, (0, 1)) & np.isin(low, (0, 1)))
        moved &= ((low < low[:, None]) & (low[:, None] < high)).any(1)
        return np.flatnonzero(moved & (self._world.structure is not None and not self._agent.reward))

    def applied(self, action: Any) -> None:
        """Say that the plant was given this `action` and not the one just chosen, as when an operator steps in."""
        taken, episode = self._features(action), self._episode
        if episode.memory:
            episode.memory = episode.memory.acted(taken)

    def _features(self, action: Any) -> np.ndarray:
        actions = self._world.actions
        taken = np.asarray(member_of(actions.space, action), np.float64).ravel()
        return (
            1.0 * (np.arange(actions.size) == taken - actions.start) if isinstance(actions, DiscreteActions) else taken
        )

    @torch.no_grad()
    def value(self, observation: Any) -> float:
        """The discounted return that the model expects of the best plan.

        With no terminal value, the plan's last step is taken to repeat for ever, unless the discount is 1.
        """
        _, memory, decision = self._searched(self._observations.encode(observation), None)
        predict = predictor(self._simulator, self._value, memory, torch_stream(self._seed, "plan"))
        outlook, terminal = predict(decision.plan[None])
        if terminal is None and self._agent.discount < 1:
            terminal = (outlook.rewards / (1 - outlook.carries))[:, -1]
        return float(outlook.returns(terminal).mean())

    @torch.no_grad()
    def forecast(self, observation: Any) -> ControlForecast:
        """The plan for this `observation`, as the episode's next, and its predicted states. Nothing is kept."""
        state, actions, limits = self._observations.encode(observation), self._world.actions, self._agent.limits
        search, _, decision = self._searched(state, None)
        refinement, steps = search.refinement(), len(decision.plan)
        path = search.trajectory(refinement, decision)
        samples = refinement.samples(path, np.random.default_rng(self._seed), _FORECAST_SAMPLES)[:steps]
        draws = torch.from_numpy(samples.swapaxes(0, 1).copy())
        planned = as_taken(actions, actions.features(decision.plan)).double()
        states = torch.from_numpy(path.rows[1 : steps + 1, : len(state)].copy())
        margins = margins_of(limits, draws) if limits else None
        return ControlForecast(planned, states, draws, margins, decision.safe, torch.from_numpy(state))

    def condition(self, log: Any) -> "PredictivePolicy":
        """A new policy that has also learned from a `log`, as `train` takes one. It goes on with this one's episode."""
        if self._log is None:
            raise Unavailable("this policy was saved without its data; use train(..., log=) or learn_from_log")
        setup = Setup(self._observations, self._world.actions, 1, self._seed)
        policy = self._agent._continued(setup, self._log, self._world, self._value, logged_transitions(log, setup))
        policy._episode.begun = self._episode.begun
        if memory := self._episode.memory:
            width = self._simulator.width
            blocks = memory.row.reshape(-1, width)
            blocks = blocks[np.minimum(np.arange(max(policy.history, 1) + 1), len(blocks) - 1)]
            policy._episode.memory = Memory(blocks.ravel(), 0 * memory.disturbance, min(memory.age, policy.history + 1))
        return policy

    @property
    def history(self) -> int:
        """How many past observations and actions its model reads."""
        return self._world.history

    @property
    def posterior(self) -> Posterior:
        """The dynamics. Inputs: the flat observation and the action, then the same for each step of `history`, the
        latest first. Targets: the change in each column that moves, and last the reward if the same model learned it.
        """
        if self._agent.dynamics or self._world.steps.posterior is None:
            reason = "the dynamics were given" if self._agent.dynamics else "no state was seen to change"
            raise Unavailable(f"this policy has no posterior over the dynamics: {reason}")
        return self._world.steps.posterior

    @property
    def held_out(self) -> pd.DataFrame:
        """For each `column` that moves and each number of `steps` ahead, the typical `error` on steps that the model
        was not fitted to, that of "nothing changes" or the column's mean (`unchanged`), and their `ratio`.
        """
        rows = []
        if found := self._world.structure and self._world.structure.held_out:
            for place in np.ndindex(found.errors.shape):
                errors = found.errors[place], found.unchanged[place], found.ratios[place]
                rows.append((found.columns[place[1]], AHEAD[place[0]], *errors))
        return pd.DataFrame(rows, columns=["column", "steps", "error", "unchanged", "ratio"])

    @property
    def held_out_error(self) -> float:
        """The mean of those ratios: 0 is exact, and 1 no better than "nothing changes". NaN with too few steps."""
        return float(self.held_out.ratio.mean())

    def __repr__(self) -> str:
        if not (structure := self._world.structure):
            return f"Policy({self._agent})"
        dynamics = "given" if self._agent.dynamics else structure.shape or type(self._agent.model).__name__
        return f"Policy(MPC, dynamics={dynamics}, history={self.history}, held-out error={self.held_out_error:.2g})"
