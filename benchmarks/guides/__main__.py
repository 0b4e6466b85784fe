"""The time in which SVI with the user's own guide reaches one ELBO, in dubio, NumPyro and Pyro."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
import pyro

import dubio
from benchmarks.compiling import as_new, seconds
from benchmarks.guides.problems import PROBLEMS, Problem, autoencoder, in_numpyro, in_pyro
from benchmarks.harness import Ledger, arguments, at_best_threads, best_time, cases, show, sized

SLACK = {"regression": 0.1, "mixture": 0.1, "autoencoder": 0.1 * 1797}  # nats below dubio's ELBO that still count
RATES = {"regression": (0.3, 0.1, 0.03), "mixture": (0.3, 0.1, 0.03), "autoencoder": (0.02, 0.01, 0.003)}
FEWEST_STEPS, MOST_STEPS = 125, sized(64_000, 125)


def elbo_for(name: str, library: Any) -> Any:
    return library.infer.TraceEnum_ELBO(max_plate_nesting=1) if name == "mixture" else library.infer.Trace_ELBO()


def judge(name: str) -> Callable[[dict[str, Any]], float]:
    """NumPyro's estimate of the ELBO on all rows, from the same random numbers for every side."""
    model, guide, data = autoencoder(in_numpyro(), None) if name == "autoencoder" else PROBLEMS[name](in_numpyro())
    keys, loss = (
        jax.random.split(jax.random.key(0), 20 if name == "autoencoder" else 4000),
        elbo_for(name, numpyro).loss,
    )
    losses = jax.jit(lambda params: jax.lax.map(lambda key: loss(key, params, model, guide, *data), keys))
    return lambda params: -np.asarray(losses({k: np.asarray(v, np.float32) for k, v in params.items()}), float).mean()


def in_dubio(name: str, score: Callable[..., float]) -> dict[str, float]:
    model, guide, data = PROBLEMS[name](in_pyro())
    fit = partial(dubio.sample, model, data, method=dubio.inference.SVI(guide=guide, draws=100))
    traces = [fit(seed=seed) for seed in range(3)]
    assert all(trace.compiled for trace in traces)
    found = [(score(trace.params), trace.seconds["run"], trace.statistics["steps"]) for trace in traces]
    return dict(zip(("elbo", "run", "steps"), np.median(found, 0).tolist(), strict=True)) | {"first": as_new(fit)}


def numpyro_fit(name: str, problem: Problem) -> Callable[..., Any]:
    """The whole loop in one compiled function, with Adam's rate falling to 0 along a cosine."""

    def run(key: Any, rate: float, steps: int) -> Any:
        optimiser = numpyro.optim.Adam(lambda step: rate * (1 + jax.numpy.cos(math.pi * step / steps)) / 2)
        svi = numpyro.infer.SVI(problem.model, problem.guide, optimiser, elbo_for(name, numpyro))
        state = jax.lax.fori_loop(
            0, steps, lambda _, at: svi.update(at, *problem.data)[0], svi.init(key, *problem.data)
        )
        return svi.get_params(state)

    compiled = jax.jit(run)
    return lambda seed, rate, steps: jax.block_until_ready(compiled(jax.random.key(seed), rate, steps))


def in_peers(name: str, score: Callable[..., float], target: float) -> dict[str, float]:
    """The fewest steps, to a factor of 1.4, in which the best rate reaches the target on two seeds of three."""
    problem, steps = PROBLEMS[name](in_numpyro()), FEWEST_STEPS
    fit = numpyro_fit(name, problem)

    def reaches(rate: float) -> bool:
        results = (score(fit(seed, rate, steps)) >= target for seed in range(3))
        return first if (first := next(results)) == next(results) else next(results)

    while (rate := next(filter(reaches, RATES[name]), None)) is None and steps < MOST_STEPS:
        steps = round(steps * 2**0.5)
    rate = rate or RATES[name][1]
    first = seconds(lambda: numpyro_fit(name, problem)(0, rate, steps))
    return {
        "steps": steps,
        "run": best_time(lambda: fit(0, rate, steps)),
        "first": first,
        "pyro": steps * pyro_step(name),
    }


def pyro_step(name: str) -> float:
    model, guide, data = PROBLEMS[name](in_pyro())
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo_for(name, pyro))
        return at_best_threads(lambda: [svi.step(*data) for _ in range(50)]) / 50


def main() -> None:
    options, rows = arguments(__doc__, needs_data=False), []
    ledger = Ledger(options.resume)
    warnings.simplefilter("ignore")
    for name in options.only or cases(PROBLEMS):
        score = judge(name)
        ours = ledger.get(f"guides/{name}/dubio", partial(in_dubio, name, score))
        theirs = ledger.get(f"guides/{name}/peers", partial(in_peers, name, score, ours["elbo"] - SLACK[name]))
        times = [f"{ours[key]:.3g} | {theirs[key]:.3g} | {theirs[key] / ours[key]:.1f}" for key in ("first", "run")]
        rows.append(
            [
                name,
                f"{ours['elbo']:,.1f}",
                f"{ours['steps']:,.0f}, {theirs['steps']:,}",
                *times,
                f"{theirs['pyro']:.3g}",
            ]
        )
    pairs = [
        heading for stage in ("first fit", "compiled") for heading in (f"dubio, {stage}, s", "NumPyro, s", "ratio")
    ]
    show(["problem", "ELBO", "steps of dubio, NumPyro", *pairs, "Pyro, s"], rows, "guides:times")


if __name__ == "__main__":
    main()
