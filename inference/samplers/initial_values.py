"""A sampler's `init`: values of some latent sites, as a setting and as an unconstrained point."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import pyro
import torch
from pydantic import BeforeValidator
from pyro.poutine.messenger import Messenger
from torch.distributions.transforms import identity_transform

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, listing, nearest
from dubio.core.progress import note
from dubio.inference.programs.density import Density
from dubio.inference.programs.random_start import random_start
from dubio.inference.programs.sites import Message, transform_of
from dubio.inference.programs.supports import innermost, support_of
from dubio.inference.programs.target import Target


def _as_setting(init: Any) -> Any:
    """Numbers and nested tuples of them, which configs and saved files hold and give back as they were."""

    def nested(value: Any) -> Any:
        return tuple(map(nested, value)) if isinstance(value, list) else value

    if not isinstance(init, Mapping):
        if init is None or (isinstance(init, str) and init == "random"):
            return init
        raise ValueError('it should be a dictionary from site names to values, or "random"')
    values = {name: as_tensor(value, f"the value of {name!r}") for name, value in init.items()}
    if faulty := [repr(name) for name, value in values.items() if not value.isfinite().all()]:
        raise ValueError(f"the value of {listing(faulty)} is not finite")
    return {name: nested(value.tolist()) for name, value in values.items()}


Init = Annotated[dict[str, Any] | Literal["random"] | None, BeforeValidator(_as_setting)]


def start_at(init: dict[str, Any], target: Target, rng: np.random.Generator) -> np.ndarray:
    """A point with a finite density at which those sites have those values. The other sites are random."""
    density, values = target.density, _broadcast(init, target.density)
    faults: list[str] = []
    is_whole = values.keys() == density.shapes.keys()

    def draw(radius: float) -> np.ndarray:
        point = rng.uniform(-radius, radius, target.size)
        if density.raw:
            density.draw_raw(point)
        with torch.no_grad(), pyro.validation_enabled(False), _Place(density, values, point, faults):
            density.program()
        return point

    # A bound may depend on a site that is random, so a value outside its support is tried with other draws.
    point, found = (draw(1.0), True) if is_whole else random_start(partial(_if_placed, target), draw)
    if found and np.isfinite(_if_placed(target, point)).all():
        return point
    raise InputError(
        faults[-1]
        if np.isnan(point).any()
        else f"the program has no finite density and gradient at init's values of {listing(list(map(repr, values)))}"
    )


def _if_placed(target: Target, point: np.ndarray) -> np.ndarray:
    return target(point) if np.isfinite(point).all() else np.full(1, np.nan)


def _broadcast(init: dict[str, Any], density: Density) -> dict[str, torch.Tensor]:
    values = {}
    for name, given in init.items():
        if name in density.summed_out:
            note(f"init's value of {name!r} is not used, because that discrete site is summed out")
            continue
        if name not in density.shapes:
            sites = density.sites
            kind = "observed" if name in sites.observed else "deterministic" if name in sites.deterministic else None
            hint = f"it is {kind}; choose from {listing(list(density.shapes))}" if kind else nearest(name, sites.latent)
            raise InputError(f"init has a value for {name!r}, which is no latent site; {hint}")
        value, shape = torch.tensor(given, dtype=torch.float64), density.sites.latent[name].shape
        try:
            values[name] = value.expand(shape).contiguous()
        except RuntimeError:
            raise InputError(
                f"the site {name!r} has shape {shape}, but its value in init has {tuple(value.shape)}"
            ) from None
    return values


class _Place(Messenger):
    """Writes the values into `point` as the program runs. One that is outside its support becomes NaN."""

    def __init__(self, density: Density, values: dict[str, torch.Tensor], point: np.ndarray, faults: list[str]) -> None:
        super().__init__()
        self._density, self._values, self._point, self._faults = density, values, point, faults

    def _pyro_sample(self, message: Message) -> None:
        name, density = message["name"], self._density
        if name not in density.shapes:
            return
        place, is_raw = density.slices[name], name in density.raw
        transform = identity_transform if is_raw else transform_of(message)
        value = transform(torch.tensor(self._point[place]).reshape(density.shapes[name]))
        if name in self._values:
            given, support = self._values[name], support_of(message["fn"])
            free, inside = transform.inv(given), bool(support.check(given).all())
            # The inverse of a sigmoid is clamped, so an end of an interval gives a large number and not infinity.
            inner = innermost(support)
            on_edge = any((given == getattr(inner, end, np.nan)).any() for end in ("lower_bound", "upper_bound"))
            if inside and (is_raw or (free.isfinite().all() and not on_edge)):
                self._point[place], value = free.reshape(-1).numpy(), given
            else:
                self._point[place] = np.nan
                where = "on the edge of" if inside else "outside"
                self._faults.append(f"init's value of the site {name!r} is {where} its support, {support}")
        message["value"] = value.to(density.sites.latent[name].dtype)
