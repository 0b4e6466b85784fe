"""Says in plain words why a set of chains should not be trusted."""

from typing import TYPE_CHECKING

import numpy as np

from dubio.core.errors import listing, warn
from dubio.inference.diagnostics.convergence import energy_fraction

if TYPE_CHECKING:
    from dubio.inference.programs.trace import Trace

_MAX_DIVERGENT_SHARE = 0.002
_MAX_R_HAT = 1.01
_MIN_ESS_PER_CHAIN = 50  # each half chain then has about 25, the fewest for which R-hat means anything
_MIN_BFMI = 0.3
_MAX_SATURATED_SHARE = 0.25


def warn_of(problems: list[str], method: object) -> None:
    if problems:
        warn(f"do not trust this {type(method).__name__} fit: " + ". Also, ".join(problems) + ".")


def chain_problems(trace: "Trace") -> list[str]:
    chains, draws = trace._shape
    labels, found = trace._diagnose_latent()
    problems = []

    def worst(badness: np.ndarray, limit: float) -> str:
        order = np.argsort(-np.nan_to_num(badness, nan=-np.inf))
        return listing([labels[i] for i in order if badness[i] > limit], 4)

    if trace.divergences > _MAX_DIVERGENT_SHARE * chains * draws:
        problems.append(
            f"{trace.divergences} of {chains * draws} trajectories diverged, so the draws miss a part of the "
            "posterior; write hierarchical effects as location + scale * a standard normal, or raise target_accept"
        )
    if draws < 4:
        return [*problems, "there are too few draws to tell whether the chains have converged"]
    if np.isnan(found.r_hat).all() and not trace.statistics.get("acceptance_rate", np.ones(1)).any():
        return [*problems, "the chains never moved"]
    ess = np.fmin(found.ess_bulk, found.ess_tail)
    # Among many parameters the largest R-hat passes 1.01 by chance: its square less 1 is about chi^2 / ESS.
    allowed = np.maximum(_MAX_R_HAT, 1 + (chains + 2 * np.log(len(labels)) + 4) / np.fmin(ess, chains * draws))
    if (found.r_hat > np.minimum(allowed, 1.05)).any():
        problems.append(
            f"the chains disagree about {worst(found.r_hat, _MAX_R_HAT)} (R-hat up to {np.nanmax(found.r_hat):.3f}); "
            "run them longer, and look for several modes or a parameter that the data do not determine"
        )
    if (ess < (enough := max(100, _MIN_ESS_PER_CHAIN * chains))).any():
        problems.append(
            f"the draws of {worst(-ess, -enough)} are worth only {np.nanmin(ess):.0f} independent ones; take more draws"
        )
    if "energy" in trace.statistics and (energy_fraction(trace.statistics["energy"].numpy()) < _MIN_BFMI).any():
        problems.append("the chains move slowly between energy levels, a sign of a funnel or of heavy tails")
    if "reached_max_treedepth" in trace.statistics and (
        trace.statistics["reached_max_treedepth"].double().mean() > _MAX_SATURATED_SHARE
    ):
        problems.append("many trajectories were cut off at max_tree_depth; the posterior may be improper")
    return problems
