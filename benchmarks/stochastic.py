"""The cost of a step: SVI on radon beside Pyro's, and minibatch SVI and SGLD as the rows grow to a million.

A step's time is the difference between a long run and a short one, which leaves out all set-up. dubio has one thread.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch

import dubio
from benchmarks.harness import Ledger, arguments, at_best_threads, cases, show, sized
from benchmarks.posteriors.data import Data, load
from benchmarks.posteriors.in_pyro import radon, wells
from dubio.inference import SGLD, SVI

BATCH, STEPS, PYRO_STEPS = 256, sized(100_000, 10_000), sized(100, 5)


def step_time(program: Callable[..., Any], data: Data, method: Callable[[int], Any], steps: int) -> float:
    short, long = (
        min(dubio.sample(program, kwargs=data, method=method(count)).seconds["run"] for _ in range(2))
        for count in (steps // 10, steps + steps // 10)
    )
    return (long - short) / steps


def svi(steps: int, **settings: Any) -> SVI:
    return SVI(steps=steps, tolerance=1e-12, draws=1, **settings)


def sgld(steps: int) -> SGLD:
    return SGLD(chains=1, warmup=0, draws=100, thin=steps // 100, batch_size=BATCH)


def pyro_step_time(data: Data, elbo: Any) -> float:
    pyro.clear_param_store()
    tensors = {name: torch.tensor(values) for name, values in data.items()}
    guide = pyro.infer.autoguide.AutoNormal(radon, init_loc_fn=pyro.infer.autoguide.init_to_feasible)
    optimiser = pyro.infer.SVI(radon, guide, pyro.optim.Adam({"lr": 0.01}), elbo)
    with pyro.validation_enabled(False):
        guide(**tensors)
        return at_best_threads(lambda: [optimiser.step(*tensors.values()) for _ in range(PYRO_STEPS)]) / PYRO_STEPS


def logistic_data(rows: int) -> Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 8))
    return {"x": x, "y": (rng.logistic(size=rows) < x @ np.linspace(-1, 1, 8)).astype(float)}


def main() -> None:
    options = arguments(__doc__)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    ledger, (data, _) = Ledger(options.resume), load(options.data, "radon")
    ours = ledger.get("radon SVI", partial(step_time, radon, data, partial(svi, guide="mean_field"), STEPS))
    elbos = (pyro.infer.Trace_ELBO, pyro.infer.JitTrace_ELBO)
    theirs = [ledger.get(f"radon {elbo.__name__}", partial(pyro_step_time, data, elbo())) for elbo in elbos]
    row = [*(f"{1e6 * seconds:,.1f}" for seconds in (ours, *theirs)), f"{min(theirs) / ours:.0f}"]
    show(["dubio, µs", "Pyro, µs", "Pyro with its JIT, µs", "ratio to the faster"], [row], "stochastic:radon")
    table = []
    for rows in cases((10_000, 100_000, 1_000_000)):
        methods = {"SVI": partial(svi, batch_size=BATCH), "SGLD": sgld}
        measures = {name: partial(step_time, wells, logistic_data(rows), m, STEPS) for name, m in methods.items()}
        table.append(
            [f"{rows:,}", *(f"{1e6 * ledger.get(f'{name}, {rows} rows', m):.1f}" for name, m in measures.items())]
        )
    show(["rows", "SVI, µs a step", "SGLD, µs a step"], table, "stochastic:rows")


if __name__ == "__main__":
    main()
