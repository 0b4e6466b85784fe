"""Warnings about data from which no good policy can come, each with its cause."""

from dataclasses import replace
from typing import Any

import numpy as np

from dubio.agents.control.spaces import Actions, BoxActions
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.regression import ParticleFunctions
from dubio.agents.model_based.structure import Structure
from dubio.core.errors import listing, warn

_USELESS, _WEAK, _ENOUGH_TO_JUDGE = 0.95, 0.8, 100  # errors beside "nothing changes": held out, and in all; and rows
_FEWEST_ROWS, _INEXACT = 30, 0.05  # the second is an error beside "nothing changes" that a history might lower
_NO_DITHER = 2e-3  # of an action's spread: what is left of it once a linear law is taken out
_DISAGREEMENT = 1.6  # how much worse one fit to old and new steps may predict either than a fit of its own


def warn_if_useless(structure: Structure) -> None:
    found = structure.held_out
    if found and structure.rows >= _ENOUGH_TO_JUDGE and found.ratios.mean() > _USELESS and found.overall > _WEAK:
        warn(
            f'MPC: its model predicts no better than "nothing changes" (its held-out error is {found.ratios.mean():.2f}'
            " times that), so its plans mean little. Look at policy.held_out; the actions may be too weak or too alike "
            "to show their effect, or a longer history or another model may be needed"
        )


def warn_of_log(agent: Any, data: Episodes, actions: Actions, structure: Structure, earlier: Structure | None) -> None:
    """Of the first fault of a log, whose first rows an `earlier` structure was chosen on."""
    if len(data.ages) < _FEWEST_ROWS:
        return
    learns = not (agent.dynamics or agent.model._has_own_program)
    still = np.flatnonzero(np.ptp(data.actions, axis=0) == 0).tolist()
    if learns and np.ptp(data.states, axis=0).any() and not (data.changes.any() or data.ended.all()):
        warn("MPC: no observation in the log differs from the next, so it shows no dynamics; check next_observations")
    elif learns and still and (isinstance(actions, BoxActions) or len(still) == actions.size):
        warn(f"MPC: the log's action never varies (columns {listing(still)}), so what it does cannot be learned")
    elif not (agent.reward or np.ptp(data.rewards) or data.ended.any()):
        warn("MPC: the log's reward never varies, so all plans look alike; log what a step pays, or give reward=")
    elif learns and _is_unchained(agent, data, structure):
        warn(
            "MPC: most of the log's rows cannot be joined into episodes, so no delay or hidden state can be learned. "
            "Give them in the order of time, each beginning at the last one's next observation; or set history=0"
        )
    elif learns and isinstance(actions, BoxActions) and _is_feedback(data, actions, targets=not agent.reward):
        warn(
            "MPC: the log's actions follow one linear law exactly, as a PID's do, so it cannot tell their effects from "
            "those of what they respond to. Log some dither too, or go on with train(..., log=, initial_policy=)"
        )
    elif earlier and _has_changed(data, earlier):
        warn(
            "MPC: the new steps disagree with the old, and one model fits neither well. If the plant has changed, "
            "learn from the new ones alone, with learn_from_log"
        )


def _is_unchained(agent: Any, data: Episodes, structure: Structure) -> bool:
    """Steps that were drawn one by one are no fault. Those of a shuffled log lead to states that it holds elsewhere."""
    if agent.history == 0 or (data.previous >= 0).mean() > 0.5:
        return False
    if agent.history != "auto":
        return True
    if np.isin(data.states, (0, 1)).all() or not structure.held_out or structure.held_out.ratios.mean() < _INEXACT:
        return False
    states = {state.tobytes() for state in data.states.astype(np.float32) + 0}
    return 2 * sum(each.tobytes() in states for each in (data.states + data.changes).astype(np.float32) + 0) > len(
        data.ages
    )


def _is_feedback(data: Episodes, actions: BoxActions, *, targets: bool) -> bool:
    """Changing targets excite the plant, so without `targets` a law that reads them does not count."""
    size, history = data.states.shape[1], 2 * int(np.median(data.ages) >= 2)
    rows = data.rows(history, data.actions[0]).reshape(len(data.ages), history + 1, -1)
    free = (np.abs(actions.choices(rows[..., size:].reshape(-1, actions.size))) < 1 - 1e-6).reshape(len(rows), -1)
    rows = rows[free.all(1) & (data.ages >= history)]
    rows[..., :size] *= targets | ~data.setpoints
    y, x = rows[:, 0, size:], np.c_[rows[:, 0, :size], rows[:, 1:].reshape(len(rows), history * rows.shape[2])]
    if len(y) < max(_FEWEST_ROWS, 3 * x.shape[1]):
        return False
    x, y = (x - x.mean(0)) / (x.std(0) + 1e-300), y - y.mean(0)
    return bool(((y - x @ np.linalg.lstsq(x, y, rcond=1e-9)[0]).std(0) < _NO_DITHER * y.std(0)).any())


def _has_changed(data: Episodes, earlier: Structure) -> bool:
    """After Chow (1960). The curves that need a network would look like a change, so they are not judged."""
    history = max(earlier.history, 4 * bool(earlier.observer))  # a history stands in for its filter
    probe, old = (
        replace(earlier, observer=None, local=False, history=history, setpoints=data.setpoints),
        np.arange(len(data.ages)) < earlier.rows,
    )
    rows = data.rows(history, probe.rest)
    groups = [data.usable & side & (data.ages >= history) for side in (old, ~old)]
    if probe.shape is None or min(group.sum() for group in groups) < max(_FEWEST_ROWS, 3 * rows.shape[1]):
        return False

    def errors(among: np.ndarray) -> np.ndarray:
        if not (fitted := probe.autoregression(data, among)):
            return np.full(data.changes.shape, np.nan)
        residuals = data.changes - ParticleFunctions(fitted, 1, 0).mean(rows)
        return np.abs(residuals - data.disturbances(residuals, probe.drifts, probe.history))

    pooled, least = errors(groups[0] | groups[1]), _INEXACT * np.abs(data.changes).mean(0)
    return any((pooled[each].mean(0) > _DISAGREEMENT * errors(each)[each].mean(0) + least).any() for each in groups)
