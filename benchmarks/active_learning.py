"""The labels that BALD and random picks need for 95% accuracy on digits, and greedy selection from a large pool."""

import resource
import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import dubio
from benchmarks.harness import Ledger, arguments, show
from dubio import agents, inference, models

SEEDS, TEST_ROWS, BATCH, TARGET = 20, 540, 20, 0.95
CANDIDATES, PICKS = 100_000, 100


def labels_needed(rule: str, seed: int) -> int:
    """The first count at which held-out accuracy reaches the target, or the whole pool if it never does."""
    x, y = load_digits(return_X_y=True)
    test, labelled, pool = np.split(np.random.default_rng(seed).permutation(len(x)), [TEST_ROWS, TEST_ROWS + BATCH])
    model, method = models.NeuralNetwork(task="classification"), inference.Ensemble(steps=400)
    while len(pool):
        posterior = dubio.fit(model, x[labelled], y[labelled], method, seed)
        predictive = posterior.predict(x[test])
        if (np.array(predictive.classes)[predictive.probs.argmax(1)] == y[test]).mean() >= TARGET:
            break
        picks = agents.select(posterior, x[pool], min(BATCH, len(pool)), rule, seed=seed * 10_000 + len(pool)).numpy()
        labelled, pool = np.append(labelled, pool[picks]), np.delete(pool, picks)
    return len(labelled)


def large_pool() -> dict[str, float]:
    rng = np.random.default_rng(0)
    x, candidates = rng.random((200, 4)), rng.random((CANDIDATES, 4))
    posterior = dubio.fit(models.GaussianProcess(), x, np.sin(5 * x).sum(1) + 0.1 * rng.normal(size=len(x)))
    agents.select(posterior, candidates[:100], 2)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    agents.select(posterior, candidates, PICKS)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"processor seconds": time.process_time() - began, "more peak memory, MiB": grown / 1024}


def main() -> None:
    ledger = Ledger(arguments(__doc__, needs_data=False).resume)
    pool = ledger.get("information gain, large pool", large_pool)
    show(
        [*pool, "a full covariance, GiB"], [[*(f"{v:.1f}" for v in pool.values()), f"{8 * CANDIDATES**2 / 2**30:.0f}"]]
    )
    needed = pd.DataFrame(
        {
            rule: ledger.get(f"digits, {rule}, seed {seed}", partial(labels_needed, rule, seed))
            for rule in ("bald", "random")
        }
        for seed in range(SEEDS)
    )
    share = needed.bald.mean() / needed.random.mean()
    error = (needed.bald - share * needed.random).sem() / needed.random.mean()
    rows = [
        [rule, f"{c.mean():.0f} ± {c.sem():.0f}", f"{c.median():.0f}", c.min(), c.max()] for rule, c in needed.items()
    ]
    show(["rule", "labels", "median", "least", "most"], rows)
    print(f"BALD needs {share:.2f} ± {error:.2f} of the labels.")


if __name__ == "__main__":
    main()
