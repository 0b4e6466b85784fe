"""Checks that each peer's program has the same posterior as the Pyro program, as plain Pyro evaluates that.

Libraries drop different constants and unconstrain differently. So what is compared is the change in log density,
without Jacobians, between points in the parameters' own supports. The table gives its largest relative error.
"""

from collections.abc import Callable

import numpy as np
import pyro
import torch
from pyro.infer import TraceEnum_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from benchmarks.harness import arguments, show
from benchmarks.posteriors import in_pyro
from benchmarks.posteriors.data import POSTERIORS, STARTS, Data, load
from benchmarks.posteriors.samplers import cache_folder

POINTS = 3
SPREAD, NARROWER = 0.2, {"wells": 0.02}  # its columns are so large that probabilities would round to 1
TOLERANCE, LOOSER = 1e-8, {"lotka_volterra": 1e-2}  # each library's ODE solver takes its own steps
Density = Callable[[Data], float]


class _NearStart(Messenger):
    """Conditions each continuous site on a random value near its start, and keeps the values in `point`."""

    def __init__(self, start: Data, spread: float, rng: np.random.Generator) -> None:
        super().__init__()
        self.start, self.spread, self.rng, self.point = start, spread, rng, {}

    def _pyro_sample(self, site: dict) -> None:
        if site["is_observed"] or site_is_subsample(site) or site["fn"].support.is_discrete:
            return
        name, transform = site["name"], torch.distributions.biject_to(site["fn"].support)
        free = torch.zeros(transform.inverse_shape(site["fn"].shape()))
        if name in self.start:
            free = transform.inv(torch.tensor(self.start[name]))
        site["value"] = transform(free + torch.tensor(self.rng.normal(0.0, self.spread, free.shape)))
        site["is_observed"], self.point[name] = True, site["value"].numpy()


def in_plain_pyro(name: str, data: Data, seed: int) -> tuple[Data, float]:
    """A random point, and the log density there with the discrete sites summed out."""
    tensors = {key: torch.tensor(value) if np.ndim(value) else value for key, value in data.items()}
    near = _NearStart(STARTS.get(name, {}), NARROWER.get(name, SPREAD), np.random.default_rng(seed))
    with pyro.validation_enabled(False):
        loss = TraceEnum_ELBO(max_plate_nesting=1).loss(near(getattr(in_pyro, name)), lambda **_: None, **tensors)
    return near.point, -loss


def stan_density(name: str, data: Data) -> Density:
    from benchmarks.posteriors import in_stan

    model, values = in_stan.build(name, cache_folder()), in_stan.arguments(data)
    return lambda point: model.log_prob(point, values, jacobian=False, sig_figs=17)["lp__"].iloc[0]


def pymc_density(name: str, data: Data) -> Density | None:
    import pymc
    from pymc.model.transform.conditioning import remove_value_transforms

    from benchmarks.posteriors import in_pymc

    if not hasattr(in_pymc, name):
        return None
    with pymc.Model() as model:
        getattr(in_pymc, name)(**data)
    return remove_value_transforms(model).compile_logp(mode="FAST_COMPILE")


def numpyro_density(name: str, data: Data) -> Density:
    import jax
    from numpyro.infer.util import log_density

    from benchmarks.posteriors import in_numpyro

    jax.config.update("jax_enable_x64", True)
    return jax.jit(lambda point: log_density(getattr(in_numpyro, name), (), data, point)[0])


PEERS = {"Stan": stan_density, "PyMC": pymc_density, "NumPyro": numpyro_density}


def disagreements(name: str, data: Data, peers: list[str]) -> list[float]:
    """Each peer's largest relative error; NaN for one that has no such program."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        points, expected = zip(*(in_plain_pyro(name, data, seed) for seed in range(POINTS)), strict=True)
    finally:
        torch.set_default_dtype(dtype)

    def error(density: Density) -> float:
        found = np.abs(np.diff([float(density(point)) for point in points]) / np.diff(expected) - 1).max()
        return float(found) if np.isfinite(found) else np.inf

    return [error(density) if (density := PEERS[peer](name, data)) else np.nan for peer in peers]


def main() -> None:
    options = arguments(__doc__)
    found = {name: disagreements(name, load(options.data, name)[0], [*PEERS]) for name in options.only or POSTERIORS}
    show(["posterior", *PEERS], [[name, *(f"{error:.0e}" for error in errors)] for name, errors in found.items()])
    if wrong := [name for name, errors in found.items() if np.nanmax(errors) > LOOSER.get(name, TOLERANCE)]:
        raise SystemExit(f"the programs differ for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
