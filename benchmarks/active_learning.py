"""The labels that BALD and random picks need for 95% accuracy on digits, and greedy selection from a large pool."""

import resource
import time
from functools import partial

import numpy as np
from sklearn.datasets import load_digits

import dubio
from benchmarks.harness import Ledger, arguments, one_thread, show, sized
from dubio import agents, inference, models

SEEDS, TEST_ROWS, BATCH, TARGET = sized(20, 1), 540, 20, sized(0.95, 0.3)
BUDGETS = {"bald": sized(260, 20), "random": sized(540, 20)}
CANDIDATES, PICKS = sized(100_000, 1000), 100


def accuracies(rule: str, seed: int) -> list[float]:
    """Held-out accuracy after each batch."""
    x, y = load_digits(return_X_y=True)
    test, labelled, pool = np.split(np.random.default_rng(seed).permutation(len(x)), [TEST_ROWS, TEST_ROWS + BATCH])
    model, method = models.NeuralNetwork(task="classification"), inference.Ensemble(steps=400)
    curve = []
    while len(labelled) <= BUDGETS[rule]:
        posterior = dubio.fit(model, x[labelled], y[labelled], method, seed)
        predictive = posterior.predict(x[test])
        curve.append(float((np.array(predictive.classes)[predictive.probs.argmax(1)] == y[test]).mean()))
        picks = agents.select(posterior, x[pool], BATCH, rule, seed=seed * 10_000 + len(pool)).numpy()
        labelled, pool = np.append(labelled, pool[picks]), np.delete(pool, picks)
    return curve


def labels_needed(curves: np.ndarray) -> np.ndarray:
    """The first count at which each curve reaches the target; NaN if it does not."""
    reached = curves >= TARGET
    return np.where(reached.any(-1), BATCH * (1 + reached.argmax(-1)), np.nan)


def large_pool() -> dict[str, float]:
    rng = np.random.default_rng(0)
    x, candidates = rng.random((200, 4)), rng.random((CANDIDATES, 4))
    posterior = dubio.fit(models.GaussianProcess(), x, np.sin(5 * x).sum(1) + 0.1 * rng.normal(size=len(x)))
    agents.select(posterior, candidates[:100], 2)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    agents.select(posterior, candidates, PICKS)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"Processor seconds": time.process_time() - began, "More peak memory, MiB": grown / 1024}


def main() -> None:
    ledger = Ledger(arguments(__doc__, needs_data=False).resume)
    one_thread()
    pool = ledger.get("information gain, large pool", large_pool)
    figures = [*(f"{value:.1f}" for value in pool.values()), f"{8 * CANDIDATES**2 / 2**30:.0f}"]
    show([*pool, "A full covariance, GiB"], [figures], "active_learning:pool")
    runs = [
        {rule: ledger.get(f"digits curve, {rule}, seed {seed}", partial(accuracies, rule, seed)) for rule in BUDGETS}
        for seed in range(SEEDS)
    ]
    curves = np.array([run["bald"] for run in runs]), np.array([run["random"] for run in runs])
    resamples, rows = np.random.default_rng(0).integers(SEEDS, size=(2000, SEEDS)), []
    measures = {
        "the mean curve": lambda curve: labels_needed(curve.mean(-2)),
        "each seed, on average": lambda curve: labels_needed(curve).mean(-1),
    }
    for name, measure in measures.items():
        (bald, random), (bald_again, random_again) = map(measure, curves), (measure(c[resamples]) for c in curves)
        errors = [np.nanstd(values) for values in (bald_again, random_again, bald_again / random_again)]
        rows.append(
            [
                name,
                f"{bald:.0f} ± {errors[0]:.0f}",
                f"{random:.0f} ± {errors[1]:.0f}",
                f"{bald / random:.2f} ± {errors[2]:.2f}",
            ]
        )
    show(["Labels to reach 95%", "BALD", "Random", "Share"], rows, "active_learning:labels")


if __name__ == "__main__":
    main()
