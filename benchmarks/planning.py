"""`solve` beside the fastest method of QuantEcon's DiscreteDP at the same guaranteed error, and a million states."""

import json
import resource
import sys
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Ledger, arguments, in_process, show
from benchmarks.mdp_families import FAMILIES, grid
from dubio import agents, models

TOLERANCE = 1e-6


def peer_of(transitions: Any, rewards: np.ndarray, discount: float) -> Any:
    from quantecon.markov import DiscreteDP

    if transitions.ndim == 3:
        return DiscreteDP(rewards, transitions, discount)
    rows = np.flatnonzero(np.isfinite(rewards))
    return DiscreteDP(rewards.ravel()[rows], transitions[rows], discount, *np.divmod(rows, rewards.shape[1]))


def compared(name: str) -> dict[str, Any]:
    problem = FAMILIES[name]()
    mdp, peer = models.MDP(*problem), peer_of(*problem)
    solution, ours = agents.solve(mdp, TOLERANCE), partial(agents.solve, mdp, TOLERANCE)
    methods = {f"modified, k={k}": {"method": "mpi", "k": k} for k in (20, 5, 80)}
    # Elsewhere one of its sparse factorisations, or its thousands of sweeps, takes longer than all of the above.
    if mdp.states <= 1000 or name in ("river", "deterministic"):
        methods["policy iteration"] = {"method": "pi"}
    if mdp.states <= 100:
        methods["value iteration"] = {"method": "vi"}
    runs = {label: partial(peer.solve, epsilon=TOLERANCE, max_iter=10**6, **given) for label, given in methods.items()}
    difference = float(abs(runs["modified, k=20"]().v - solution.values.numpy()).max())  # which also compiles it
    times = {label: _shortest(run) for label, run in runs.items()}
    fastest = min(times, key=times.__getitem__)
    # The machine's speed drifts, so the two take turns.
    own, other = np.min([(_shortest(ours), _shortest(runs[fastest])) for _ in range(2)], 0).tolist()
    return {"states": mdp.states, "dubio": own, "peer": other, "method": fastest, "difference": difference}


def _shortest(function: Any) -> float:
    times: list[float] = []
    while sum(times) < 0.4:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def million() -> dict[str, float]:
    agents.solve(models.MDP(*grid(30)))
    problem, began = grid(1000), time.perf_counter()
    bound = agents.solve(models.MDP(*problem), TOLERANCE).error_bound
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": time.perf_counter() - began, "bound": bound, "gigabytes": peak / 1e9}


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, table, chosen = Ledger(options.resume), [], options.only or ["million", *FAMILIES]
    if "million" in chosen:
        found = ledger.get("planning, million", lambda: in_process("benchmarks.planning", "million")[0])
        row = [f"{found['seconds']:.1f}", f"{found['bound']:.1e}", f"{found['gigabytes']:.2f}"]
        show(["a million states: seconds", "error bound", "peak memory, GB"], [row])
    for name in filter(chosen.__contains__, FAMILIES):
        found = ledger.get(f"planning, {name}", partial(compared, name))
        times = [f"{1000 * found[side]:,.{2 if found[side] < 0.01 else 0}f}" for side in ("dubio", "peer")]
        ratio = f"{found['peer'] / found['dubio']:.1f}"
        table.append([name, f"{found['states']:,}", *times, found["method"], ratio, f"{found['difference']:.0e}"])
    show(["MDP", "states", "dubio, ms", "QuantEcon, ms", "its best method", "ratio", "largest difference"], table)


if __name__ == "__main__":
    if sys.argv[1:] == ["million"]:
        print(json.dumps(million()))
    else:
        main()
