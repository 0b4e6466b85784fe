"""Runs a program forwards from its prior, or from the draws of a trace."""

from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile
from typing import Any

import torch

from dubio.core.errors import InputError, listing, nearest, warn
from dubio.core.progress import note
from dubio.inference.programs.guides.elbo import GuideRun
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import simulate
from dubio.inference.programs.sites import Sites, find_sites
from dubio.inference.programs.traced import TracedFunction
from dubio.inference.programs.workflow.fit import Fit


def simulated(
    program: Program,
    sites: Sites,
    held: Values,
    count: int,
    *,
    compile: bool = True,
    is_prior: bool = False,
    guide: Program | None = None,
    inferred: Sequence[str] = (),
    wanted: Collection[str] | None = None,
) -> Values:
    """The `wanted` sites `[count, ...]`, or all but the `held` ones, which are `[count, ...]` too.

    The `guide` draws the `inferred` sites.
    """
    layout = Layout.of(held, 1)
    # A site that is drawn after the observations is a forecast, which must go on from the data and not from replicas.
    later = dropwhile(lambda name: name not in sites.observed, sites.axes)
    keeps_data = not is_prior and any(
        name in sites.latent and name not in held and name not in inferred for name in later
    )

    def once(flat: torch.Tensor) -> Values:
        given = layout.split(flat)
        if guide is not None:
            drawn = GuideRun(sites, given).run(guide).values
            given |= {name: drawn[name].reshape(sites.latent[name].shape) for name in inferred}
        values = simulate(program, given, keeps_data=keeps_data).items()
        return {name: value for name, value in values if (name not in held if wanted is None else name in wanted)}

    table = layout.join(held, count)
    found = TracedFunction(once, [table[0]], "the simulation", compile=compile).each(count, table)
    # A sum finds a NaN without another array of the result's size.
    if blank := [repr(name) for name, value in found.items() if value.sum().isnan() and value.isnan().any()]:
        warn(f"some draws of {listing(blank)} are NaN; look for a blank input, or a parameter outside its range")
    return found


def predicted(
    fit: Fit,
    draws: Values,
    count: int,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    resample: Collection[str] = (),
) -> Values:
    """The posterior predictive, from the latent sites' `draws` `[count, ...]`. Call it inside `isolated`."""
    program, sites = fit.program(args, kwargs)
    if draws and sites.latent.keys().isdisjoint(draws) and sites.observed.keys().isdisjoint(draws):
        raise InputError(
            f"the program has none of the trace's sites ({listing(list(draws))}); pass the one that was fitted"
        )
    fresh = _resampled(resample, sites)
    held = {name: values for name, values in draws.items() if name in sites.latent and name not in fresh}
    data = [*sites.observed, *(name for name in sites.latent if name not in draws)]
    if (args is None and kwargs is None) or not (local := [name for name in sites.in_plates_of(data) if name in held]):
        return simulated(program, sites, held, count, compile=fit.compile)
    guide = program.with_function(fit.guide) if fit.guide and not fit.family else None
    inferred = _inferable(guide, sites, local) if guide else []
    held = {name: values for name, values in held.items() if name not in inferred}
    found = simulated(
        program, sites, held, count, compile=fit.compile, guide=guide if inferred else None, inferred=inferred
    )
    by_row = (name for name, value in program.parameters.learned.items() if value.shape == sites.latent[local[0]].shape)
    if not inferred or any(name not in sites.parameters for name in by_row):  # a guide with no encoder
        note(f"the rows are taken to be the fitted ones, with their {listing(local)}; for new rows, pass resample=")
    return found


def _resampled(names: Collection[str] | str, sites: Sites) -> set[str]:
    """The latent sites that the user means. A reparameterised site stands for those that replaced it."""
    found = set()
    for name in [names] if isinstance(names, str) else names:
        stand_ins = [other for other in sites.latent if other.startswith(f"{name}_")] * (name in sites.deterministic)
        if name in sites.deterministic and not stand_ins:
            raise InputError(
                f"resample names {name!r}, which is deterministic; name the latent sites that it is made of"
            )
        if not (stand_ins or name in sites.latent or name in sites.observed):
            raise InputError(f"resample names {name!r}, which is no latent site; {nearest(str(name), sites.latent)}")
        found.update(stand_ins or [name])
    return found


def _inferable(guide: Program, sites: Sites, local: Sequence[str]) -> list[str]:
    """Those of the `local` sites that the guide can draw for the new rows."""
    try:
        own = find_sites(guide)
    except Exception:  # as when an encoder is given no observations
        return []
    shapes = {name: latent.shape for name, latent in own.latent.items()} | own.deterministic
    return [name for name in local if shapes.get(name) == sites.latent[name].shape]
