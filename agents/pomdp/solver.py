"""Anytime point-based value iteration."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Literal

import numpy as np
import torch

from dubio.agents.pomdp import initial_bounds
from dubio.agents.pomdp.belief_search import BeliefSearch
from dubio.agents.pomdp.bounds import policy_closure
from dubio.agents.pomdp.policies import BeliefPolicy, Plan
from dubio.agents.pomdp.simulation import as_pomdp
from dubio.agents.pomdp.supports import SupportIndex
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, NonNegative, Positive, checked
from dubio.inference.programs.threads import single_threaded_blas
from dubio.models import POMDP
from dubio.native.clock import working_time

SearchName = Literal["mixed", "hsvi", "pbvi", "perseus"]
DEFAULT_BACKUPS = 50_000
MAX_BYTES = 2 * 2**30  # of vectors and beliefs
_WIDE = 0.1  # a gap between the bounds, as a share of the value


def require_discounted(pomdp: POMDP) -> None:
    if pomdp.discount == 1:
        raise InputError(
            "point_based needs a discount below 1, or values may be infinite. Set one, as with "
            "POMDP.read(path, discount=0.99), or solve a finite horizon with incremental_pruning"
        )


def point_based(
    pomdp: POMDP,
    *,
    seconds: float | None = None,
    backups: int | None = None,
    tolerance: float | None = None,
    search: SearchName = "mixed",
    seed: int = 0,
) -> Plan:
    """A policy, with bounds on the best mean discounted return from the start belief that hold whenever it stops.

    The searches follow HSVI (Smith and Simmons, 2005), PBVI (Pineau, Gordon and Thrun, 2003) and Perseus (Spaan and
    Vlassis, 2005). Here HSVI samples its observations, and the other two grow their beliefs by epsilon-greedy rollouts.

    Args:
        pomdp: The `models.POMDP`, with a discount below 1.
        seconds: A budget by the clock, not counting compilation. None sets no limit. If it runs out while the bounds
            are far apart, there is a warning.
        backups: A budget of one-step lookaheads, which repeats exactly. With neither budget it is 50,000.
        tolerance: The gap between the bounds at which it stops. None is 1e-5 of the value or of the rewards' range,
            whichever is less.
        search: "hsvi", "pbvi", "perseus", or "mixed", in which HSVI takes turns with rollouts of the policy and with
            policy iteration. PBVI and Perseus improve only the lower bound.
        seed: Fixes the beliefs that are sampled.
    """
    began = working_time()
    require_discounted(as_pomdp(pomdp))
    allowed = math.inf if seconds is None else checked(seconds, Positive, "seconds")
    most = checked(backups, Count, "backups") if backups is not None else None if seconds else DEFAULT_BACKUPS
    tolerance = None if tolerance is None else checked(tolerance, NonNegative, "tolerance")
    search, rng = checked(search, SearchName, "search"), numpy_stream(seed, "point-based search")

    def past(share: float) -> bool:
        return working_time() - began > share * allowed

    with single_threaded_blas(), progress("planning", most, "backup") as bar:
        blind = initial_bounds.blind_policy_bound(pomdp, lambda: past(0.2))
        informed = initial_bounds.fast_informed_bound(pomdp, lambda: past(0.5))
        index = SupportIndex(pomdp, blind, informed, lambda: past(0.99))
        state = BeliefSearch(index, tolerance, rng)
        work, history = getattr(state, search)(), [(0, state.lower, state.upper)]
        while not (state.converged or state.backups == most or index.timed_out()):
            if 8 * state.numbers > MAX_BYTES:
                warn(f"planning stopped early, at the limit of {MAX_BYTES // 2**30} GiB; the bounds hold")
                break
            with suppress(TimeoutError):  # mapping a large support can take long
                next(work)
            bar.update(state.backups - bar.n)
            if state.backups > 1.05 * history[-1][0]:
                history.append((state.backups, state.lower, state.upper))
                bar.set_postfix_str(f"from {state.lower:.6g} to {state.upper:.6g}", refresh=False)
        state.update_bounds()
    if tolerance and not (state.converged or seconds or backups):
        warn(f"after {most:,} backups the bounds are {state.upper - state.lower:.3g} apart; give seconds= or backups=")
    elif index.timed_out() and not state.converged and search in ("mixed", "hsvi") and _is_wide(pomdp, state):
        warn(
            f"after seconds={allowed:g} the best value is known only to lie from {state.lower:.4g} to "
            f"{state.upper:.4g}; the policy earns the first, and more seconds may find a better one"
        )
    history = [row for row in history if row[0] < state.backups] + [(state.backups, state.lower, state.upper)]
    rows = torch.tensor(history, dtype=torch.float64)
    return Plan(pomdp, _policy(index), state.lower, state.upper, bool(state.converged), rows)


def _is_wide(pomdp: POMDP, state: BeliefSearch) -> bool:
    """Beside the value, unless an offset in the rewards has made that huge or nearly zero."""
    step = np.ptp(pomdp._rewards)
    size = np.clip(max(abs(state.lower), abs(state.upper)), step / 100, step / (1 - pomdp.discount))
    return state.upper - state.lower > _WIDE * size


def _policy(index: SupportIndex) -> BeliefPolicy:
    pomdp, first, alike = index.pomdp, index.first.lower, defaultdict(list)
    for alpha in policy_closure([first.alphas[first.best(pomdp._start[None, first.states])[1][0]], *index.blind]):
        alike[id(alpha.states)].append(alpha)
    blocks = tuple(
        (alphas[0].states, np.array([alpha.vector for alpha in alphas]), np.array([alpha.action for alpha in alphas]))
        for alphas in alike.values()
    )
    return BeliefPolicy(blocks, index.floor, len(pomdp.states))
