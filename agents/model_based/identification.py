"""Chooses the simplest model that the held-out multi-step error supports: its history, disturbance and curvature."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dubio.agents.control.spaces import Actions, BoxActions
from dubio.agents.model_based import physics
from dubio.agents.model_based.autoregression import SHAPES
from dubio.agents.model_based.costs import Costs, emphasis, fit_costs
from dubio.agents.model_based.differences import jacobians
from dubio.agents.model_based.history import DRIFTS, Episodes
from dubio.agents.model_based.known import KnownDynamics
from dubio.agents.model_based.observer_search import with_observer
from dubio.agents.model_based.regression import ParticleFunctions, Regression
from dubio.agents.model_based.structure import AHEAD, Structure
from dubio.agents.model_based.world import NETWORK
from dubio.inference.networks.ensemble import Ensemble
from dubio.inference.residual import has_residual

HISTORIES = (1, 2, 3, 5, 8, 12, 18)
_FEWEST_ROWS, _BLOCK, _FOLDS = 30, 20, 3
_MOST_INPUTS, _MOST_COLUMNS = 130, 40  # of an autoregression, and of one step's state and action
# How far the log of the error must fall to pay for: more of the same; curvature; any memory at all; a network.
_DETAIL, _CURVATURE, _MEMORY, _NETWORK = 0.015, 0.04, 0.04, 0.1
_RESIDUAL = 0.3  # and for a residual beside a program
_UPSETS = 0.05  # the share of the steps beyond which a model is also tried without them
_SLIGHT = 0.02  # of the error of "nothing changes": a past that explains no more is only mending a rough fit
_DRIVEN = 0.12  # under feedback a setpoint foretells the state, though it does not act on it
_UNSTABLE = 1.02  # the growth in a step
_QUICKER = 0.015
_LUCK = 0.6  # over the root of the held-out rows: what memory and curvature must gain besides
_EXACT, _DECISIVE = np.log(0.03), 0.7  # a score that leaves nothing to explain, and a lead that no network would close
_RIVAL = Ensemble(members=3, steps=1500)
_NEAR, _NEARLY_AS_GOOD = 0.02, 1.25  # the error of costs: beside the rewards' spread, and beside a network's


class Identification:
    """One look at the data. Every third episode, or block of steps, is held out, to judge all candidates on."""

    def __init__(self, agent: Any, data: Episodes, actions: Actions, seed: int) -> None:
        self._agent, self._data, self._actions, self._seed = agent, data, actions, seed
        self._width = data.states.shape[1] + actions.size
        self._held = data.usable & (self._blocks() % _FOLDS == _FOLDS - 1)
        self._training = data.usable & ~self._held
        self._enough = min(self._held.sum(), self._training.sum() // 2) >= _FEWEST_ROWS // _FOLDS
        self._moves = self._enough and not data.setpoints.all()
        self._luck = _LUCK / max(1, self._held.sum()) ** 0.5
        self._memory_price = _MEMORY + self._luck
        self._upsets = bool(data.ordinary.mean() < 1 - _UPSETS)
        self._filtered: tuple[np.ndarray, ...] | None = None  # by the observer, if one was chosen
        self._tried: dict[tuple[Any, ...], Structure] = {}

    def _blocks(self) -> np.ndarray:
        """Whole episodes if there are enough, since a model could tell one's disturbance by its setpoint."""
        firsts = self._data.firsts
        _, episodes, lengths = np.unique(firsts, return_inverse=True, return_counts=True)
        if lengths.max() * 2 * _FOLDS <= len(firsts):
            return episodes
        return np.argsort(self._data.in_order) // min(_BLOCK, len(firsts) // (2 * _FOLDS) or 1)

    @cached_property
    def _reach(self) -> int:
        """How far ahead models are judged. An unstable plant leaves even its true model behind, without feedback."""
        data = self._data
        history = min(2, int(np.median(data.ages)))
        probe = Structure(
            data.actions.mean(0), data.setpoints, history, drift=int(history > 0), shape="linear", local=True
        )
        if self._width > _MOST_COLUMNS or not (fitted := probe.autoregression(data, self._training)):
            return AHEAD[-1]
        predict, size = ParticleFunctions(fitted, 1, self._seed).mean, len(data.setpoints)
        rows = data.rows(history, probe.rest)
        slopes = jacobians(predict, rows[:1], rows.std(0) + 1e-300)[0] + np.eye(size, rows.shape[1])
        companion = np.eye(size * (history + 1), k=-size)
        companion[:size] = slopes.reshape(size, history + 1, -1)[..., :size].reshape(size, -1)
        if np.abs(np.linalg.eigvals(companion)).max() < _UNSTABLE:
            return AHEAD[-1]
        ratios = probe.judged(predict, data, self._held, AHEAD[-1]).ratios
        lost = (ratios > np.maximum(1, 1.5 * ratios[0])).any(1)
        return AHEAD[max(1, int(lost.argmax()) - 1)] if lost.any() else AHEAD[-1]

    def structure(self, earlier: Structure | None = None, *, final: bool = True) -> Structure:
        """A history that an `earlier` structure had stays if it helps at all, and its costs stay until the `final`."""
        if earlier and earlier.history:
            self._memory_price = 0.0
        agent, data, asked = self._agent, self._data, self._agent.history
        zero = np.zeros(self._actions.size)
        rest = zero.clip(*self._actions._edges) if isinstance(self._actions, BoxActions) else zero + 1 / len(zero)
        tracks = bool(self._enough and data.changes[~data.ended][:, data.setpoints].any())
        found = Structure(rest, data.setpoints, 0 if asked == "auto" else asked, tracks=tracks, rows=len(data.ages))
        x = torch.from_numpy(data.rows(found.history, rest))
        found = replace(found, drift=int(found.history > 0), joint=agent._models_reward(x, len(data.setpoints)))
        if self._moves and agent.dynamics:
            found = self._for_known_dynamics(found)
        elif self._moves and self._width <= _MOST_COLUMNS and (agent._simplifies or agent._reads_history):
            found = self._for_learned_dynamics(found)
            if final and found.history and agent._simplifies:
                found, self._filtered = with_observer(found, data, self._held, self._reach, shorten=asked == "auto")
        if self._moves and has_residual(agent.model) and not (agent.dynamics or found.shape or found.joint):
            found = self._with_residual_if_needed(found)
        if not agent.reward and agent.exploration == "mean" and self._enough and self._width <= _MOST_COLUMNS:
            found = self._with_costs(found, contest=final or not (earlier and earlier.costs))
        alone = found.shape is None and found.costs is None and not found.history
        return replace(found, joint=found.joint and found.shape is None if agent.model._has_own_program else alone)

    def held_out(self, structure: Structure) -> Structure:
        """With the errors of the agent's own model, which takes one more fit of it."""
        if structure.held_out or not self._moves:
            return structure
        return self._with_model(structure, self._agent.model, self._agent.method)

    def _judged(self, structure: Structure, predict: Callable[[np.ndarray], np.ndarray]) -> Structure:
        return replace(structure, held_out=structure.judged(predict, self._data, self._held, self._reach))

    def _with_model(self, structure: Structure, model: Any, method: Any) -> Structure:
        return self._with(structure, self._fitted(structure, model, method))

    def _fitted(self, structure: Structure, model: Any, method: Any) -> Regression:
        data, kept = self._data, self._training
        with_reward = model._has_own_program and structure.joint and not self._agent.reward
        x, y = (
            data.rows(structure.history, structure.rest),
            np.c_[data.changes, data.rewards[:, None][:, : int(with_reward)]],
        )
        return Regression.fitted(model, method, torch.from_numpy(x[kept]), torch.from_numpy(y[kept]), self._seed, None)

    def _with(self, structure: Structure, fitted: Regression) -> Structure:
        particles = len(fitted.networks.weights) if fitted.networks else 4 * self._agent.particles
        return self._judged(replace(structure, shape=None), ParticleFunctions(fitted, particles, self._seed).mean)

    def _simple(self, structure: Structure) -> Structure:
        key = (
            structure.history,
            tuple(structure.drifts[~structure.setpoints]),
            structure.shape,
            structure.driven,
            structure.local,
        )
        if key not in self._tried:
            self._tried[key] = replace(structure, held_out=None)
            if fitted := structure.autoregression(self._data, self._training):
                predict = ParticleFunctions(fitted, 1, self._seed).mean
                self._tried[key] = self._judged(replace(structure, rest=self._rest(structure, predict)), predict)
        return self._tried[key]

    def _rest(self, structure: Structure, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The action before an episode that best explains how episodes begin, if it does so far better than zero."""
        data, early = self._data, self._data.usable & (self._data.ages < structure.history)
        if not early.any() or not isinstance(self._actions, BoxActions):
            return structure.rest
        (low, high), scales = self._actions._edges, data.changes.std(0) + 1e-300

        def residuals(rest: np.ndarray) -> np.ndarray:
            return ((data.changes[early] - predict(data.rows(structure.history, rest)[early])) / scales).ravel()

        plain = residuals(zero := np.zeros(len(low)).clip(low, high))
        effects = np.stack([plain - residuals(zero + step) for step in np.diag(high - low)], 1)
        best = (zero + (high - low) * np.linalg.lstsq(effects, plain)[0]).clip(low, high)
        return best if np.square(residuals(best)).sum() < 0.7 * np.square(plain).sum() else zero

    def _along(self, structure: Structure, name: str, values: Iterable[Any], price: float) -> Structure:
        """The first of the `values` of a field, unless a later one is better by the `price`."""
        return _simplest((self._simple(replace(structure, **{name: value})) for value in values), price)

    def _with_drifts(self, structure: Structure) -> Structure:
        """Each column takes the quickest disturbance that predicts it about as well as any."""
        tried = [self._simple(replace(structure, drift=drift)).held_out for drift in range(1, len(DRIFTS))]
        if not all(tried):
            return structure
        scores = np.array([each.scores for each in tried if each])
        drifts = np.ones(len(structure.setpoints), int)
        drifts[~structure.setpoints] = len(tried) - (scores < scores.min(0) + _QUICKER)[::-1].argmax(0)
        return self._simple(replace(structure, drift=tuple(drifts.tolist())))

    def _refined(self, structure: Structure) -> Structure:
        if np.ptp(self._data.states[:, self._data.setpoints], axis=0).any():
            structure = self._along(
                structure, "driven", (False, True), _CURVATURE if not structure.history else _DRIVEN
            )
        if structure.history:
            structure = self._with_drifts(structure)
        found = self._along(structure, "shape", SHAPES, _CURVATURE + self._luck)
        if self._upsets and _score(found) > _EXACT:
            other = self._along(
                replace(structure, local=not structure.local), "shape", SHAPES[:2], _CURVATURE + self._luck
            )
            return _simplest([found, other], _CURVATURE)
        return found

    def _for_learned_dynamics(self, plain: Structure) -> Structure:
        agent, ages = self._agent, self._data.ages[self._training]
        linear = replace(plain, shape="linear", driven=not plain.history)
        best = self._refined(linear)
        longest = min(np.median(ages), _MOST_INPUTS // self._width - 1, len(ages) / (3 * self._width))
        histories = [history for history in HISTORIES if history <= longest and agent.history == "auto"]
        remembering = None
        if histories and _score(best) > _EXACT:
            start = self._along(
                replace(linear, history=histories[:3][-1], drift=1, driven=False),
                "local",
                sorted({False, self._upsets}),
                _CURVATURE,
            )
            remembering = self._refined(self._along(start, "history", histories, _DETAIL))
            remembering = self._refined(self._along(remembering, "history", histories, _DETAIL))
        lead = _score(best) - _score(remembering) - self._memory_price if remembering else 0.0
        settled = lead > _DECISIVE or (remembering and lead > 0 and best.shape == remembering.shape == "linear")
        if _score(best) > _EXACT and not settled and (agent._simplifies or lead > 0):
            best = _simplest([best, self._with_model(best, NETWORK, _RIVAL)], _NETWORK)
        price = self._memory_price - _NETWORK * (best.shape is None and agent._simplifies)
        allowed = min(np.exp(_score(best) - price), np.exp(_score(best)) - _SLIGHT)
        if remembering and lead > 0 and np.exp(_score(remembering)) < allowed:
            best = remembering
            if agent._simplifies and best.shape != "linear":
                best = _simplest([best, self._with_model(best, NETWORK, _RIVAL)], _NETWORK)
        return best if agent._simplifies and best.shape else replace(best, shape=None, held_out=None)

    def _with_residual_if_needed(self, structure: Structure) -> Structure:
        """A residual learns to average a sensor's noise by way of the feedback, so it must gain more than that."""
        both = self._fitted(structure, self._agent.model, self._agent.method)
        assert both.posterior is not None
        alone = replace(both, posterior=physics.without_residual(both.posterior))
        return _simplest(
            [self._with(replace(structure, residual=False), alone), self._with(structure, both)], _RESIDUAL
        )

    def _for_known_dynamics(self, plain: Structure) -> Structure:
        """They may yet leave a disturbance."""
        predict = KnownDynamics(self._agent.dynamics, self._actions, len(plain.setpoints)).mean
        best = self._judged(plain, predict)
        if self._agent.history == 0 or _score(best) < _EXACT:
            return best
        drifting = (replace(plain, history=plain.history or 1, drift=drift) for drift in range(1, len(DRIFTS)))
        return _simplest(
            [best, _simplest((self._judged(each, predict) for each in drifting), _DETAIL)], self._memory_price
        )

    def _with_costs(self, structure: Structure, *, contest: bool) -> Structure:
        """Costs take the place of a learned reward if they are nearly exact, or about as good as a network."""
        agent, data, size = self._agent, self._data, len(structure.setpoints)
        if not np.ptp(data.rewards[data.usable]):
            return structure
        rows, following = data.rows(1, structure.rest), data.states + data.changes
        if self._filtered:
            rows, following = self._filtered[0][:, : rows.shape[1]], self._filtered[2]
        z, weights = np.hstack([following, rows]), emphasis(data.rewards[self._held])
        remembers = agent._remembers(structure.history)
        if not remembers:
            z[:, size + self._width :] = 0

        def error(predicted: Any) -> float:
            return float(np.abs((data.rewards[self._held] - predicted) * weights).mean())

        def fitted(among: np.ndarray) -> Costs:
            return fit_costs(z[among], data.rewards[among], data.setpoints, self._actions.size)

        missed = error(fitted(self._training)(z[self._held])) if contest else 0.0
        if missed > _NEAR * error(np.median(data.rewards[self._held])):
            if not (agent._simplifies or agent.dynamics or not structure.joint):
                return structure
            x, y = torch.from_numpy(structure.reward_inputs(following, rows)), torch.from_numpy(data.rewards[:, None])
            rival = Regression.fitted(NETWORK, _RIVAL, x[self._training], y[self._training], self._seed, None)
            predicted = ParticleFunctions(rival, _RIVAL.members, self._seed).mean(x[self._held].numpy())
            if missed > _NEARLY_AS_GOOD * error(predicted[:, 0]):
                return structure
        return replace(structure, costs=fitted(data.usable))


def _score(structure: Structure) -> float:
    return float(structure.held_out.scores.mean()) if structure.held_out else np.inf


def _simplest(candidates: Iterable[Structure], price: float) -> Structure:
    best, *others = candidates
    for other in others:
        best = other if _score(other) < _score(best) - price else best
    return best
