"""The states of a hidden Markov model: their probabilities, the likeliest path, and drawn paths.

The filter works in logarithms, so that no state is ever lost to underflow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, is_series, is_table
from dubio.core.errors import InputError, counted
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space.markov import paths
from dubio.inference.state_space.markov.forecast import MarkovForecast
from dubio.inference.state_space.recursion import allocate
from dubio.inference.state_space.series import plotted_times
from dubio.models.state_space import HiddenMarkov
from dubio.models.state_space.timeline import Timeline, on_grid, times_of
from dubio.native.jit import inlined, native
from dubio.native.markov import forward_backward, unrolling

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHUNK_WORK = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class StateProbabilities(Saveable, kind="state_probabilities"):
    """`probs` `[T, S]` is the probability of each state at each step; `log_likelihood` is that of all observations."""

    probs: Tensor
    log_likelihood: Tensor
    model: HiddenMarkov
    _y: Tensor
    _timeline: Timeline | None

    @property
    def index(self) -> Any:
        """The pandas index of these steps, or None if `y` had no evenly spaced one."""
        return self._timeline and self._timeline.labels(0, len(self.probs))

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`[n, T]`: paths given all the observations, by forward filtering and backward sampling from `seed`."""
        states = allocate(len(self.probs), checked(n, Count, "the number of draws"))
        numpy_stream(seed, "paths").random(out=states)
        paths.sample_backwards(_filter(self.model, self._y, "y")[0], _log_entering(self.model), states)
        return torch.from_numpy(states).T.long().contiguous()

    def forecast(self, steps: int) -> MarkovForecast:
        """The next `steps` states and observations."""
        return MarkovForecast.after(self.model, self.probs[-1], steps, len(self.probs), self._timeline)

    def plot(self, column: int = 0, *, axes: "Axes | None" = None) -> "Axes":
        """Draw one `column` of the observations over the states' probabilities, on new or given `axes`."""
        import matplotlib.pyplot as plt

        readings, times = self._y.reshape(len(self._y), -1), plotted_times(self._timeline, 0, len(self._y))
        if column not in range(readings.shape[1]):
            raise InputError(f"the columns are 0 to {readings.shape[1] - 1}")
        axes = axes or plt.subplots(figsize=(9, 3.5), layout="constrained")[1]
        axes.plot(times, readings[:, column], color="black", linewidth=0.7)
        edges, across = np.pad(self.probs.cumsum(1), [(0, 0), (1, 0)]).T, axes.get_xaxis_transform()
        for state in range(len(edges) - 1):
            style: dict[str, Any] = {"color": f"C{state}", "alpha": 0.3, "linewidth": 0, "label": f"state {state}"}
            axes.fill_between(times, edges[state], edges[state + 1], step="mid", transform=across, **style)
        axes.margins(x=0)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
        return axes

    def __repr__(self) -> str:
        steps, last = counted(len(self.probs), "step"), self.probs[-1].tolist()
        return f"StateProbabilities({steps}, last={last}, log_likelihood={self.log_likelihood:.6g})"


def hmm_filter(model: HiddenMarkov, y: Any) -> Any:
    """The state at each step, given the observations up to that step: the forward algorithm (Rabiner, 1989).

    Args:
        model: The `models.HiddenMarkov`.
        y: `[T]` symbols or values, or `[T, D]` for vectors. NaN is missing. A pandas index of times is respected. A
            list of sequences gives a list of results.
    """

    def filtered(sequence: Any, name: str) -> StateProbabilities:
        readings, timeline = _read(model, sequence, name)
        logs, log_likelihood = _filter(model, readings, name)
        return StateProbabilities(torch.from_numpy(logs).exp(), log_likelihood, model, readings, timeline)

    return _for_each(filtered, model, y)


def hmm_smoother(model: HiddenMarkov, y: Any) -> Any:
    """The state at each step, given all the observations: the forward-backward algorithm (Rabiner, 1989).

    Args:
        model: The `models.HiddenMarkov`.
        y: As for `hmm_filter`.
    """
    return _for_each(lambda sequence, name: smoothed(model, *_read(model, sequence, name), name), model, y)


