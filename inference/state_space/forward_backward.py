"""The forward-backward algorithm (Rabiner, 1989), in logarithms, so that no state is ever lost to underflow."""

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

_CHUNK_WORK = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class StateProbabilities:
    """`probs` `[T, S]` is the probability of each state at each step; `log_likelihood` is that of all observations."""

    probs: Tensor
    log_likelihood: Tensor

    def __repr__(self) -> str:
        steps, last = counted(len(self.probs), "step"), self.probs[-1].tolist()
        return f"StateProbabilities({steps}, last={last}, log_likelihood={self.log_likelihood:.6g})"


def hmm_filter(model: HiddenMarkov, y: Any) -> StateProbabilities:
    """The state at each step, given the observations up to that step: the forward algorithm (Rabiner, 1989).

    Args:
        model: The `models.HiddenMarkov`.
        y: `[T]` symbols or values, or `[T, D]` for vectors. NaN is missing.
    """
    filtered, log_likelihood = _filter(model, _log_emissions(model, y))
    return StateProbabilities(torch.from_numpy(filtered).exp(), log_likelihood)


def hmm_smoother(model: HiddenMarkov, y: Any) -> StateProbabilities:
    """The state at each step, given all the observations: the forward-backward algorithm (Rabiner, 1989).

    Args:
        model: The `models.HiddenMarkov`.
        y: `[T]` symbols or values, or `[T, D]` for vectors. NaN is missing.
    """
    log_emissions = _log_emissions(model, y)
    filtered, log_likelihood = _filter(model, log_emissions)
    # The backward pass is the forward one, reversed in time and with the transitions transposed.
    reverse, _ = _forward_pass(model.transitions.numpy(), np.zeros(len(model.initial)), log_emissions[::-1].copy())
    return StateProbabilities(torch.from_numpy(filtered + reverse[::-1]).softmax(1), log_likelihood)


def _log_emissions(model: HiddenMarkov, y: Any) -> np.ndarray:
    if not isinstance(model, HiddenMarkov):
        raise InputError(f"the model should be a models.HiddenMarkov, not {model!r}")
    return model._log_likelihoods(y).numpy()


def _filter(model: HiddenMarkov, log_emissions: np.ndarray) -> tuple[np.ndarray, Tensor]:
    matrix = model.transitions.T.contiguous().numpy()
    predicted, log_evidence = _forward_pass(matrix, model.initial.log().numpy(), log_emissions)
    if not np.isfinite(log_evidence).all():
        step = np.argmin(np.isfinite(log_evidence))
        raise InputError(f"y is impossible at step {step}: no state that the chain can be in there emits it")
    return predicted + (log_emissions - log_evidence[:, None]), torch.tensor(log_evidence.sum(), dtype=torch.float64)


def _forward_pass(matrix: np.ndarray, belief: np.ndarray, log_emissions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log belief before each step's observation `[T, S]`, and the log probability of that observation `[T]`."""
    log_priors, log_evidence = np.empty_like(log_emissions), np.empty(len(log_emissions))
    length = max(1, _CHUNK_WORK // matrix.size)
    with progress("filtering", len(log_emissions)) as bar:
        for start in range(0, len(log_emissions), length):
            rows = slice(start, start + length)
            _forward(matrix, belief, log_emissions[rows], log_priors[rows], log_evidence[rows])
            bar.update(len(log_evidence[rows]))
    return log_priors, log_evidence


@native
def _forward(matrix: Any, belief: Any, log_emissions: Any, log_priors: Any, log_evidence: Any) -> None:
    size = len(belief)
    logs, weights = np.empty(size), np.empty(size)
    for t in range(len(log_emissions)):
        peak, mass = -math.inf, 0.0
        for i in range(size):
            log_priors[t, i], logs[i] = belief[i], belief[i] + log_emissions[t, i]
            peak = max(peak, logs[i])
        for i in range(size):
            weights[i] = math.exp(logs[i] - peak)
            mass += weights[i]
        log_evidence[t] = peak + math.log(mass)
        for j in range(size):
            reached = 0.0
            for i in range(size):
                reached += matrix[j, i] * weights[i]
            belief[j] = math.log(reached / mass) if reached > 1e-250 else _log_dot(matrix[j], logs) - log_evidence[t]


@inner
def _log_dot(probabilities: Any, logs: Any) -> float:
    result = -math.inf
    for i in range(len(logs)):
        if probabilities[i] > 0:
            result = np.logaddexp(result, logs[i] + math.log(probabilities[i]))
    return result
