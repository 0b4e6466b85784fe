"""`maximum_likelihood` for a hidden Markov model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from dubio.core.errors import InputError, counted, listing, nearest, warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.inference.state_space.fits import StateSpaceFit, fitter, future_draws
from dubio.inference.state_space.markov.baum_welch import BaumWelch, Optimum, Point
from dubio.inference.state_space.markov.families import BY_MEAN, ByMean, Family, Symbols, as_rows
from dubio.inference.state_space.markov.forecast import MarkovForecast
from dubio.inference.state_space.markov.gaussians import Diagonal, Full
from dubio.inference.state_space.markov.mixtures import Mixture
from dubio.inference.state_space.markov.newton import General, learnable
from dubio.inference.state_space.markov.restarts import UNUSED, Search
from dubio.inference.state_space.markov.states import hmm_filter, smoothed
from dubio.inference.state_space.markov.tied import fit_function
from dubio.models.state_space import HiddenMarkov
from dubio.models.state_space.emissions import lenient, rebuilt
from dubio.models.state_space.hidden_markov import EndToEnd, require_no_controls
from dubio.models.state_space.timeline import Timeline

_STARTS = 3  # for a function
_PARTS = ("initial", "transitions", "emissions")
_STILL_RISING = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class HiddenMarkovFit(StateSpaceFit, kind="hidden_markov_fit"):
    """The fitted `model`, the learned `parameters` by name, and the `log_likelihood` that they reach."""

    _last: Tensor  # the last sequence
    _timeline: Timeline | None

    def forecast(self, steps: int) -> MarkovForecast:
        """The next `steps` of the sequence, or of the last if there were several."""
        return smoothed(self.model, self._last, self._timeline, "y").forecast(steps)

    def __repr__(self) -> str:
        return f"HiddenMarkovFit({self.model!r}, log_likelihood={self.log_likelihood:.8g})"


@fitter.register(HiddenMarkov)
def _fit(
    first: HiddenMarkov, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: Any, seed: int
) -> Any:
    require_no_controls(controls)
    (readings, lengths, timeline), rng = first._joined(y), numpy_stream(seed, "starts")
    readings = readings.detach()
    if not (count := int((~np.isnan(readings.numpy())).sum())):
        raise InputError("every reading in y is missing")
    if build is not None:
        model, parameters, value = fit_function(build, learn, bounds, readings, lengths, starts or _STARTS, rng)
    else:
        parts, names = _learned(first, learn, bounds)
        family = _family(first.emissions, np.ascontiguousarray(readings.reshape(len(readings), -1).T), names)
        size, learns = len(first.initial), names is None or bool(names)
        free = np.array([["transitions" in parts]] * size + [["initial" in parts]], float)
        start = np.sqrt(as_rows(torch.cat([first.transitions, first.initial[None]]))), family.start
        with progress("fitting by EM", None) as bar, np.errstate(all="ignore"):
            found = Search(BaumWelch(family, np.cumsum(lengths), free), start, rng, bar).best(starts)
        if not math.isfinite(value := found.log_likelihood):
            hmm_filter(first, y)  # which names the step
            raise InputError("y has no finite likelihood under the starting values; try others")
        order = _order(found, start, family) if len(parts) == 3 and names is None else np.arange(size)
        model, value = _model(found.point, family, order), value + family.constant()
        _warn_of_faults(found, family, order, count, learns)
        parameters = {name: getattr(model, name) for name in _PARTS[:2] if name in parts}
        emitting = {"emissions": model.emissions} if isinstance(model.emissions, Tensor) else {}
        if learns:
            emitting = emitting or learnable(model.emissions)
            parameters |= {name: array for name, array in emitting.items() if names is None or name in names}
    return HiddenMarkovFit(
        model, parameters, torch.tensor(value, dtype=torch.float64), readings[-lengths[-1] :], timeline
    )


@future_draws.register(HiddenMarkov)
def _future(
    model: HiddenMarkov, y: Tensor, controls: Any, steps: int, future_controls: Any, n: int, seed: int
) -> Tensor:
    require_no_controls(future_controls)
    return smoothed(model, model._readings(y).detach(), None, "y").forecast(steps).draw(n, seed)


@future_draws.register(EndToEnd)
def _future_of_last(joined: EndToEnd, y: Tensor, *others: Any, **named: Any) -> Tensor:
    return _future(joined.model, y[-joined.lengths[-1] :], *others, **named)


def _learned(model: HiddenMarkov, learn: Any, bounds: Any) -> tuple[set[str], Collection[str] | None]:
    """The parts to learn, and the names of the emissions' parameters among them. None is all of those."""
    if bounds is not None or isinstance(learn, Mapping):
        raise InputError("starting values and bounds go with a function that builds the model; give learn= as names")
    wanted = set(_PARTS if learn is None else [learn] if isinstance(learn, str) else learn)
    names = wanted - set(_PARTS)
    known = learnable(model.emissions) if names and not isinstance(model.emissions, Tensor) else {}
    for name in names - known.keys():
        raise InputError(f"{name!r} cannot be learned; {nearest(str(name), (*_PARTS, *known))}")
    if not wanted:
        raise InputError(f"there is nothing to learn: name one of {listing(_PARTS)} in learn=")
    if "emissions" in wanted or (names and names == known.keys()):
        return (wanted - names) | {"emissions"}, None
    return wanted - names, names


