"""The hidden Markov filter and smoother, in logarithms, so that no state is ever lost to underflow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted
from dubio.core.progress import progress
from dubio.models.state_space import HiddenMarkov
from dubio.native.jit import inner, native

_STRETCH_WORK = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class StateProbabilities:
    """`probs` `[T, S]` is the probability of each state at each step; `log_likelihood` is that of all observations."""

    probs: Tensor
    log_likelihood: Tensor

    def __repr__(self) -> str:
        steps, last = counted(len(self.probs), "step"), self.probs[-1].tolist()
        return f"StateProbabilities({steps}, last={last}, log_likelihood={self.log_likelihood:.6g})"


def hmm_filter(model: HiddenMarkov, y: Any) -> StateProbabilities:
    """The state at each step, given the observations `y` `[T]` up to that step. NaN is missing."""
    filtered, log_likelihood = _filter(model, _scores(model, y))
    return StateProbabilities(torch.from_numpy(filtered).exp(), log_likelihood)


def hmm_smoother(model: HiddenMarkov, y: Any) -> StateProbabilities:
    """The state at each step, given all the observations `y` `[T]`. NaN is missing."""
    scores = _scores(model, y)
    filtered, log_likelihood = _filter(model, scores)
    # The backward pass is the forward one, reversed in time and with the transitions transposed.
    future = _sweep(model.transitions.numpy(), np.zeros(scores.shape[1]), scores[::-1].copy())[0][::-1]
    return StateProbabilities(torch.from_numpy(filtered + future).softmax(1), log_likelihood)


def _scores(model: HiddenMarkov, y: Any) -> np.ndarray:
    if not isinstance(model, HiddenMarkov):
        raise InputError(f"the model should be a models.HiddenMarkov, not {model!r}")
    return model._log_likelihoods(y).numpy()


def _filter(model: HiddenMarkov, scores: np.ndarray) -> tuple[np.ndarray, Tensor]:
    predicted, gains = _sweep(model.transitions.T.contiguous().numpy(), model.initial.log().numpy(), scores)
    if not np.isfinite(gains).all():
        step = np.argmin(np.isfinite(gains))
        raise InputError(f"y is impossible at step {step}: no state that the chain can be in there emits it")
    return predicted + (scores - gains[:, None]), torch.tensor(gains.sum(), dtype=torch.float64)


def _sweep(matrix: np.ndarray, belief: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log belief before each step's observation `[T, S]`, and the log probability of that observation `[T]`."""
    before, gains, length = np.empty_like(scores), np.empty(len(scores)), max(1, _STRETCH_WORK // matrix.size)
    with progress("filtering", len(scores)) as bar:
        for start in range(0, len(scores), length):
            rows = slice(start, start + length)
            _forward(matrix, belief, scores[rows], before[rows], gains[rows])
            bar.update(len(gains[rows]))
    return before, gains


@native
def _forward(matrix: Any, belief: Any, scores: Any, before: Any, gains: Any) -> None:
    size = len(belief)
    logs, weights = np.empty(size), np.empty(size)
    for t in range(len(scores)):
        peak, mass = -math.inf, 0.0
        for i in range(size):
            before[t, i], logs[i] = belief[i], belief[i] + scores[t, i]
            peak = max(peak, logs[i])
        for i in range(size):
            weights[i] = math.exp(logs[i] - peak)
            mass += weights[i]
        gains[t] = peak + math.log(mass)
        for j in range(size):
            reached = 0.0
            for i in range(size):
                reached += matrix[j, i] * weights[i]
            belief[j] = math.log(reached / mass) if reached > 1e-250 else _log_dot(matrix[j], logs) - gains[t]


@inner
def _log_dot(probabilities: Any, logs: Any) -> float:
    result = -math.inf
    for i in range(len(logs)):
        if probabilities[i] > 0 and logs[i] > -math.inf:
            term = logs[i] + math.log(probabilities[i])
            result = max(result, term) + math.log1p(math.exp(-abs(result - term)))
    return result
