"""Each library's NUTS behind one interface. Making a sampler compiles it, and calling it is the run that is timed."""

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from benchmarks.posteriors.accuracy import Draws
from benchmarks.posteriors.data import STARTS, Data


class Length(NamedTuple):
    chains: int = 4
    draws: int = 1000
    warmup: int | None = None  # None is the library's default


def length_of(name: str) -> Length:
    """The same for every library. On 100,000 rows, a run of the usual length would take a peer many minutes."""
    return Length(chains=2, draws=300, warmup=300) if name == "logistic_mixed" else Length()


class Run(NamedTuple):
    draws: Draws  # of the continuous sites
    seconds: float  # of warm-up and sampling
    tracing: float = 0.0


Sampler = Callable[[int, float], Run]  # takes a seed and a limit in seconds, past which a peer raises TimeoutError


def cache_folder() -> Path:
    return platformdirs.user_cache_path("dubio-benchmarks", ensure_exists=True)


def _cores(length: Length) -> int:
    return min(length.chains, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class Dubio:
    def __init__(self, name: str, data: Data, length: Length) -> None:
        import pyro

        import dubio
        from benchmarks.posteriors import in_pyro

        warmup = {"warmup": length.warmup} if length.warmup else {}
        method = dubio.inference.NUTS(chains=length.chains, draws=length.draws, **warmup)
        self._sample = functools.partial(dubio.sample, getattr(in_pyro, name), kwargs=data, method=method)
        self._tracing: float | None = None
        # Another program loads the sampler, so that this one's first fit pays for its own tracing and for no imports.
        dubio.sample(lambda: pyro.sample("x", pyro.distributions.Normal(0.0, 1.0)))

    def sampler(self, mass: str) -> Sampler:
        def run(seed: int, limit: float) -> Run:
            trace = self._sample(seed=seed)
            assert trace.compiled
            # A refit may skip the tracing, so every seed is charged for that of the first.
            self._tracing = self._tracing or trace.seconds["compile"]
            sites = {site: trace[site].numpy() for site in trace}
            continuous = {site: values for site, values in sites.items() if np.any(values % 1)}
            return Run(continuous, trace.seconds["run"], self._tracing)

        return run


class Stan:
    def __init__(self, name: str, data: Data, length: Length) -> None:
        from benchmarks.posteriors import in_stan

        self._model, self._data = in_stan.build(name, cache_folder()), in_stan.arguments(data)
        self._start, self._length = STARTS.get(name), length

    def sampler(self, mass: str) -> Sampler:
        def run(seed: int, limit: float) -> Run:
            with tempfile.TemporaryDirectory() as folder:
                fit = self._model.sample(
                    self._data,
                    chains=self._length.chains,
                    parallel_chains=_cores(self._length),
                    iter_warmup=self._length.warmup,
                    iter_sampling=self._length.draws,
                    metric={"diagonal": "diag_e", "dense": "dense_e"}[mass],
                    inits=self._start,
                    seed=seed,
                    refresh=10_000,
                    show_progress=False,
                    output_dir=folder,
                    timeout=limit,
                )
                sites = fit.stan_variables()
                draws = {site: x.reshape(self._length.chains, -1, *x.shape[1:]) for site, x in sites.items()}
                # Stan's own clocks leave out starting the processes and reading the data, and the cores share evenly.
                output = "".join(path.read_text(encoding="utf-8") for path in Path(folder).glob("*.csv"))
                clocks = [float(seconds) for seconds in re.findall(r"# +(\S+) seconds \(Total\)", output)]
                assert len(clocks) == self._length.chains
                return Run(draws, sum(clocks) / _cores(self._length))

        return run


class Nutpie:
    def __init__(self, name: str, data: Data, length: Length) -> None:
        import nutpie
        import pymc
        from threadpoolctl import threadpool_limits

        from benchmarks.posteriors import in_pymc

        with pymc.Model() as model:
            getattr(in_pymc, name)(**data)
        start = STARTS.get(name, {})
        jittered = {variable for variable in model.free_RVs if variable.name not in start}
        self._compiled = nutpie.compile_pymc_model(model, initial_points=start, jitter_rvs=jittered)
        self._sites, self._length = [variable.name for variable in (*model.free_RVs, *model.deterministics)], length
        threadpool_limits(1)  # the chains already fill the cores

    def sampler(self, mass: str) -> Sampler:
        import nutpie

        chains, draws, warmup = self._length
        options = {"chains": chains, "draws": draws, "tune": warmup, "cores": _cores(self._length)}
        options |= {"low_rank_modified_mass_matrix": mass == "low_rank", "progress_bar": False}

        def run(seed: int, limit: float) -> Run:
            began = time.perf_counter()
            # The raw trace, so that the conversion to ArviZ's format is not timed.
            running = nutpie.sample(self._compiled, seed=seed, blocking=False, return_raw_trace=True, **options)
            try:
                trace = running.wait(timeout=limit)
            except TimeoutError:
                running.cancel()
                raise
            seconds, batches = time.perf_counter() - began, trace.get_arrow_trace()[0]
            columns = {site: [batch.column(site).to_pylist()[-draws:] for batch in batches] for site in self._sites}
            return Run({site: np.array(values) for site, values in columns.items()}, seconds)

        return run


class NumPyro:
    def __init__(self, name: str, data: Data, length: Length) -> None:
        import numpyro

        numpyro.set_host_device_count(Length().chains)
        numpyro.enable_x64()
        numpyro.enable_validation(False)
        import jax

        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        self._name, self._data, self._length = name, data, length

    def sampler(self, mass: str) -> Sampler:
        import jax
        from numpyro import infer

        from benchmarks.posteriors import in_numpyro

        chains, draws, warmup = self._length
        start = infer.init_to_value(values=STARTS.get(self._name, {}))

        def chain(key: Any) -> Any:
            kernel = infer.NUTS(getattr(in_numpyro, self._name), dense_mass=mass == "dense", init_strategy=start)
            mcmc = infer.MCMC(kernel, num_warmup=warmup or 1000, num_samples=draws, progress_bar=False)
            mcmc.run(key, **self._data)
            return mcmc.get_samples()

        # MCMC.run would compile again at every call, so the whole of it is compiled once, ahead of time.
        compiled = jax.pmap(chain).lower(jax.random.split(jax.random.key(0), chains)).compile()

        def run(seed: int, limit: float) -> Run:
            keys, began = jax.random.split(jax.random.key(seed), chains), time.perf_counter()
            # JAX cannot be interrupted, so it is left running in its thread until the process ends.
            sites = ThreadPoolExecutor(1).submit(lambda: jax.block_until_ready(compiled(keys))).result(limit)
            seconds = time.perf_counter() - began
            return Run({site: np.asarray(values) for site, values in sites.items()}, seconds)

        return run


LIBRARIES = {"dubio": Dubio, "nutpie": Nutpie, "stan": Stan, "numpyro": NumPyro}
