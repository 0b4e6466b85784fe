"""Effective draws a second on eight schools, beside Pyro's own NUTS: one chain, compilation included."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median

import arviz
import pyro
import torch

import dubio
from benchmarks.compiling import never_compiled
from benchmarks.harness import THREADS, Ledger, arguments, cases, show, sized, using_threads
from benchmarks.posteriors.data import Data, load
from benchmarks.posteriors.in_pyro import eight_schools

SITES = ("mu", "tau", "theta_trans")
SEEDS, PYRO_DRAWS = cases((1, 2, 3)), sized(1000, 10)


def _rate(draws: dict[str, torch.Tensor], began: float) -> float:
    seconds = time.perf_counter() - began
    return float(arviz.summary({site: draws[site].numpy() for site in SITES}).ess_bulk.min()) / seconds


def with_dubio(data: Data, seed: int) -> float:
    with never_compiled(), using_threads(1):
        began = time.perf_counter()
        trace = dubio.sample(eight_schools, kwargs=data, method=dubio.inference.NUTS(chains=1), seed=seed)
    return _rate({site: trace[site] for site in SITES}, began)


def with_pyro(data: Data, seed: int, jit: bool, threads: int) -> float:
    pyro.set_rng_seed(seed)
    with using_threads(threads):
        began = time.perf_counter()
        kernel = pyro.infer.NUTS(eight_schools, jit_compile=jit)
        mcmc = pyro.infer.MCMC(kernel, PYRO_DRAWS, PYRO_DRAWS, disable_progbar=True)
        mcmc.run(**{name: torch.tensor(values) for name, values in data.items()})
    return _rate(mcmc.get_samples(group_by_chain=True), began)


def main() -> None:
    options = arguments(__doc__)
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    ledger, (data, _) = Ledger(options.resume), load(options.data, "eight_schools")
    with_dubio(data, 0)  # loads the sampler, as importing Pyro loads its own

    def rate(side: Callable[..., float], *settings: object) -> float:
        runs = {f"{side.__name__} {settings}, seed {seed}": partial(side, data, seed, *settings) for seed in SEEDS}
        return median(ledger.get(*run) for run in runs.items())

    ours = rate(with_dubio)
    plain, traced = (max(rate(with_pyro, jit, threads) for threads in THREADS) for jit in (False, True))
    row = [f"{ours:,.0f}", f"{plain:.1f}", f"{traced:.1f}", f"{ours / max(plain, traced):.0f}"]
    show(["dubio", "Pyro", "Pyro, jit_compile", "ratio to the faster"], [row], "pyro_nuts:rates")


if __name__ == "__main__":
    main()
