"""Range-and-bearing tracking beside filterpy and dynamax: agreement, consistency, speed, and growth with the steps."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import (
    THREADS,
    Ledger,
    arguments,
    at_best_threads,
    best_time,
    cases,
    in_process,
    show,
    sized,
    state,
    using_threads,
)
from dubio import inference, models

DRIFT = np.eye(4) + np.eye(4, k=2)
DRIFT[2:] *= 0.98  # friction, and a weak pull towards a point, keep a long track in view
DRIFT[2:, :2] -= 1e-3 * np.eye(2)
PULL = np.array([0, 0, 0.3, 0.1])
MANOEUVRES = 0.01 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
SENSOR_NOISE = np.diag([1.0, 0.01]) ** 2
START, START_COV = np.array([300.0, 100.0, 0.0, 0.0]), np.diag([25.0, 25.0, 1.0, 1.0])
FILTERS = {"extended": inference.extended_kalman_filter, "unscented": inference.unscented_kalman_filter}
SMOOTHERS = {"extended": inference.extended_kalman_smoother, "unscented": inference.unscented_kalman_smoother}
LENGTHS, GROWTH = cases((200, 1000, 100_000)), sized((10**4, 10**5, 10**6), (10, 100, 1000))


def functions(library: Any, array: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    drift, pull, stack = array(DRIFT), array(PULL), np.array if library is np else library.stack
    return lambda x: drift @ x + pull, lambda x: stack([library.hypot(x[0], x[1]), library.arctan2(x[1], x[0])])


def radar() -> models.StateSpace:
    f, h = functions(torch, torch.tensor)
    noise = {"transition_cov": MANOEUVRES, "observation_cov": SENSOR_NOISE}
    return models.StateSpace(transition=f, observation=h, initial_mean=START, initial_cov=START_COV, **noise)


def simulated(steps: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.multivariate_normal(PULL, MANOEUVRES, steps)
    x[0] = rng.multivariate_normal(START, START_COV)
    for step in range(1, steps):
        x[step] += DRIFT @ x[step - 1]
    exact = np.stack([np.hypot(x[:, 0], x[:, 1]), np.arctan2(x[:, 1], x[:, 0])], 1)
    return x, exact + rng.multivariate_normal([0, 0], SENSOR_NOISE, steps)


def with_filterpy(kind: str, y: np.ndarray) -> np.ndarray:
    """Its Jacobians are written by hand."""
    from filterpy.kalman import ExtendedKalmanFilter, MerweScaledSigmaPoints, UnscentedKalmanFilter

    def jacobian(x: np.ndarray) -> np.ndarray:
        square = x[0] ** 2 + x[1] ** 2
        return np.array([[x[0] / square**0.5, x[1] / square**0.5, 0, 0], [-x[1] / square, x[0] / square, 0, 0]])

    (f, h), points, means = functions(np, np.array), MerweScaledSigmaPoints(4, 1.0, 2.0, 0.0), []
    if kind == "extended":
        peer, moves, reads = ExtendedKalmanFilter(4, 2), {"u": PULL}, (jacobian, h)
        peer.F, peer.B = DRIFT, 1.0
    else:
        peer, moves, reads = UnscentedKalmanFilter(4, 2, 1.0, h, lambda x, _: f(x), points), {}, ()
    peer.x, peer.P, peer.Q, peer.R = START.copy(), START_COV.copy(), MANOEUVRES, SENSOR_NOISE
    for step, reading in enumerate(y):
        if step:
            peer.predict(**moves)
        elif kind == "unscented":  # it places its points only when it predicts
            peer.sigmas_f = points.sigma_points(peer.x, peer.P)
        peer.update(reading, *reads)
        means.append(peer.x.copy())
    return np.array(means)


def with_dynamax(kind: str, y: np.ndarray, *, smoothed: bool = False) -> Callable[[], Any]:
    """Compiled by JAX, in float64, and asked only for what dubio gives."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax import nonlinear_gaussian_ssm as peer

    (f, h), array = functions(jax.numpy, jax.numpy.array), jax.numpy.array
    model = peer.ParamsNLGSSM(array(START), array(START_COV), f, array(MANOEUVRES), h, array(SENSOR_NOISE))
    method = getattr(peer, f"{kind}_kalman_{'smoother' if smoothed else 'filter'}")
    settings, stem = (
        [peer.UKFHyperParams(1.0, 2.0, 0.0)] * (kind == "unscented"),
        "smoothed" if smoothed else "filtered",
    )

    @jax.jit
    def run(readings: Any) -> Any:
        found = method(model, readings, *settings)
        return getattr(found, f"{stem}_means"), getattr(found, f"{stem}_covariances"), found.marginal_loglik

    readings = array(y)
    return lambda: jax.block_until_ready(run(readings))


