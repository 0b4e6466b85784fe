"""The base of a user's own Markov chain method."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.inference.programs.log_density import Evaluator
from dubio.inference.programs.target import Target
from dubio.inference.samplers.chains import Chain, FullBatchSampler, WarmChain
from dubio.inference.samplers.starts import Start


@dataclass(frozen=True, kw_only=True)
class Sampler(FullBatchSampler):
    """The base of a Markov chain method of your own. Subclass it as a frozen dataclass, and define `chain`.

    It then works wherever `NUTS` does, on the compiled density, and its chains get the same checks.
    """

    @abstractmethod
    def chain(self, density: Any, start: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield one state `[density.size]` after another. The first `warmup` are dropped, and `draws` are kept.

        Args:
            density: `density(z)` gives the log density and its gradient at an unconstrained point, as float64 tensors.
            start: A point at which both are finite.
            generator: This chain's random numbers.
        """

    def _user_code(self) -> object:
        return self.chain

    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        return WarmChain(None, partial(self._chain, target, start.point, rng))

    def _chain(self, target: Target, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray) -> Chain:
        name, wanted = f"{type(self).__name__}.chain", self.warmup + self.draws
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        points, states = [], self.chain(Evaluator(target), torch.tensor(start), generator)
        for state in islice(() if states is None else states, wanted):
            points.append(point := torch.as_tensor(state).detach().double().numpy().copy())
            if point.shape != start.shape or not np.isfinite(point).all():
                raise InputError(f"{name} should yield {len(start)} finite numbers at a time, not {state!r:.80}")
            counter[0] = len(points) * self.draws // wanted
        if len(points) < wanted:
            raise InputError(f"{name} yielded {len(points)} states, but warmup + draws is {wanted}")
        return Chain(np.stack(points[self.warmup :]), {})
