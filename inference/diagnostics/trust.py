"""Says in plain words why a set of chains should not be trusted, and what would help."""

import math
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from dubio.core.errors import listing, warn
from dubio.inference.diagnostics.causes import divergence_advice, why_chains_differ
from dubio.inference.diagnostics.convergence import diagnose, energy_fraction

if TYPE_CHECKING:
    from dubio.inference.programs.trace import Trace

MAX_DIVERGENT_SHARE = 0.002
_MAX_R_HAT, _NEVER_BY_CHANCE = 1.01, 1.05
_FALSE_ALARMS = 2e-4  # the share of sound fits that may fail the R-hat check
_MIN_ESS_PER_CHAIN = 50  # each half chain then has about 25, the fewest for which R-hat means anything
_MIN_BFMI = 0.3
_MAX_SATURATED_SHARE = 0.25


def warn_of(problems: list[str], method: object) -> None:
    if problems:
        warn(f"do not trust this {type(method).__name__} fit: " + ". Also, ".join(problems) + ".")


def allowed_r_hat(ess: np.ndarray, chains: int) -> np.ndarray:
    """What sound chains stay below in all their parameters. `2 ESS (R-hat - 1)` is about chi-square.

    Its quantile is that of Wilson and Hilferty (1931), shared among the bulk and folded R-hats of every parameter.
    """
    freedom, z = 2 * chains - 1, -NormalDist().inv_cdf(_FALSE_ALARMS / (2 * len(ess)))
    mean_square = (1 - 2 / (9 * freedom) + z * math.sqrt(2 / (9 * freedom))) ** 3
    return np.clip(1 + chains * mean_square / ess, _MAX_R_HAT, _NEVER_BY_CHANCE)


def suggests_funnel(log_densities: np.ndarray, size: int) -> bool:
    """Whether they vary far more than a Gaussian's. Shorter steps would hide divergences, yet miss the neck."""
    return bool(log_densities.var() > 3 * (size / 2 + 1))


def chain_problems(trace: "Trace") -> list[str]:
    chains, draws = trace._shape
    statistics = {name: value.numpy() for name, value in trace.statistics.items()}
    table, problems = trace._table(trace._latent), []

    def labels() -> np.ndarray:
        return np.array(trace._element_names(trace._latent))

    def worst(badness: np.ndarray, limit: float) -> str:
        order = np.argsort(-np.nan_to_num(badness, nan=-np.inf))
        return listing(labels()[order[badness[order] > limit]].tolist(), 4)

    # Chains rarely come near a funnel's neck, so there even one divergence stands for mass that they miss.
    is_funnel = "lp" in statistics and suggests_funnel(statistics["lp"], table.shape[2])
    if trace.divergences > (0 if is_funnel else MAX_DIVERGENT_SHARE * chains * draws):
        problems.append(
            f"{trace.divergences} of {chains * draws} trajectories diverged, so the draws miss a part of the "
            f"posterior; {divergence_advice(table, labels(), statistics)}"
        )
    if draws < 4:
        return [*problems, "there are too few draws to tell whether the chains have converged"]
    found = diagnose(table)
    if np.isnan(found.r_hat).all() and not statistics.get("acceptance_rate", np.ones(1)).any():
        return [*problems, "the chains never moved"]
    ess, cause = np.fmin(found.ess_bulk, found.ess_tail), None
    is_cut_off = statistics.get("reached_max_treedepth", np.zeros(1)).mean() > _MAX_SATURATED_SHARE
    # More draws are no cure for these, which have advice of their own.
    is_hindered = is_cut_off or bool(problems)
    if (found.r_hat > allowed_r_hat(np.fmin(ess, chains * draws), chains)).any():
        cause = why_chains_differ(table[..., found.r_hat > _NEVER_BY_CHANCE], statistics)
        plain = None if is_hindered else "run them longer, and look for a parameter that the data do not determine"
        problems.append(
            f"the chains disagree about {worst(found.r_hat, _MAX_R_HAT)} (R-hat up to {np.nanmax(found.r_hat):.4g})"
            + (f"; {cause or plain}" if cause or plain else "")
        )
    if cause is None and (ess < (enough := max(100, _MIN_ESS_PER_CHAIN * chains))).any():
        problems.append(
            f"the draws of {worst(-ess, -enough)} are worth only {np.nanmin(ess):.0f} independent ones"
            + "; take more draws" * (not is_hindered)
        )
    if "energy" in statistics and (energy_fraction(statistics["energy"]) < _MIN_BFMI).any():
        problems.append(
            "the chains move slowly between energy levels, a sign of a funnel or of heavy tails; write hierarchical "
            "effects as location + scale * a standard normal, or give scales lighter-tailed priors"
        )
    if is_cut_off:
        problems.append(
            "many trajectories were cut off at max_tree_depth; if every site has a proper prior, raise it or remove "
            "strong correlations, and if not, the posterior may be improper"
        )
    return problems