def _family(given: Any, y: np.ndarray, names: Collection[str] | None) -> Family:
    if isinstance(given, Tensor):
        return Symbols(given, y, learns=names is None)
    given = lenient(given)
    base = given.base_dist if _is(given, distributions.Independent) else given
    if names is not None:
        return General(given, y, names)
    if _is(given, distributions.Categorical):
        return Symbols(given, y)
    if _is(base, distributions.Normal):
        return Diagonal(given, base, y)
    if _is(given, distributions.MultivariateNormal):
        return Full(given, y)
    if any(_is(base, cls) for cls in BY_MEAN):
        return ByMean(given, base, y)
    if _is(given, distributions.MixtureSameFamily):
        components = rebuilt(given.component_distribution, lambda _, __, value: value.flatten(0, 1))
        return Mixture(given, _family(components, y, None))
    if not (names := learnable(given)):
        raise InputError(
            f"{type(given).__name__} has no parameter that can be learned (one in arg_constraints that is no end of "
            "its support); give a function that "
            'builds the model, or pass learn=["initial", "transitions"]'
        )
    return General(given, y, names)


def _is(fn: Any, cls: type) -> bool:
    """A user's subclass may have another density."""
    return (
        isinstance(fn, cls)
        and type(fn).__name__ == cls.__name__
        and type(fn).__module__.startswith(("torch.", "pyro."))
    )


def _order(found: Optimum, start: Point, family: Family) -> np.ndarray:
    """A restart numbers its states anyhow. Each gets the number of the user's state that is most like it."""
    from scipy.optimize import linear_sum_assignment

    same = np.arange(len(start[1]))
    if found.is_first:
        return same
    given, fitted = (family.positions(values) for values in (start[1], found.point[1]))
    given, fitted = ((each - each.mean(0)) / (each.std(0) + 1e-300) for each in (given, fitted))
    order = linear_sum_assignment(np.nan_to_num(given @ fitted.T, posinf=0, neginf=0), maximize=True)[1]
    zeros, fixed = start[0] == 0, family.structure()
    keeps_zeros = (zeros[np.ix_(np.append(order, -1), order)] == zeros).all() and (fixed[order] == fixed).all()
    return order if keeps_zeros else same


def _model(point: Point, family: Family, order: np.ndarray) -> HiddenMarkov:
    chain = point[0][np.ix_(np.append(order, -1), order)] ** 2
    return HiddenMarkov(transitions=chain[:-1], initial=chain[-1], emissions=family.emissions(point[1][order]))


def _warn_of_faults(found: Optimum, family: Family, order: np.ndarray, readings: int, learns: bool) -> None:
    values, visits = found.point[1][order], found.visits[order]
    if len(unused := np.flatnonzero(visits < UNUSED)):
        warn(
            f"the fit never uses state {listing(unused.tolist())}, whose parameters therefore mean nothing; try fewer "
            "states, other starting values or more starts="
        )
    if learns and len(collapsed := np.flatnonzero(family.collapsed(values) & (visits >= UNUSED))):
        few = counted(round(visits[collapsed].sum()), "reading")
        warn(
            f"state {listing(collapsed.tolist())} has collapsed onto {few} with no spread, so the likelihood has no "
            "maximum and means nothing; look for an outlier, a repeated value or a column that others determine, or "
            "try fewer states"
        )
    elif found.gain > _STILL_RISING:
        warn("the likelihood was still rising when the search stopped; fit again from fit.model, or try fewer states")
    elif learns and len(values) > 1 and not len(unused) and np.allclose(values, values[0], 1e-7, 1e-9):
        warn("all the states emit alike, since EM cannot part states that start alike; start them apart")
    elif learns and readings < values.size:
        warn(f"the emissions have {values.size} parameters, but y has only {counted(readings, 'reading')}")
