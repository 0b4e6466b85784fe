"""The anytime point-based solver."""

import math
import time
from collections import defaultdict
from contextlib import suppress
from typing import Literal

import numpy as np
import torch

from dubio.agents.pomdp import first_bounds
from dubio.agents.pomdp.bounds import needed_by
from dubio.agents.pomdp.plans import BeliefPolicy, Plan
from dubio.agents.pomdp.regions import Atlas
from dubio.agents.pomdp.searches import Search
from dubio.agents.pomdp.simulation import as_pomdp
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, NonNegative, Positive, checked
from dubio.inference.programs.threads import single_threaded_blas
from dubio.models import POMDP

SearchName = Literal["mixed", "hsvi", "pbvi", "perseus"]
DEFAULT_BACKUPS = 50_000
MAX_BYTES = 2 * 2**30  # of vectors and beliefs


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

    It stops when the bounds are within `tolerance`, after `seconds` by the clock, or after `backups` lookaheads,
    whichever is first. With neither budget it makes 50,000 backups. The default tolerance is 1e-5 of the value or of
    the rewards' range, whichever is less. `search` is "hsvi", "pbvi", "perseus", or "mixed", in which HSVI takes turns
    with walks of the policy. PBVI and Perseus improve only the lower bound.
    """
    began = time.perf_counter()
    require_discounted(as_pomdp(pomdp))
    allowed = math.inf if seconds is None else checked(seconds, Positive, "seconds")
    most = checked(backups, Count, "backups") if backups is not None else None if seconds else DEFAULT_BACKUPS
    tolerance = None if tolerance is None else checked(tolerance, NonNegative, "tolerance")
    search, rng = checked(search, SearchName, "search"), numpy_stream(seed, "point-based search")

    def past(share: float) -> bool:
        return time.perf_counter() - began > share * allowed

    with single_threaded_blas(), progress("planning", most, "backup") as bar:
        blind = first_bounds.blind(pomdp, lambda: past(0.2))
        atlas = Atlas(pomdp, blind, first_bounds.informed(pomdp, lambda: past(0.5)), lambda: past(0.99))
        state = Search(atlas, tolerance, rng)
        work, history = getattr(state, search)(), [(0, state.lower, state.upper)]
        while not (state.converged or state.backups == most or atlas.late()):
            if 8 * state.numbers > MAX_BYTES:
                warn(f"planning stopped early, at the limit of {MAX_BYTES // 2**30} GiB; the bounds hold")
                break
            with suppress(TimeoutError):  # mapping a large region can take long
                next(work)
            bar.update(state.backups - bar.n)
            if state.backups > 1.05 * history[-1][0]:
                history.append((state.backups, state.lower, state.upper))
                bar.set_postfix_str(f"from {state.lower:.6g} to {state.upper:.6g}", refresh=False)
        state.measure()
    if tolerance and not (state.converged or seconds or backups):
        warn(f"after {most:,} backups the bounds are {state.upper - state.lower:.3g} apart; give seconds= or backups=")
    history = [row for row in history if row[0] < state.backups] + [(state.backups, state.lower, state.upper)]
    return Plan(
        pomdp,
        _policy(atlas),
        state.lower,
        state.upper,
        bool(state.converged),
        torch.tensor(history, dtype=torch.float64),
    )


def _policy(atlas: Atlas) -> BeliefPolicy:
    pomdp, first, alike = atlas.pomdp, atlas.first.lower, defaultdict(list)
    for alpha in needed_by([first.alphas[first.best(pomdp._start[None, first.states])[1][0]], *atlas.blind]):
        alike[id(alpha.states)].append(alpha)
    blocks = tuple(
        (alphas[0].states, np.array([alpha.vector for alpha in alphas]), np.array([alpha.action for alpha in alphas]))
        for alphas in alike.values()
    )
    return BeliefPolicy(blocks, atlas.floor, len(pomdp.states))