def viterbi(model: HiddenMarkov, y: Any) -> Any:
    """`[T]`: the likeliest path of states (Viterbi, 1967). It may differ from the likeliest state at each step.

    Args:
        model: The `models.HiddenMarkov`.
        y: As for `hmm_filter`. There is a state for each of its rows, in their order, even if its index has gaps.
    """

    def decoded(sequence: Any, name: str) -> Tensor:
        sequence, rows = _with_places(sequence, name)
        scores = _log_emissions(model, _read(model, sequence, name)[0])
        origins, path = np.empty(scores.shape, np.int32), np.empty(len(scores), np.int64)
        step = paths.likeliest_path(model.initial.detach().log().numpy(), _log_entering(model), scores, origins, path)
        if step >= 0:
            raise _impossible(name, step)
        return torch.from_numpy(path[rows])

    return _for_each(decoded, model, y)


def _with_places(y: Any, name: str) -> tuple[Any, Any]:
    """`y` on the grid of its index, and the step at which each of its rows is."""
    if not (is_series(y) or is_table(y)) or times_of(y) is None:
        return y, slice(None)
    import pandas as pd

    table = on_grid(pd.DataFrame(np.column_stack([np.arange(len(y)), as_tensor(y, name)]), y.index))[0]
    return table[:, 1:], table[:, 0].argsort()[: len(y)]


def _for_each(function: Callable[[Any, str], Any], model: HiddenMarkov, y: Any) -> Any:
    if not isinstance(model, HiddenMarkov):
        raise InputError(f"the model should be a models.HiddenMarkov, not {model!r}")
    if model._is_several(y):
        return [function(sequence, f"sequence {position} of y") for position, sequence in enumerate(y)]
    return function(y, "y")


def _read(model: HiddenMarkov, y: Any, name: str) -> tuple[Tensor, Timeline | None]:
    y, _, timeline = on_grid(y)
    return model._readings(y, name).detach(), timeline


def smoothed(model: HiddenMarkov, readings: Tensor, timeline: Timeline | None, name: str) -> StateProbabilities:
    initial, matrix = (np.ascontiguousarray(each.detach()) for each in (model.initial, model.transitions))
    scores, size = np.ascontiguousarray(_log_emissions(model, readings).T), len(initial)
    probs, counts = np.empty_like(scores), np.empty((size + 1, size))
    found = forward_backward(initial, matrix, scores, np.array([len(readings)]), probs, counts, unrolling(size))
    if not math.isfinite(found):
        _filter(model, readings, name)  # which names the step
    rows = torch.from_numpy(np.ascontiguousarray(probs.T / probs.sum(0)[:, None]))
    return StateProbabilities(rows, torch.tensor(found, dtype=torch.float64), model, readings, timeline)


def _log_emissions(model: HiddenMarkov, readings: Tensor) -> np.ndarray:
    with torch.no_grad():
        return model._scores(readings).contiguous().numpy()


def _log_entering(model: HiddenMarkov) -> np.ndarray:
    return model.transitions.detach().T.log().contiguous().numpy()


def _impossible(name: str, step: int) -> InputError:
    return InputError(f"{name} is impossible at step {step}: no state that the chain can be in there emits it")


def _filter(model: HiddenMarkov, readings: Tensor, name: str) -> tuple[np.ndarray, Tensor]:
    matrix, log_emissions = model.transitions.detach().T.contiguous().numpy(), _log_emissions(model, readings)
    predicted, log_evidence = _forward_pass(matrix, model.initial.detach().log().numpy(), log_emissions)
    if not np.isfinite(log_evidence).all():
        step = int(np.argmin(np.isfinite(log_evidence)))
        if not (log_emissions[step] < math.inf).all():
            raise InputError(f"a state gives step {step} of {name} a density that is infinite or undefined")
        raise _impossible(name, step)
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


@inlined
def _log_dot(probabilities: Any, logs: Any) -> float:
    result = -math.inf
    for i in range(len(logs)):
        if probabilities[i] > 0:
            result = np.logaddexp(result, logs[i] + math.log(probabilities[i]))
    return result
