"""Pyro's own NUTS as a reference. It runs on our density, because its own is wrong where a support moves."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from pyro.infer import MCMC
from pyro.infer import NUTS as PyroNUTS

from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.samplers.chains import Chain, gather
from dubio.inference.samplers.initial_values import start_at

if TYPE_CHECKING:
    from dubio.inference.samplers.nuts import NUTS


def run_reference(settings: "NUTS", program: Program, sites: Sites, seed: int) -> Result:
    if settings.mass == "low_rank":
        raise InputError('Pyro\'s NUTS has no low-rank mass matrix; use mass="diagonal" or "dense"')
    density = Density(program, sites)
    target = Target(density, numpy_stream(seed, "check"), compile=False)
    chains = []
    with progress("Pyro's NUTS", settings.chains * (settings._longest_warmup + settings.draws)) as bar:
        for number in range(settings.chains):
            kernel = PyroNUTS(
                potential_fn=lambda parameters: -density.run(parameters["point"]).log_density,
                full_mass=settings.mass == "dense",
                target_accept_prob=settings.target_accept or 0.8,
                max_tree_depth=settings.max_tree_depth,
            )
            rng, init = numpy_stream(seed, "chain", number), settings.init
            point = start_at(init, target, rng) if isinstance(init, dict) else target.start(rng)
            start = {"point": torch.from_numpy(point)}
            mcmc = MCMC(
                kernel,
                settings.draws,
                settings._longest_warmup,
                start,
                1,
                lambda *_: bar.update(),
                disable_progbar=True,
            )
            mcmc.run()
            diverging = np.zeros(settings.draws)
            diverging[mcmc._diagnostics[0]["divergences"]] = 1
            chains.append(Chain(mcmc.get_samples()["point"].numpy(), {"diverging": diverging}))
    return gather(target, chains)
