"""The hidden Markov model."""

from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubio.control_flow import scan
from dubio.core.arrays import as_rows, as_tensor
from dubio.core.errors import InputError, listing
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.models.markov_chain import MarkovChain, require_distributions
from dubio.models.state_space import emissions as emitting
from dubio.models.state_space.marginal import Marginal, is_traced, live_tensor, may_be_sampled, running_tracer
from dubio.models.state_space.path_sum import log_path_sum
from dubio.models.state_space.timeline import Timeline, on_grid


class HiddenMarkov(Marginal, Saveable, kind="hidden_markov"):
    """A Markov chain over S states that is seen only through what each state emits.

    Inside a Pyro program, any argument may be made of sampled tensors.

    Args:
        transitions: `[S, S]`, where `[i, j]` is the probability of moving from state i to state j; or a `MarkovChain`.
        emissions: `[S, K]`, where `[i, k]` is the probability that state i emits the symbol k. For other data, a torch
            or Pyro distribution with batch shape `[S]`, such as `Normal(means, sds)`.
        initial: `[S]`, the distribution of the state at the first observation. None is uniform.
    """

    def __init__(self, *, transitions: Any, emissions: Any, initial: Any = None) -> None:
        chain = transitions
        if may_be_sampled(transitions):
            self.transitions = _live_probabilities(transitions, "transitions", 2)
            if len(set(self.transitions.shape)) > 1:
                raise InputError(f"transitions must be a square matrix, but its shape is {(*self.transitions.shape,)}")
            chain = MarkovChain(torch.eye(len(self.transitions)))
        else:
            chain = chain if isinstance(chain, MarkovChain) else MarkovChain(chain)
            self.transitions = chain._matrix
        size = len(self.transitions)
        if may_be_sampled(initial):
            self.initial = _live_probabilities(initial, "initial", 1)
            if len(self.initial) != size:
                raise InputError(f"initial has shape {tuple(self.initial.shape)}, but there are {size} states")
        else:
            start = chain._distribution([1 / size] * size if initial is None else initial, "initial")
            self.initial = start / start.sum()
        if may_be_sampled(emissions):
            emissions = _live_probabilities(emissions, "emissions", 2)
        elif not isinstance(emissions, Distribution):
            emissions = as_rows(emissions, "emissions")
            require_distributions(emissions, "emissions")
            emissions = emissions / emissions.sum(1, keepdim=True)
        shape = tuple(emissions.batch_shape if isinstance(emissions, Distribution) else emissions.shape[:1])
        if shape != (size,):
            advice = "; for vectors of independent readings, add .to_event(1)" * (len(shape) == 2 and shape[0] == size)
            raise InputError(f"emissions holds distributions in the shape {shape}, but there are {size} states{advice}")
        self.emissions = emissions

    @property
    def _reading_shape(self) -> tuple[int, ...]:
        return () if isinstance(self.emissions, Tensor) else tuple(self.emissions.event_shape)

    def _is_several(self, y: Any) -> bool:
        """Whether `y` is a list of sequences, and not one sequence that is a list of readings."""
        if not isinstance(y, list | tuple) or not y:
            return False
        event, shape = self._reading_shape, tuple(live_tensor(y[0], "y").shape)
        if not shape or (len(shape) == len(event) and event != (1,)):
            return False
        return shape != (1,) or any(live_tensor(item, "y").shape != (1,) for item in y)

    def _shaped(self, y: Any, name: str) -> Tensor:
        is_plain = type(y) is np.ndarray and y.dtype.kind in "biuf"  # thousands of short sequences should cost little
        values, event = torch.from_numpy(y.astype(float)) if is_plain else live_tensor(y, name), self._reading_shape
        given = values.shape or (1,)
        if (given[1:] != event and {given[1:], event} != {(), (1,)}) or not given[0]:
            advice = "; give several sequences as a list" * (given[2:] == event and given[0] > 0)
            raise InputError(
                f"{name} has shape {(*given,)}, but it should be one or more steps of shape {event}{advice}"
            )
        return values.reshape(-1, *event)

    def _joined(self, y: Any) -> tuple[Tensor, list[int], Timeline | None]:
        """The readings of one or several sequences end to end, their lengths, and the labels of the last."""
        names = [f"sequence {at} of y" for at in range(len(y))] if (several := self._is_several(y)) else ["y"]
        parts, _, timelines = zip(*map(on_grid, y if several else [y]), strict=True)
        shaped = list(map(self._shaped, parts, names))
        try:
            return self._readings(torch.cat(shaped)), list(map(len, shaped)), timelines[-1]
        except InputError:
            for part, name in zip(shaped, names, strict=True):
                self._readings(part, name)  # which names the sequence
            raise

    def _readings(self, y: Any, name: str = "y") -> Tensor:
        """`[T, ...]`, each of which some state can emit, or is missing."""
        values, event, fn = self._shaped(y, name), self._reading_shape, self.emissions
        if running_tracer():  # the program's first run has checked them
            return values
        blank = values.isnan().reshape(len(values), -1)
        if isinstance(fn, Tensor):
            allowed = (values == values.round()) & (values >= 0) & (values < fn.shape[1])
            expected = f"the symbols are 0 to {fn.shape[1] - 1}"
        else:
            if event and not emitting.has_marginals(fn) and (partial := blank.any(1) & ~blank.all(1)).any():
                steps = listing(partial.nonzero()[:, 0].tolist())
                raise InputError(f"{name} is partly missing at step {steps}; a step must be whole or all NaN")
            allowed = emitting.can_emit(fn, values.detach())
            expected = f"{type(getattr(fn, 'base_dist', fn) if event else fn).__name__} cannot emit that"
        if not allowed.all() and (faulty := (~allowed & ~blank.all(1)).nonzero()[:1, 0].tolist()):
            raise InputError(f"{name} is {values[faulty[0]].tolist()} at step {faulty[0]}, but {expected}")
        return values

    def _scores(self, readings: Tensor) -> Tensor:
        """`[T, S]`: the log probability of each observation in each state, and 0 where it is missing."""
        if not isinstance(table := self.emissions, Tensor):
            return emitting.log_densities(emitting.lenient(table), readings[:, None]).double()
        logs = table.where(table > 0, 1.0).log().where(table > 0, -torch.inf)  # with no NaN in its gradient
        logs = logs.where((table >= 0).all(), -torch.inf)  # as a sampler may propose
        return torch.cat([logs.T, logs.new_zeros(1, len(logs))])[readings.nan_to_num(table.shape[1]).long()]

    def _log_prob(self, y: Tensor, controls: Any) -> Tensor:
        require_no_controls(controls)
        return log_path_sum(self.initial, self.transitions, self._scores(self._readings(y)), [len(y)])

    def log_prob(self, y: Any, controls: Any = None) -> Tensor:
        """The log probability of `y`, or of a list of sequences. NaN is missing, and there can be no `controls`.

        It is differentiable in the parameters.
        """
        require_no_controls(controls)
        readings, lengths, _ = self._joined(y)
        return log_path_sum(self.initial, self.transitions, self._scores(readings), lengths)

    def observe(self, name: str, y: Any, controls: Any = None) -> Tensor:
        """Make `y` the observed site `name` of the running Pyro program. There can be no `controls`.

        A list of sequences becomes one site, which holds them end to end.
        """
        if not self._is_several(y):
            return super().observe(name, y, controls)
        readings, lengths, _ = self._joined(y)
        return EndToEnd(self, lengths).observe(name, readings, controls)

    def _simulate(self, steps: int, controls: Any) -> Tensor:
        require_no_controls(controls)
        uniforms = torch.rand(steps, dtype=torch.float64)
        rows = torch.cat([self.transitions, self.initial[None]]).cumsum(1)
        following = torch.searchsorted(rows / rows[:, -1:], uniforms.repeat(len(rows), 1), right=True).T
        if running_tracer():
            states = scan(lambda state, row: (row[state],) * 2, torch.tensor(len(self.initial)), following)[1]
        else:
            path = accumulate(following.tolist(), lambda state, row: row[state], initial=len(self.initial))
            states = torch.tensor(list(path)[1:])
        return self._emit(states)

    def _emit(self, states: Tensor) -> Tensor:
        """A reading for each of the `states` `[N]`, from torch's global generator."""
        if isinstance(self.emissions, Tensor):
            sums = self.emissions.cumsum(1)
            uniforms = torch.rand(len(states), dtype=torch.float64).repeat(len(sums), 1)
            options = torch.searchsorted(sums / sums[:, -1:], uniforms, right=True).T
        else:
            options = emitting.lenient(self.emissions).sample(states.shape)
        return options[torch.arange(len(states)), states].double()

    def program(self, y: Any = None, *, steps: int | None = None) -> Tensor:
        """The model as a plain Pyro program over `y`; without `y`, over as many `steps`. It returns the observations.

        The latent sites are "state_0", "state_1" and so on, marked for enumeration. The observed ones are "y_0", ...
        """
        scores = None if y is None else self._scores(self._readings(y))
        steps = checked(steps, Count, "without y, steps") if scores is None else len(scores)
        probs, emitted = self.initial, []
        for step in pyro.markov(range(steps)):
            state = pyro.sample(f"state_{step}", dist.Categorical(probs), infer={"enumerate": "parallel"})
            probs = self.transitions[state]
            if scores is not None:
                pyro.factor(f"y_{step}", scores[step][state])
            elif isinstance(self.emissions, Tensor):
                emitted.append(pyro.sample(f"y_{step}", dist.Categorical(self.emissions[state])))
            else:
                emitted.append(pyro.deterministic(f"y_{step}", self.emissions.sample()[state]))
        return torch.stack(emitted) if scores is None else as_tensor(y, "y")

    def _state(self) -> dict[str, Any]:
        emissions = self.emissions if isinstance(self.emissions, Tensor) else emitting.packed(self.emissions)
        return {"transitions": self.transitions, "emissions": emissions, "initial": self.initial}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Self:
        if isinstance(state["emissions"], dict):
            state = state | {"emissions": emitting.unpacked(state["emissions"])}
        vars(model := cls(**state)).update(state)  # normalising again could change the last digits
        return model

    def __repr__(self) -> str:
        return f"HiddenMarkov({len(self.initial)} states)"


