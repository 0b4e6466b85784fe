"""Effective draws a second on eight schools, beside Pyro's own NUTS: one chain on one thread, compilation included."""

import time
import warnings

import arviz
import pyro
import torch

import dubio
from benchmarks.harness import Ledger, arguments, show
from benchmarks.posteriors.data import Data, load
from benchmarks.posteriors.in_pyro import eight_schools

SITES = ("mu", "tau", "theta_trans")


def _rate(draws: dict[str, torch.Tensor], began: float) -> float:
    seconds = time.perf_counter() - began
    return float(arviz.summary({site: draws[site].numpy() for site in SITES}).ess_bulk.min()) / seconds


def with_dubio(data: Data, seed: int) -> float:
    began = time.perf_counter()
    trace = dubio.sample(eight_schools, kwargs=data, method=dubio.inference.NUTS(chains=1), seed=seed)
    return _rate({site: trace[site] for site in SITES}, began)


def with_pyro(data: Data, seed: int, jit: bool) -> float:
    pyro.set_rng_seed(seed)
    began = time.perf_counter()
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(eight_schools, jit_compile=jit), 1000, 1000, disable_progbar=True)
    mcmc.run(**{name: torch.tensor(values) for name, values in data.items()})
    return _rate(mcmc.get_samples(group_by_chain=True), began)


def main() -> None:
    options = arguments(__doc__)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    ledger, (data, _) = Ledger(options.resume), load(options.data, "eight_schools")
    with_dubio(data, 0)  # loads the sampler, as importing Pyro loads its own
    ours = ledger.get("eight schools, dubio", lambda: with_dubio(data, 1))
    plain = ledger.get("eight schools, Pyro", lambda: with_pyro(data, 1, False))
    traced = ledger.get("eight schools, Pyro with jit", lambda: with_pyro(data, 1, True))
    row = [f"{ours:,.0f}", f"{plain:.1f}", f"{traced:.1f}", f"{ours / max(plain, traced):.0f}"]
    show(["dubio", "Pyro", "Pyro, jit_compile", "ratio to the faster"], [row])


if __name__ == "__main__":
    main()
