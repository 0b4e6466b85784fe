"""Draws from a Pyro program's posterior, with their diagnostics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from dubio.core.errors import InputError, counted, listing, nearest
from dubio.core.isolation import isolated
from dubio.core.storage import Saveable
from dubio.inference.diagnostics.convergence import diagnose
from dubio.inference.programs import replay
from dubio.inference.programs.density import element_names
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites, find_sites

if TYPE_CHECKING:
    import pandas as pd

_FLAGS = ("diverging", "reached_max_treedepth")


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Saveable, kind="trace"):
    """`trace["mu"]` is that site's draws `[chains, draws, ...]`, in its own support.

    Args:
        statistics: What the method recorded, such as each draw's `energy`.
        compiled: Whether the native path ran.
        problems: The warnings again.
        seconds: The time, split into "compile" and "run". It is not saved.
    """

    _sites: dict[str, Tensor]
    _latent: tuple[str, ...]
    statistics: dict[str, Tensor]
    compiled: bool = False
    problems: tuple[str, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    _program: Program | None = None

    @classmethod
    def _of(cls, draws: dict[str, Tensor], sites: Sites, statistics: dict[str, np.ndarray]) -> "Trace":
        types = {name: torch.bool if name in _FLAGS else torch.float64 for name in statistics}
        tensors = {name: torch.tensor(value, dtype=types[name]) for name, value in statistics.items()}
        return cls(draws, tuple(name for name in draws if name not in sites.deterministic), tensors)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._sites:
            raise KeyError(f"the trace has no site {name!r}; {nearest(str(name), self._sites)}")
        return self._sites[name].clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def keys(self) -> list[str]:
        """The names of the latent sites, then of the deterministic ones."""
        return list(self._sites)

    @property
    def divergences(self) -> int:
        """How many trajectories diverged after the warm-up."""
        return int(self.statistics["diverging"].sum()) if "diverging" in self.statistics else 0

    def summary(self) -> "pd.DataFrame":
        """One row for each element of each site: its moments, a 90% interval, and how well the chains mixed."""
        import pandas as pd

        table = self._table(self.keys())
        pooled = table.reshape(-1, table.shape[-1])
        lower, upper = np.quantile(pooled, [0.05, 0.95], axis=0)
        columns = {"mean": pooled.mean(0), "sd": pooled.std(0, ddof=min(len(pooled) - 1, 1)), "5%": lower, "95%": upper}
        return pd.DataFrame(columns | diagnose(table)._asdict(), index=self._labels(self.keys()))

    def predictive(
        self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, *, seed: int = 0
    ) -> dict[str, Tensor]:
        """Simulated observations and deterministic sites `[chains, draws, ...]`, fixed by `seed`.

        The program runs on `args` and `kwargs`, or if neither is given on those that it was fitted to.
        """
        program = self._running()
        if args is not None or kwargs is not None:
            program = Program(program.function, args or (), kwargs)
        with isolated(seed):
            find_sites(program)
            sites = replay.simulate(program, self._pooled(), self._shape.numel())
        return {name: value.unflatten(0, self._shape) for name, value in sites.items() if name not in self._latent}

    def to_arviz(self) -> Any:
        """An ArviZ `InferenceData`. It has log likelihoods and the observed data unless the trace was loaded."""
        try:
            import arviz
        except ImportError as error:
            raise ImportError("to_arviz needs ArviZ; install dubio with its extra: dubio[arviz]") from error
        statistics = {name: value for name, value in self.statistics.items() if value.shape == self._shape}
        groups = {"posterior": self._sites, "sample_stats": statistics}
        if self._program is not None:
            groups["observed_data"], groups["log_likelihood"] = self._likelihoods(self._program)
        arrays = {key: {name: value.numpy().copy() for name, value in group.items()} for key, group in groups.items()}
        return arviz.from_dict(**{key: group for key, group in arrays.items() if group})

    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in super()._state().items() if key not in ("seconds", "_program")}

    @cached_property
    def _shape(self) -> torch.Size:
        return self._sites[self._latent[0]].shape[:2]

    def _table(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._sites[name][..., None].flatten(2).numpy() for name in names], -1)

    def _labels(self, names: Sequence[str]) -> list[str]:
        return [label for name in names for label in element_names(name, tuple(self._sites[name].shape[2:]))]

    def _pooled(self) -> dict[str, Tensor]:
        return {name: self._sites[name].flatten(0, 1) for name in self._latent}

    def _running(self) -> Program:
        if self._program is None:
            raise InputError("a loaded trace does not hold its program; simulate from its draws with Pyro's Predictive")
        return self._program

    def _likelihoods(self, program: Program) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        with isolated(), torch.no_grad():
            observed = (found := find_sites(program)).observed

            def pointwise(values: dict[str, Tensor]) -> dict[str, Tensor]:
                sites = replay.replay(program, values)
                return {
                    name: scale_and_mask(found.log_likelihood(name, sites[name]["fn"], value), mask=sites[name]["mask"])
                    for name, value in observed.items()
                }

            terms = replay.for_each_draw(pointwise, self._pooled(), self._shape.numel(), "log likelihoods")
        return observed, {name: value.unflatten(0, self._shape) for name, value in terms.items()}

    def __repr__(self) -> str:
        size = f"{counted(self._shape[0], 'chain')} of {counted(self._shape[1], 'draw')}"
        return f"Trace({size}, sites: {listing(self.keys())}, compiled={self.compiled})"
