"""Smoothing a 4-state tracker beside statsmodels."""

from functools import partial

import numpy as np
import torch
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

from benchmarks.harness import Ledger, arguments, at_best_threads, best_time, show, sized, using_threads
from dubio import inference, models

STEPS = sized(100_000, 1000)
CASES = {  # the steps, the share of readings that are missing, and whether the times between them vary
    "complete": (STEPS, 0.0, False),
    "gaps": (STEPS, 0.1, False),
    "uneven": (STEPS, 0.0, True),
    "million": (10 * STEPS, 0.0, False),
    "million_gaps": (10 * STEPS, 0.1, False),
}


def tracking(steps: int, missing: float, uneven: bool) -> dict[str, float]:
    rng = np.random.default_rng(0)
    gaps = rng.uniform(0.5, 1.5, steps) if uneven else np.ones(steps)
    noise, sensor_noise = 0.1 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2)), np.array([[1, 0.3], [0.3, 2]])
    transition = np.eye(4) + np.eye(4, k=2) * (gaps[:, None, None] if uneven else 1)
    shocks = rng.multivariate_normal(np.zeros(4), noise, steps)
    velocity = shocks[:, 2:].cumsum(0) - shocks[:, 2:]
    moves = gaps[:, None] * velocity + shocks[:, :2]
    y = moves.cumsum(0) - moves + rng.multivariate_normal([0, 0], sensor_noise, steps)
    y[rng.random(y.shape) < missing] = np.nan

    def ours() -> object:
        arrays = {"transition_cov": noise, "observation_cov": sensor_noise, "initial_cov": 10}
        model = models.LinearGaussian(transition=transition, observation=np.eye(2, 4), **arrays)
        return inference.kalman_smoother(model, y)

    peer = KalmanSmoother(2, 4, nobs=steps, design=np.eye(2, 4), selection=np.eye(4), state_cov=noise)
    peer.bind(y)
    peer["transition"], peer["obs_cov"] = np.moveaxis(transition, 0, -1) if uneven else transition, sensor_noise
    peer.initialize_known(np.zeros(4), 10 * np.eye(4))
    peer.set_smoother_output(SMOOTHER_STATE | SMOOTHER_STATE_COV)

    states, expected = ours(), peer.smooth()
    assert not torch.linalg.cholesky_ex(states.covariance).info.any()
    found = {
        "means": float((abs(states.mean.numpy() - expected.smoothed_state.T) / states.variance.sqrt().numpy()).max()),
        "covariances": float(abs(states.covariance.numpy() - expected.smoothed_state_cov.T).max()),
        "likelihood": abs(float(states.log_likelihood) / expected.llf - 1),
    }
    del states, expected
    with using_threads(1):
        found["dubio"] = best_time(ours)
    found["statsmodels"] = at_best_threads(peer.smooth, 0)
    peer.filter_univariate = True
    return found | {"statsmodels": min(found["statsmodels"], at_best_threads(peer.smooth, 0))}


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, table, chosen = Ledger(options.resume), [], options.only or CASES
    for name in filter(chosen.__contains__, CASES):
        found = ledger.get(f"smoothing, {name}", partial(tracking, *CASES[name]))
        times = [f"{1000 * found[side]:,.0f}" for side in ("dubio", "statsmodels")]
        differences = [f"{found[key]:.0e}" for key in ("means", "covariances", "likelihood")]
        steps, missing, uneven = CASES[name]
        series = "A tenth of the readings missing" if missing else "A transition that varies" if uneven else "Complete"
        table.append([series, f"{steps:,}", *times, f"{found['statsmodels'] / found['dubio']:.1f}", *differences])
    headings = ["series", "steps", "dubio, ms", "statsmodels, ms", "ratio", "means", "covariances", "log likelihood"]
    show(headings, table, "kalman:smoothing")


if __name__ == "__main__":
    main()
