"""A trace as ArviZ holds it: an `InferenceData` before its version 1, and a `DataTree` from then on."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dubio.core.errors import ConvergenceWarning
from dubio.core.progress import note
from dubio.inference.programs.layout import Values
from dubio.inference.programs.workflow.fit import Fit
from dubio.inference.programs.workflow.labels import Labels
from dubio.inference.programs.workflow.loo import from_groups, quiet_arviz
from dubio.inference.programs.workflow.pointwise import Observations, pointwise, warn_of_whole_terms
from dubio.inference.programs.workflow.predictive import simulated

_PRIOR_DRAWS = 500
ALL = "observations"  # the name of all rows together, and of their axis with "_row" after it


def exported(fit: Fit, labels: Labels, shape: torch.Size, posterior: Values, statistics: Values, draws: Values) -> Any:
    """`draws` are the latent sites', pooled. Call it inside `isolated`."""
    export = _Export(labels, shape)
    export.add("posterior", posterior)
    export.add("sample_stats", statistics)
    if fit.function is None:
        return export.finished()
    program, sites = fit.program()
    found = {}
    if sites.observed or sites.factors:
        found = pointwise(program, sites, draws, shape.numel(), fit)
        warn_of_whole_terms(found, sites)
        export.add_likelihoods(found, sites.observed, sites.counts)
    data = {name: group.value.shape for name, group in found.items() if group.value is not None}
    try:
        drawn = simulated(program, sites, draws, shape.numel(), compile=fit.compile, wanted=data)
        export.add("posterior_predictive", _shaped(drawn, shape, data), 2, sites.counts)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # vague priors overflow
            drawn = simulated(
                program, sites, {}, _PRIOR_DRAWS, compile=fit.compile, is_prior=True, wanted=[*data, *posterior]
            )
        export.add("prior", {name: drawn[name][None] for name in posterior if name in drawn})
        export.add("prior_predictive", _shaped(drawn, (1, _PRIOR_DRAWS), data), 2, sites.counts)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        missing = "prior" if "posterior_predictive" in export.groups else "prior and no predictive"
        note(f"the export has no {missing}, because the program cannot be drawn from ({error!r:.120})")
    return export.finished()


def _shaped(drawn: Values, leading: Sequence[int], shapes: Mapping[str, Sequence[int]]) -> Values:
    return {name: drawn[name].reshape(*leading, *shape) for name, shape in shapes.items()}


class _Export:
    """Gathers the groups. Rows that a mask hides are left out of them all, so that they stay aligned."""

    def __init__(self, labels: Labels, shape: torch.Size) -> None:
        self.labels, self.shape = labels, shape
        self.groups: dict[str, dict[str, np.ndarray]] = {}
        self._dims: dict[str, list[str]] = {}
        self._coords: dict[str, Any] = {}
        self._shown: Values = {}
        self._together: dict[str, np.ndarray] = {}

    def add(self, group: str, values: Values, leading: int = 2, whole: Collection[str] = ()) -> None:
        """The `whole` sites become integers, for which ArviZ draws histograms."""
        for name, value in values.items():
            if name in self._shown:
                value = value[:, :, self._shown[name]] if leading else value[self._shown[name]]
            elif name not in self._dims:
                self._name_axes(name, value.ndim - leading)
            is_whole = name in whole and bool((value == value.round()).all())
            self.groups.setdefault(group, {})[name] = (value.long() if is_whole else value).numpy().copy()

    def add_likelihoods(
        self, found: Mapping[str, Observations], observed: Collection[str], whole: Collection[str]
    ) -> None:
        """`arviz.loo` reads one variable. With several observed sites each has its own, beside one of all rows."""
        data, tables = {}, {}
        for name, group in found.items():
            rank = group.counted.ndim
            if group.value is not None:
                data[name] = group.value
                self._name_axes(name, group.value.ndim)
            if not group.unmasked.all() and name in observed:
                self._shown[name] = group.unmasked
                self._dims[name] = [f"{name}_row", *self._dims.get(name, [])[rank:]]
                self._coords[f"{name}_row"] = self.labels.rows(name, group.unmasked)
            tables[name] = group.log_likelihood.unflatten(0, self.shape)
        self.add("observed_data", data, 0, whole)
        plain = [name for name, group in found.items() if name in observed and group.counted.equal(group.unmasked)]
        if len(observed) > 1 or list(found) == plain:
            self.add("log_likelihood", {name: tables[name] for name in plain})
        if list(found) != plain or len(plain) > 1:
            counted = {name: group.counted for name, group in found.items()}
            rows = [tables[name].reshape(*self.shape, -1)[..., kept.flatten()] for name, kept in counted.items()]
            self._coords[f"{ALL}_row"] = [row for site in counted.items() for row in self.labels.rows(*site)]
            self._together[next(iter(observed)) if len(observed) == 1 else ALL] = torch.cat(rows, 2).numpy()

    def finished(self) -> Any:
        with quiet_arviz() as arviz:
            coords = {self._axis(plate): list(labels) for plate, labels in self.labels.coords.items()} | self._coords
            groups = dict(self.groups)
            likelihoods = groups.pop("log_likelihood", {})
            data = from_groups(arviz, groups, coords=coords, dims=self._dims)
            # A log likelihood lacks its site's event axes, and may hold other rows.
            dims = {name: self._dims[name][: table.ndim - 2] for name, table in likelihoods.items()}
            dims, likelihoods = dims | {name: [f"{ALL}_row"] for name in self._together}, likelihoods | self._together
            if likelihoods:
                scored = from_groups(arviz, {"log_likelihood": likelihoods}, coords=coords, dims=dims)
                data["log_likelihood"] = scored["log_likelihood"]
        return data

    def _name_axes(self, name: str, rank: int) -> None:
        plates = self.labels.plates(name, rank)
        self._dims[name] = [self._axis(plate) if plate else f"{name}_dim_{axis}" for axis, plate in enumerate(plates)]

    def _axis(self, plate: str) -> str:
        """xarray would take a site for the labels of an axis of its name."""
        return f"{plate}_plate" if plate in self.labels.axes or plate in ("chain", "draw") else plate