class EndToEnd(Marginal):
    """Independent sequences of one model, as one series."""

    def __init__(self, model: HiddenMarkov, lengths: list[int]) -> None:
        self.model, self.lengths = model, lengths

    @property
    def _reading_shape(self) -> tuple[int, ...]:
        return self.model._reading_shape

    def _log_prob(self, y: Tensor, controls: Any) -> Tensor:
        require_no_controls(controls)
        return log_path_sum(self.model.initial, self.model.transitions, self.model._scores(y), self.lengths)

    def _simulate(self, steps: int, controls: Any) -> Tensor:
        return torch.cat([self.model._simulate(length, controls) for length in self.lengths])

    def __repr__(self) -> str:
        return f"{self.model!r} on {len(self.lengths)} sequences"


def require_no_controls(controls: Any) -> None:
    if controls is not None:
        raise InputError("a HiddenMarkov takes no controls; to give it several sequences, put them in one list")


def _live_probabilities(values: Any, name: str, axes: int) -> Tensor:
    """Where a sampler makes one negative the density is zero, but rows that do not sum to 1 are a mistake."""
    if (probs := live_tensor(values, name)).ndim != axes:
        raise InputError(f"{name} must be a {('vector', 'matrix')[axes - 1]}, but its shape is {tuple(probs.shape)}")
    if not is_traced(probs) and probs.isfinite().all() and ((probs.sum(-1) - 1).abs() > 1e-6).any():
        require_distributions(torch.atleast_2d(probs.detach()), name)
    return probs
