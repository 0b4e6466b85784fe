"""What a program costs before its first draw, and how one long gradient gains from a second core."""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

import dubio
from benchmarks.harness import THREADS, Ledger, arguments, at_best_threads, cases, in_process, show, sized, state
from benchmarks.posteriors import in_pyro
from benchmarks.posteriors.data import load
from dubio import inference
from dubio.compiler.codegen import executable
from dubio.inference.programs import refits

SCAN_STEPS = sized(100_000, 100)


def smoothing(y: Tensor) -> None:
    rate, noise = pyro.sample("rate", dist.Beta(2.0, 2.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    levels = [y[0]]
    for value in y[:-1]:
        levels.append(rate * value + (1 - rate) * levels[-1])
    pyro.sample("y", dist.Normal(torch.stack(levels), noise).to_event(1), obs=y)


def runge_kutta(y: Tensor) -> None:
    stiffness, damping = pyro.sample("rates", dist.LogNormal(0.0, 0.5).expand([2]).to_event(1))

    def slope(state: Tensor) -> Tensor:
        return torch.stack([state[1], -stiffness * state[0].sin() - damping * state[1]])

    states, h = [torch.tensor([1.0, 0.0])], 0.05
    for _ in y:
        k1 = slope(state := states[-1])
        k2 = slope(state + h / 2 * k1)
        k3 = slope(state + h / 2 * k2)
        states.append(state + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + h * k3)))
    pyro.sample("y", dist.Normal(torch.stack(states[1:])[:, 0], 1.0).to_event(1), obs=y)


def scanned(y: Tensor) -> None:
    rate, noise = pyro.sample("rate", dist.Beta(2.0, 2.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    levels = dubio.scan(lambda level, value: (level + rate * (value - level), level), y[0], y)[1]
    pyro.sample("y", dist.Normal(levels, noise).to_event(1), obs=y)


def series(length: int) -> np.ndarray:
    noise = np.random.default_rng(0).normal(size=length)
    return noise + 0.3 * (noise.cumsum() - noise)


def data_of(name: str) -> dict[str, Tensor]:
    lengths = {"smoothing": sized(1000, 50), "runge_kutta": 100}
    data = {"y": series(lengths[name])} if name in lengths else load(Path(), name)[0]
    return {key: torch.as_tensor(value) for key, value in data.items()}


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextmanager
def never_compiled() -> Iterator[None]:
    """Forget every program's machine code. dubio's own loops stay in their cache."""
    refits.KEPT.clear()
    executable._load.cache_clear()
    with mock.patch.object(executable, "cache", mock.Mock(fetch=lambda key: None)):
        yield


def as_new(work: Callable[[], Any]) -> float:
    with never_compiled():
        return seconds(work)


def _inside(site: Any = None) -> Any:
    """Pyro's own starts draw from the prior, which may be flat."""
    if site is None:
        return _inside
    if (fn := site["fn"]).support.is_discrete:
        return fn.sample()
    transform = torch.distributions.biject_to(fn.support)
    return transform(torch.rand(transform.inverse_shape(fn.shape())) - 0.5)


def long_loop(name: str) -> list[float]:
    program, data = globals().get(name) or getattr(in_pyro, name), data_of(name)
    with pyro.validation_enabled(False):
        start, potential, *_ = initialize_model(program, model_kwargs=data, max_plate_nesting=1, init_strategy=_inside)
        plain = at_best_threads(lambda: pyro.ops.integrator.potential_grad(potential, start))

    def build() -> None:
        assert inference.log_density(program, kwargs=data).compiled

    return [plain, min(as_new(build) for _ in range(2)), min(seconds(build) for _ in range(2))]


def scan_in_dubio() -> float:
    method = inference.NUTS(chains=1, warmup=0, draws=1, max_tree_depth=1)
    with warnings.catch_warnings(action="ignore"):
        dubio.sample(scanned, (torch.tensor(series(20)),), method=method)
        return as_new(lambda: dubio.sample(scanned, (torch.tensor(series(SCAN_STEPS)),), method=method))


def scan_in_numpyro() -> float:
    import jax
    import numpyro

    numpyro.enable_x64()

    def program(y: Any) -> None:
        rate = numpyro.sample("rate", numpyro.distributions.Beta(2.0, 2.0))
        noise = numpyro.sample("noise", numpyro.distributions.HalfNormal(1.0))
        levels = jax.lax.scan(lambda level, value: (level + rate * (value - level), level), y[0], y)[1]
        numpyro.sample("y", numpyro.distributions.Normal(levels, noise), obs=y)

    def first_draw(length: int) -> None:
        kernel = numpyro.infer.NUTS(program, max_tree_depth=1)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False)
        mcmc.run(jax.random.key(0), series(length))
        jax.block_until_ready(mcmc.get_samples())

    first_draw(20)
    return seconds(lambda: first_draw(SCAN_STEPS))


def gradient_times() -> list[float]:
    """The median on one core and on two, in turns."""
    target = inference.log_density(in_pyro.logistic_mixed, kwargs=data_of("logistic_mixed"))._target
    points, times = np.random.default_rng(0).normal(0, 0.3, (100, target.size)), []
    for threads in THREADS * sized(9, 1):
        torch.set_num_threads(threads)
        times.append(seconds(lambda: target.at_rows(points)) / len(points))
    return np.median(np.reshape(times, (-1, 2)), 0).tolist()


def main() -> None:
    ledger, rows = Ledger(arguments(__doc__, needs_data=False).resume), []
    torch.set_default_dtype(torch.float64)
    for name in cases(("smoothing", "runge_kutta", "volatility", "arma", "hmm")):
        plain, first, again = ledger.get(f"compiling/{name}", lambda name=name: long_loop(name))
        rows.append([name, f"{plain:.3f}", f"{first:.2f}", f"{again:.2f}"])
    show(["program", "a plain Pyro gradient, s", "first fit, s", "refit, s"], rows, "compiling:loops")
    ours, theirs = (
        ledger.get(f"compiling/scan/{side}", lambda side=side: in_process("benchmarks.compiling", side)[0]["seconds"])
        for side in SCANS
    )
    scan = f"A `scan` of {SCAN_STEPS:,} steps makes its first draw after {ours:.2f} s"
    state(f"{scan}, and NumPyro's after {theirs:.1f} s.", "compiling:scan")
    one, two = ledger.get("compiling/threads", gradient_times)
    gradient = f"One gradient of logistic_mixed takes {one * 1e6:.0f} µs on one core and {two * 1e6:.0f} on two."
    state(gradient, "compiling:cores")


SCANS = {"dubio": scan_in_dubio, "numpyro": scan_in_numpyro}

if __name__ == "__main__":
    if sys.argv[-1] in SCANS and len(sys.argv) == 2:
        print(json.dumps({"seconds": SCANS[sys.argv[1]]()}))
    else:
        main()
