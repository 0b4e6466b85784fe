"""Fitting hidden Markov models beside hmmlearn, from the same start and to the same tolerance."""

import copy
import logging
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from hmmlearn import hmm

from benchmarks.harness import Ledger, arguments, at_best_threads, best_time, cases, show
from dubio import inference, models

# The family, states, sensors or symbols, steps of a sequence, sequences, and how far apart the states are.
CASES = {
    "Gaussian, 2 states, 1,000 steps": ("diag", 2, 1, 1000, 1, 2.0),
    "Gaussian, 3 states, 10,000 steps": ("diag", 3, 1, 10_000, 1, 2.0),
    "Gaussian, 3 far-apart states, 10,000 steps": ("diag", 3, 1, 10_000, 1, 6.0),
    "Gaussian, 4 states, 100,000 steps": ("diag", 4, 1, 100_000, 1, 2.0),
    "Diagonal, 12 states, 4 sensors, 20,000 steps": ("diag", 12, 4, 20_000, 1, 2.0),
    "Full, 5 states, 6 sensors, 20,000 steps": ("full", 5, 6, 20_000, 1, 1.0),
    "Categorical, 3 states, 8 symbols, 20,000 steps": ("symbols", 3, 8, 20_000, 1, 0.5),
    "Categorical, 4 states, 20 symbols, 200 sequences of 50": ("symbols", 4, 20, 50, 200, 0.5),
    "Poisson, 3 states, 10,000 steps": ("poisson", 3, 1, 10_000, 1, 2.0),
}
LENGTHS = cases((10_000, 100_000, 1_000_000))
TOLERANCE = 1e-4  # hmmlearn's, on the gain of one step; dubio's own is stricter


def problem(family: str, states: int, width: int, steps: int, count: int, gap: float, seed: int = 0) -> tuple:
    """A start near the truth for dubio, the same for hmmlearn, and the sequences."""
    rng = np.random.default_rng(seed)
    moves = 0.9 * np.eye(states) + 0.1 * rng.dirichlet(np.full(states, 2), states)
    first_moves, options = 0.7 * np.eye(states) + 0.3 / states, {"init_params": "", "n_iter": 10_000, "tol": TOLERANCE}
    if family == "symbols":
        true = rng.dirichlet(np.full(width, gap), states)
        guess, peer = (true + rng.dirichlet(np.ones(width), states)) / 2, hmm.CategoricalHMM(states, **options)
        peer.emissionprob_, peer.n_features = guess, width
    elif family == "poisson":
        rates, peer = 1 + (gap * np.arange(states) / 2 + 1) ** 2, hmm.PoissonHMM(states, **options)
        peer.lambdas_ = rates[:, None] * rng.uniform(0.7, 1.4, (states, 1))
        true, guess = dist.Poisson(torch.tensor(rates)), dist.Poisson(torch.tensor(peer.lambdas_[:, 0]))
    else:
        means = torch.tensor(gap * (np.arange(states)[:, None] if width == 1 else rng.normal(size=(states, width))))
        peer = hmm.GaussianHMM(states, family, covars_prior=0, **options)
        peer.means_ = means.numpy() + rng.normal(0, 0.5, (states, width))
        if family == "full":
            factors = torch.eye(width) + torch.tensor(np.tril(rng.normal(0, 0.4, (states, width, width)), -1))
            peer.covars_ = covariances = np.tile(2 * np.eye(width), (states, 1, 1))
            true = dist.MultivariateNormal(means, scale_tril=factors)
            guess = dist.MultivariateNormal(torch.tensor(peer.means_), torch.tensor(covariances))
        else:
            peer.covars_ = np.full((states, width), 2.0)
            true, guess = (
                dist.Normal(means, 1.0).to_event(1),
                dist.Normal(torch.tensor(peer.means_), 2**0.5).to_event(1),
            )
    peer.startprob_, peer.transmat_ = np.full(states, 1 / states), first_moves
    torch.manual_seed(seed)
    sequences = models.HiddenMarkov(transitions=moves, emissions=true).distribution(steps).sample((count,)).numpy()
    sequences = sequences.reshape(count, steps, -1).astype(int if family in ("symbols", "poisson") else float)
    return models.HiddenMarkov(transitions=first_moves, emissions=guess), peer, list(sequences)


def measure(*case: Any) -> list[float]:
    """hmmlearn gets one start, and its faster implementation, "scaling"."""
    model, peer, sequences = problem(*case)
    rows, lengths, peer.implementation = np.concatenate(sequences), list(map(len, sequences)), "scaling"
    theirs = at_best_threads(lambda: copy.deepcopy(peer).fit(rows, lengths), 0.2)
    fitted = peer.fit(rows, lengths)
    ours = [best_time(partial(inference.maximum_likelihood, model, sequences, starts=n), 0.2) for n in (None, 1)]
    gain = float(inference.maximum_likelihood(model, sequences).log_likelihood) - fitted.score(rows, lengths)
    return [*ours, theirs, gain]


def growth(steps: int) -> list[float]:
    model, _, (y,) = problem("diag", 3, 1, steps, 1, 2.0)
    calls = [
        partial(call, model, y) for call in (inference.maximum_likelihood, inference.hmm_smoother, inference.viterbi)
    ]
    return [best_time(call, 0.1) for call in calls]


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, rows, ratios = Ledger(options.resume), [], []
    logging.disable(logging.WARNING)
    for name in options.only or cases(CASES):
        ours, single, theirs, gain = ledger.get(f"hidden Markov, {name}", partial(measure, *CASES[name]))
        ratios.append((theirs / ours, theirs / single))
        times = f"{1000 * ours:.3g}", f"{1000 * theirs:.0f}"
        rows.append([name, *times, *(f"{ratio:.1f}" for ratio in ratios[-1]), f"{gain:+.4f}"])
    rows.append(["median", "", "", *(f"{median(column):.1f}" for column in zip(*ratios, strict=True)), ""])
    headings = ["problem", "dubio, ms", "hmmlearn, ms", "ratio", "ratio with `starts=1`", "gain in log likelihood"]
    show(headings, rows, "hidden_markov:fits")
    times = {steps: ledger.get(f"hidden Markov, {steps} steps", partial(growth, steps)) for steps in LENGTHS}
    rows = [[f"{steps:,}", *(f"{1000 * each:.3g}" for each in found)] for steps, found in times.items()]
    show(["steps", "fit, ms", "smoother, ms", "Viterbi, ms"], rows, "hidden_markov:growth")


if __name__ == "__main__":
    main()
