"""Samples one posterior with one library, in a process of its own: `worker LIBRARY MODEL DATA SETTING...`.

It prints a line of JSON for each setting and seed. Compilation happens in a first run, which is not timed.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.posteriors.data import Data, load

CHAINS, SEEDS = 4, (1, 2, 3)
Run = Callable[[int], tuple[float, dict[str, np.ndarray]]]  # a seed, to seconds and draws [chains, draws, ...]


def with_dubio(name: str, data: Data, setting: str) -> Run:
    import dubio
    from benchmarks.posteriors import in_pyro

    def run(seed: int) -> tuple[float, dict[str, np.ndarray]]:
        trace = dubio.sample(getattr(in_pyro, name), kwargs=data, seed=seed)
        assert trace.compiled
        return trace.seconds["run"], {site: trace[site].numpy() for site in trace}

    run(0)
    return run


def with_numpyro(name: str, data: Data, setting: str) -> Run:
    import numpyro

    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    import jax

    from benchmarks.posteriors import in_numpyro

    def chain(key: Any) -> Any:
        kernel = numpyro.infer.NUTS(getattr(in_numpyro, name), dense_mass=setting == "dense")
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, **data)
        return mcmc.get_samples()

    # MCMC.run would compile again at every call, so the whole of it is compiled once, ahead of time.
    chains = jax.pmap(chain).lower(jax.random.split(jax.random.key(0), CHAINS)).compile()

    def run(seed: int) -> tuple[float, dict[str, np.ndarray]]:
        keys, began = jax.random.split(jax.random.key(seed), CHAINS), time.perf_counter()
        draws = jax.block_until_ready(chains(keys))
        return time.perf_counter() - began, {site: np.asarray(values) for site, values in draws.items()}

    return run


def with_nutpie(name: str, data: Data, setting: str) -> Run:
    import nutpie
    from threadpoolctl import threadpool_limits

    compiled, sites = _pymc_model(name, data)
    threadpool_limits(1)

    def run(seed: int) -> tuple[float, dict[str, np.ndarray]]:
        options = {"chains": CHAINS, "seed": seed, "progress_bar": False, "save_warmup": False}
        options["low_rank_modified_mass_matrix"] = setting == "low_rank"
        began = time.perf_counter()
        nutpie.sample(compiled, return_raw_trace=True, **options)
        seconds = time.perf_counter() - began
        # The same seed gives the same draws, so the conversion to ArviZ's format need not be timed.
        posterior = nutpie.sample(compiled, **options).posterior
        return seconds, {site: posterior[site].to_numpy() for site in sites}

    return run


_COMPILED: dict[str, Any] = {}


def _pymc_model(name: str, data: Data) -> tuple[Any, list[str]]:
    import nutpie
    import pymc

    from benchmarks.posteriors import in_pymc

    if name not in _COMPILED:
        with pymc.Model() as model:
            getattr(in_pymc, name)(**data)
        compiled = nutpie.compile_pymc_model(model, initial_points=in_pymc.STARTS.get(name))
        _COMPILED[name] = compiled, [variable.name for variable in (*model.free_RVs, *model.deterministics)]
    return _COMPILED[name]


def measured(draws: dict[str, np.ndarray], reference: Data) -> dict[str, float]:
    """By ArviZ, for every library: the smallest bulk ESS, and the largest errors against the reference."""
    import arviz

    summary = arviz.summary(draws, round_to="none")
    known = [(summary.loc[label], truth) for label, truth in reference.items()]
    return {
        "ess": float(summary.ess_bulk.min()),
        "z": max((abs(s["mean"] - t["mean"]) / np.hypot(s["mcse_mean"], t["mcse_mean"]) for s, t in known), default=0),
        "sd_error": max((abs(s["sd"] / t["sd"] - 1) for s, t in known), default=0),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    library, name, folder, *settings = sys.argv[1:]
    data, reference = load(Path(folder), name)
    for setting in settings:
        run = {"dubio": with_dubio, "numpyro": with_numpyro, "nutpie": with_nutpie}[library](name, data, setting)
        for seed in SEEDS:
            seconds, draws = run(seed)
            print(json.dumps({"setting": setting, "seconds": seconds, **measured(draws, reference)}), flush=True)
            if seconds > 8:
                break