def agreement(kind: str) -> list[str]:
    """The largest differences in the means, in standard deviations; and the mean NEES with its standard error."""
    model, y = radar(), simulated(1000)[1]
    states, smoothed = FILTERS[kind](model, y), SMOOTHERS[kind](model, y)
    pairs = [(states, with_filterpy(kind, y))]
    pairs += [(states, with_dynamax(kind, y)()[0]), (smoothed, with_dynamax(kind, y, smoothed=True)()[0])]
    gaps = [(abs(ours.mean.numpy() - np.asarray(peer)) / ours.variance.sqrt().numpy()).max() for ours, peer in pairs]
    return [f"{gap:.0e}" for gap in gaps] + [nees(partial(each[kind], model)) for each in (FILTERS, SMOOTHERS)]


def nees(method: Callable[..., Any], tracks: int = 500) -> str:
    found, tracks = [], sized(tracks, 2)
    for x, y in map(partial(simulated, 100), range(tracks)):
        errors = (states := method(y)).mean.numpy() - x
        found.append((errors * np.linalg.solve(states.covariance.numpy(), errors[..., None])[..., 0]).sum(1).mean())
    return f"{np.mean(found):.2f} ± {np.std(found) / tracks**0.5:.2f}"


def speed(kind: str, steps: int) -> list[float]:
    """Microseconds a step. filterpy is a Python loop, whose cost a step does not depend on the length."""
    y = simulated(steps)[1]
    ours, peer = partial(FILTERS[kind], radar(), y), with_dynamax(kind, y)
    with using_threads(1):
        own = best_time(ours, 0.5) / steps
    filterpy = at_best_threads(partial(with_filterpy, kind, y[:200]), 0.3) / 200
    return [1e6 * each for each in (own, filterpy, best_time(peer, 0.5) / steps)]


def speeds_on(cores: int) -> dict[str, list[float]]:
    """In a process of its own, since JAX counts the cores once and has no other setting for its threads."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return {f"{kind.title()} | {steps:,}": speed(kind, steps) for kind in FILTERS for steps in LENGTHS}


def growth() -> list[list[str]]:
    model, y, rows = radar(), simulated(GROWTH[-1])[1], []
    for method in (*FILTERS.values(), *SMOOTHERS.values()):
        times = [best_time(partial(method, model, y[:steps]), 0.1) / steps for steps in GROWTH]
        rows.append([f"`{method.__name__}`", *(f"{1e6 * each:.2f}" for each in times)])
    return rows


def others() -> str:
    model, y = radar(), simulated(1000)[1]
    live = inference.ExtendedKalmanFilter(model).step(y[0]).step(y[1])
    began = time.perf_counter()
    list(map(live.step, y[2:]))
    stepping = (time.perf_counter() - began) / len(y[2:])
    particles = best_time(partial(inference.particle_filter, model, y[:100], particles=10_000), 0.3) / 10**6
    return (
        f"A live extended filter takes {1e6 * stepping:.0f} µs a step. "
        f"The particle filter takes {1e9 * particles:.0f} ns for each particle and step, with 10,000 of them."
    )


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, chosen = Ledger(options.resume), options.only or ["agreement", "speed", "growth", "others"]
    if "agreement" in chosen:
        rows = [[kind.title(), *ledger.get(f"agreement, {kind}", partial(agreement, kind))] for kind in FILTERS]
        headings = ["filter", "filterpy", "dynamax", "dynamax, smoothed", "NEES", "NEES, smoothed"]
        show(headings, rows, "nonlinear_filters:agreement")
        swarm = partial(inference.particle_filter, radar(), particles=10_000)
        found = ledger.get("particles", partial(nees, swarm, 100))
        state(f"With 10,000 particles the NEES over 100 tracks is {found}.", "nonlinear_filters:particles")
    if "speed" in chosen:
        runs = [ledger.get(f"{n} cores", partial(in_process, __spec__.name, "cores", n))[0] for n in cases(THREADS)]
        rows = []
        for case in runs[0]:
            ours, *peers = np.min([run[case] for run in runs], 0)
            rows.append([case, *(f"{t:.2f}" for t in (ours, *peers)), *(f"{t / ours:.1f}" for t in peers)])
        headings = ["filter", "steps", "dubio", "filterpy", "dynamax", "times filterpy", "times dynamax"]
        show(headings, rows, "nonlinear_filters:speed")
    if "growth" in chosen:
        headings = ["µs a step", "10,000 steps", "100,000", "1,000,000"]
        show(headings, ledger.get("growth", growth), "nonlinear_filters:growth")
    if "others" in chosen:
        state(ledger.get("others", others), "nonlinear_filters:others")


if __name__ == "__main__":
    if sys.argv[1:2] == ["cores"]:
        print(json.dumps(speeds_on(int(sys.argv[2]))))
    else:
        main()
