"""Draws from a Pyro program's posterior, with their diagnostics."""

import html
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted, listing, nearest
from dubio.core.isolation import isolated
from dubio.core.randomness import thinned
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference.diagnostics.convergence import diagnose
from dubio.inference.programs.guides.families import HIDDEN
from dubio.inference.programs.layout import Values
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.workflow.export import exported
from dubio.inference.programs.workflow.fit import Fit
from dubio.inference.programs.workflow.forecasts import forecasted
from dubio.inference.programs.workflow.labels import Labels
from dubio.inference.programs.workflow.loo import MIN_DRAWS, Loo
from dubio.inference.programs.workflow.pointwise import pointwise, warn_of_whole_terms
from dubio.inference.programs.workflow.predictive import predicted

if TYPE_CHECKING:
    import pandas as pd

_FLAGS = ("diverging", "reached_max_treedepth")
_SHOWN_ROWS = 40  # in a notebook
_LISTED_UP_TO = 1000  # values of the program's own parameters


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Saveable, kind="trace"):
    """`trace["mu"]` is that site's draws `[chains, draws, ...]`, in its own support.

    Args:
        statistics: What the method recorded, such as each draw's `energy`.
        compiled: Whether the native path ran.
        problems: The warnings again.
        seconds: The time, split into "compile" and "run". It is not saved.
    """

    _sites: Mapping[str, Tensor]
    _latent: tuple[str, ...]
    statistics: Values
    compiled: bool = False
    problems: tuple[str, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    _fit: Fit = field(default_factory=Fit)
    _labels: Labels = field(default_factory=Labels)
    _size: tuple[int, ...] = ()  # chains and draws, where there may be no site to tell them
    _learned: tuple[str, ...] = ()  # the program's parameters, which read as constant sites

    @classmethod
    def _of(cls, draws: Mapping[str, Tensor], sites: Sites, statistics: dict[str, np.ndarray]) -> "Trace":
        types = {name: torch.bool if name in _FLAGS else torch.float64 for name in statistics}
        tensors = {name: torch.tensor(value, dtype=types[name]) for name, value in statistics.items()}
        return cls(draws, tuple(name for name in draws if name not in sites.deterministic), tensors)

    def __getitem__(self, name: str) -> Tensor:
        return self._draws_of(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """The names of the latent sites, the deterministic ones, and the program's learned parameters if few."""
        are_few = sum(self._fit.parameters[name].numel() for name in self._learned) <= _LISTED_UP_TO
        return [*self._sites, *(self._learned if are_few else ())]

    @property
    def divergences(self) -> int:
        """How many trajectories diverged after the warm-up."""
        return int(self.statistics["diverging"].sum()) if "diverging" in self.statistics else 0

    @property
    def params(self) -> dict[str, Tensor]:
        """Every `pyro.param` and module weight of the program and its guide, as learned, under Pyro's name for it."""
        return {name: value.clone() for name, value in self._fit.parameters.items() if not name.startswith(HIDDEN)}

    @cached_property
    def guide(self) -> Callable[..., Any] | None:
        """The trained guide, or None. Call it with the program's arguments, old or new, for one draw of its sites."""
        return self._fit.trained_guide()

    def summary(self, sites: Sequence[str] | None = None) -> "pd.DataFrame":
        """One row for each element of these `sites`, or of all: moments, a 90% interval, and how chains mixed."""
        return self._summary(self.keys() if sites is None else [sites] if isinstance(sites, str) else list(sites))

    def predictive(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        resample: Collection[str] = (),
        draws: int | None = None,
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """Simulated observations, deterministic sites and newly drawn latent ones, `[chains, draws, ...]`.

        On new arguments, your own guide draws the latent sites that belong to rows, if it can.

        Args:
            args: New positional arguments. Those that are not replaced keep their fitted values, but for optional
                data, such as `y=None`, when other data are new.
            kwargs: New keyword arguments, likewise.
            resample: Latent sites to draw afresh given the others, at their new size: for new groups or new rows.
            draws: How many draws to make in all, evenly spaced through the trace. They come as one chain.
            seed: Fixes them.
        """
        total = self._shape.numel()
        count = total if draws is None else checked(draws, Count, "draws")
        chosen = (
            slice(None) if draws is None else thinned(total, count) if count <= total else torch.arange(count) % total
        )
        held = {name: values[chosen] for name, values in self._pooled().items()}
        with isolated(seed):
            found = predicted(self._fit, held, count, args, kwargs, resample)
        return {name: value.unflatten(0, self._shape if draws is None else (1, count)) for name, value in found.items()}

    def forecast(
        self, steps: int, controls: Any = None, *, site: str | None = None, draws: int = 200, seed: int = 0
    ) -> Any:
        """The future of a series that a state-space model observes, with the uncertainty of its parameters.

        The result has `mean`, `variance`, `quantile`, `interval`, `index` and `plot`.

        Args:
            steps: How many.
            controls: `[steps, U]`, if the model has controls or regressors.
            site: The series' name, if the program observes several.
            draws: At most how many draws to average over, evenly spaced through the trace.
            seed: Fixes the simulated paths of a model whose forecast is not Gaussian.
        """
        chosen = thinned(self._shape.numel(), checked(draws, Count, "draws"))
        held = {name: values[chosen] for name, values in self._pooled().items()}
        with isolated(seed):
            return forecasted(self._fit, held, len(chosen), checked(steps, Count, "steps"), controls, site, seed)

    def loo(self, sites: Sequence[str] | None = None) -> Loo:
        """Leave-one-out cross-validation over the unmasked observations of these `sites` and factors, or of all."""
        if (total := self._shape.numel()) < MIN_DRAWS:
            raise InputError(f"leave-one-out needs at least {MIN_DRAWS} posterior draws, and this trace has {total}")
        with isolated():
            program, found = self._fit.program()
            groups = pointwise(program, found, self._pooled(), total, self._fit)
        names = list(groups) if sites is None else [sites] if isinstance(sites, str) else sites
        for name in set(names) - groups.keys():
            raise InputError(f"there are no observations named {name!r}; {nearest(str(name), groups)}")
        warn_of_whole_terms(groups := {name: groups[name] for name in names}, found)
        moving = [name for name in self._latent if name not in self._fit.summed_out]
        ess = (
            diagnose(self._table(moving, _SHOWN_ROWS)).ess_bulk if moving and self._shape[0] > 1 else np.array([total])
        )
        return Loo.of(groups, self._labels, float(np.nan_to_num(ess, nan=total).mean()) / total)

    def to_arviz(self, *, seed: int = 0) -> Any:
        """ArviZ's `InferenceData`, or from its version 1 its `DataTree`, with the plates as named dimensions.

        If it has its program, that includes the prior, both predictives (fixed by `seed`), the observed data and the
        log likelihood.
        """
        statistics = {name: value for name, value in self.statistics.items() if value.shape == self._shape}
        posterior = {name: self._draws_of(name) for name in self.keys()}
        with isolated(seed):
            return exported(self._fit, self._labels, self._shape, posterior, statistics, self._pooled())

    def _with_code(self, function: Callable[..., Any], guide: Any) -> "Trace":
        # Before files held parameters, those that were learned were stored as sites.
        fit = (
            replace(self._fit, parameters=self._fit.parameters or self._first_draw())
            if self._fit.arguments is None
            else self._fit
        )
        return replace(self, _fit=fit.with_code(function, guide, self._first_draw()))

    def _state(self) -> dict[str, Any]:
        state = super()._state() | {"_sites": dict(self._sites), "_fit": self._fit.sealed(self._first_draw())}
        return {key: value for key, value in state.items() if key != "seconds"}

    @cached_property
    def _shape(self) -> torch.Size:
        return torch.Size(self._size or self._sites[self._latent[0]].shape[:2])

    def _draws_of(self, name: str) -> Tensor:
        if name in self._sites:
            return self._sites[name]
        if name not in self._learned:
            raise KeyError(f"the trace has no site {name!r}; {nearest(str(name), self.keys())}")
        return self._fit.parameters[name].expand(*self._shape, *self._fit.parameters[name].shape)

    def _table(self, names: Sequence[str], most: int | None = None) -> np.ndarray:
        """`[chains, draws, elements]`, of the first `most`."""
        parts = [self._draws_of(name)[..., None].flatten(2)[..., :most].numpy() for name in names[:most]]
        return np.concatenate([np.zeros((*self._shape, 0)), *parts], -1)[..., :most]

    def _element_names(self, names: Sequence[str]) -> list[str]:
        return [label for name in names for label in self._labels.elements(name, self._draws_of(name).shape[2:])]

    def _summary(self, names: Sequence[str], most: int | None = None) -> "pd.DataFrame":
        import pandas as pd

        for name in set(names) - {*self._sites, *self._learned}:
            raise InputError(f"the trace has no site {name!r}; {nearest(str(name), self.keys())}")
        table = self._table(names, most)
        pooled = table.reshape(self._shape.numel(), -1)
        lower, upper = np.quantile(pooled, [0.05, 0.95], axis=0)
        columns = {"mean": pooled.mean(0), "sd": pooled.std(0, ddof=min(len(pooled) - 1, 1)), "5%": lower, "95%": upper}
        return pd.DataFrame(columns | diagnose(table)._asdict(), index=self._element_names(names)[:most])

    def _pooled(self) -> Values:
        return {name: self._sites[name].flatten(0, 1) for name in self._latent}

    def _first_draw(self) -> Values:
        return {name: self._sites[name][0, 0] for name in self._latent}

    def __repr__(self) -> str:
        size = f"{counted(self._shape[0], 'chain')} of {counted(self._shape[1], 'draw')}"
        return f"Trace({size}, sites: {listing(self.keys())}, compiled={self.compiled})"

    def _repr_html_(self) -> str:
        rest = sum(self._draws_of(name)[0, 0].numel() for name in self.keys()) - _SHOWN_ROWS
        lines = [repr(self), *(f"Warning: {problem}." for problem in self.problems)]
        table = self._summary(self.keys(), _SHOWN_ROWS).to_html(float_format="{:.4g}".format)
        more = f"<p>summary() has {counted(rest, 'more row')}.</p>" * (rest > 0)
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines) + table + more
