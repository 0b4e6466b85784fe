"""Exact dynamic programming over a finite horizon, by incremental pruning."""

import numpy as np

from dubio.agents.pomdp.plans import BeliefPolicy, FinitePlan
from dubio.agents.pomdp.pruning import useful
from dubio.agents.pomdp.simulation import as_pomdp, reward_scale
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.settings import Count, NonNegative, checked
from dubio.models import POMDP

MAX_NUMBERS = 2_000_000  # in one set of candidate vectors


def incremental_pruning(pomdp: POMDP, horizon: int, *, tolerance: float | None = None) -> FinitePlan:
    """The optimal policy for each of `horizon` steps, at every belief and for any discount, 1 included.

    A vector is pruned if it nowhere adds more than `tolerance`, in the units of the rewards; by default that is 1e-9
    of the largest reward, or 1e-6 of the usual gap between rewards if that is less. A step prunes 2 O times, and so
    loses at most that many tolerances. The number of vectors can grow doubly exponentially with the horizon: this is
    for small problems.
    """
    horizon, size = checked(horizon, Count, "horizon"), len(as_pomdp(pomdp).states)
    tolerance = 1e-9 * reward_scale(pomdp) if tolerance is None else checked(tolerance, NonNegative, "tolerance")
    vectors, policies = np.zeros((1, size)), list[BeliefPolicy]()
    with progress("backing up", horizon * len(pomdp.actions), "action") as bar:
        for done in range(horizon):
            options = []
            for action in range(len(pomdp.actions)):
                options.append(_backed_up(pomdp, vectors, action, tolerance, done))
                bar.update()
            vectors, actions = np.concatenate(options), np.repeat(np.arange(len(options)), [*map(len, options)])
            kept = useful(vectors, tolerance)
            vectors = vectors[kept]
            policies.append(BeliefPolicy(((np.arange(size), vectors, actions[kept]),), 0.0, size))
    return FinitePlan(pomdp, tuple(reversed(policies)))


def _backed_up(pomdp: POMDP, vectors: np.ndarray, action: int, tolerance: float, done: int) -> np.ndarray:
    """r_a + g sum_o P_a diag(O_ao) alpha_o for every choice of each alpha_o, pruned after each observation."""
    (forward, likelihoods), sums = pomdp._by_action[action], pomdp._rewards[None, :, action]
    for observation in np.flatnonzero(np.diff(likelihoods.indptr)).tolist():
        terms = pomdp.discount * pomdp._joint(np.ones(sums.shape[1]), action, observation) * vectors @ forward
        terms = terms[useful(terms, tolerance)]
        if len(sums) * terms.size > MAX_NUMBERS:
            raise InputError(
                f"a horizon of {done + 1} needs {len(sums) * len(terms):,} candidate vectors, which is past the limit "
                f"of {MAX_NUMBERS:,} numbers; shorten the horizon, raise the tolerance, or use point_based"
            )
        crossed = (sums[:, None] + terms).reshape(-1, sums.shape[1])
        sums = crossed[useful(crossed, tolerance)] if min(len(sums), len(terms)) > 1 else crossed
    return sums
