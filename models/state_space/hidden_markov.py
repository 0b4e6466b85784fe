"""The hidden Markov model."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubio.core.arrays import as_rows, as_tensor
from dubio.core.errors import InputError, listing
from dubio.core.settings import Count, checked
from dubio.models.markov_chain import MarkovChain, require_distributions


class HiddenMarkov:
    """A Markov chain over S states that is seen only through what each state emits.

    Args:
        transitions: `[S, S]`, where `[i, j]` is the probability of moving from state i to state j; or a `MarkovChain`.
        emissions: `[S, K]`, where `[i, k]` is the probability that state i emits the symbol k. For other data, a torch
            or Pyro distribution with batch shape `[S]`, such as `Normal(means, sds)`.
        initial: `[S]`, the distribution of the state at the first observation. None is uniform.
    """

    def __init__(self, *, transitions: Any, emissions: Any, initial: Any = None) -> None:
        chain = transitions if isinstance(transitions, MarkovChain) else MarkovChain(transitions)
        self.transitions, size = chain._matrix, len(chain._matrix)
        start = chain._distribution([1 / size] * size if initial is None else initial, "initial")
        self.initial = start / start.sum()
        if not isinstance(emissions, Distribution):
            emissions = as_rows(emissions, "emissions")
            require_distributions(emissions, "emissions")
            emissions = emissions / emissions.sum(1, keepdim=True)
        shape = tuple(emissions.batch_shape if isinstance(emissions, Distribution) else emissions.shape[:1])
        if shape != (size,):
            raise InputError(f"emissions holds distributions in the shape {shape}, but there are {size} states")
        self.emissions = emissions

    def _log_likelihoods(self, y: Any) -> Tensor:
        """`[T, S]`: the log probability of each observation in each state, and 0 where it is missing."""
        values, table = torch.atleast_1d(as_tensor(y, "y")), isinstance(self.emissions, Tensor)
        event = () if table else tuple(self.emissions.event_shape)
        values = values[:, 0] if not event and values.shape[1:] == (1,) else values
        if values.shape[1:] != event or not len(values):
            raise InputError(f"y has shape {tuple(values.shape)}, but it should be one or more steps of shape {event}")
        blank = values.isnan().reshape(len(values), -1)
        if partial := (blank.any(1) & ~blank.all(1)).nonzero()[:, 0].tolist():
            raise InputError(f"y is partly missing at step {listing(partial)}; a step must be whole or all NaN")
        steps = (~blank[:, 0]).nonzero()[:, 0]
        seen, result = values[steps], values.new_zeros(len(values), len(self.initial))
        if table:
            allowed = (seen == seen.round()) & (seen >= 0) & (seen < self.emissions.shape[1])
            expected = f"the symbols are 0 to {self.emissions.shape[1] - 1}"
        else:
            finite = seen.isfinite().reshape(-1, blank.shape[1]).all(1)
            allowed = self.emissions.support.check(seen[:, None]).any(1) & finite
            expected = f"{type(self.emissions).__name__} cannot emit that"
        if faulty := steps[~allowed].tolist():
            raise InputError(f"y is {values[faulty[0]].tolist()} at step {faulty[0]}, but {expected}")
        if table:
            result[steps] = self.emissions.log().T[seen.long()]
        elif len(seen):
            try:
                result[steps] = self.emissions.log_prob(seen[:, None]).detach().double()
            except ValueError as error:
                raise InputError(f"y must lie in every state's support, or pass validate_args=False: {error}") from None
        return result

    def program(self, y: Any = None, *, steps: int | None = None) -> Tensor:
        """The model as a plain Pyro program over `y`; without `y`, over as many `steps`. It returns the observations.

        The latent sites are "state_0", "state_1" and so on, marked for enumeration. The observed ones are "y_0", ...
        """
        scores = None if y is None else self._log_likelihoods(y)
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

    def __repr__(self) -> str:
        return f"HiddenMarkov({len(self.initial)} states)"
