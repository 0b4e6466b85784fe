"""`solve` beside the fastest method of QuantEcon's DiscreteDP at the same guaranteed error, and a million states."""

import json
import resource
import sys
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import THREADS, Ledger, arguments, in_process, show, sized, state, using_threads
from benchmarks.mdp_families import FAMILIES, grid
from dubio import agents, models

TOLERANCE = 1e-6
TITLES = {
    "grid": "Slippery grid, a cost for each step",
    "grid_shuffled": "The same, with its states shuffled",
    "grid_ice": "Ice: two moves in three slip, and there are pits",
    "grid_random_rewards": "Grid with random rewards and no goal",
    "grid_0.999": "Slippery grid, 0.999",
    "random": "Random: 4 actions, 5 next states",
    "random_wide": "Random: 10 actions, 10 next states, 0.95",
    "random_0.999": "Random: 4 actions, 2 next states, 0.999",
    "deterministic": "Random and deterministic",
    "dense": "Dense, 10 actions",
    "river": "River, 0.999",
    "savings": "Savings, 400 actions, 0.96",
    "tiny": "Tiny, 0.9",
}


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
    methods = {f"k = {k}": {"method": "mpi", "k": k} for k in (20, 5, 80)}
    # Elsewhere one of its sparse factorisations, or its thousands of sweeps, takes longer than all of the above.
    if mdp.states <= 1000 or name in ("river", "deterministic"):
        methods["policy iteration"] = {"method": "pi"}
    if mdp.states <= 100:
        methods["value iteration"] = {"method": "vi"}
    runs = {label: partial(peer.solve, epsilon=TOLERANCE, max_iter=10**6, **given) for label, given in methods.items()}
    difference = float(abs(runs["k = 20"]().v - solution.values.numpy()).max())  # which also compiles it
    times = {(label, threads): _shortest(run, threads) for label, run in runs.items() for threads in THREADS}
    fastest, threads = min(times, key=times.__getitem__)
    # The machine's speed drifts, so the two take turns.
    own, other = np.min([(_shortest(ours, 2), _shortest(runs[fastest], threads)) for _ in range(2)], 0).tolist()
    return {"states": mdp.states, "dubio": own, "peer": other, "method": fastest, "difference": difference}


def _shortest(function: Any, threads: int) -> float:
    times: list[float] = []
    with using_threads(threads):
        while sum(times) < sized(0.4, 0.01):
            began = time.perf_counter()
            function()
            times.append(time.perf_counter() - began)
    return min(times)


def million() -> dict[str, float]:
    agents.solve(models.MDP(*grid(30)))
    problem, began = grid(sized(1000, 30)), time.perf_counter()
    assert agents.solve(models.MDP(*problem), TOLERANCE).error_bound <= TOLERANCE
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": time.perf_counter() - began, "gigabytes": peak / 1e9}


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, chosen = Ledger(options.resume), options.only or ["million", *sized(FAMILIES, ["tiny"])]
    if "million" in chosen:
        found = ledger.get("planning, million", lambda: in_process("benchmarks.planning", "million")[0])
        solved = f"A slippery grid of a million states is built and solved in {found['seconds']:.1f} s."
        peak = f"peaks at {found['gigabytes']:.2f} GB, which includes torch and the caller's copy of the matrix"
        state(f"{solved} The whole process {peak}.", "planning:million")
    runs = {name: ledger.get(f"planning, {name}", partial(compared, name)) for name in FAMILIES if name in chosen}
    table, ratios = [], []
    for name, found in runs.items():
        times = [f"{1000 * found[side]:,.{2 if found[side] < 0.01 else 0}f}" for side in ("dubio", "peer")]
        ratios.append(found["peer"] / found["dubio"])
        table.append([TITLES[name], f"{found['states']:,}", *times, found["method"], f"{ratios[-1]:.1f}"])
    if runs:
        table.append(["median", "", "", "", "", f"{np.median(ratios):.1f}"])
        show(["MDP", "states", "dubio, ms", "QuantEcon, ms", "its best method", "ratio"], table, "planning:solve")
        difference = max(found["difference"] for found in runs.values())
        state(f"The two sides' values never differ by more than {difference:.0e}.", "planning:difference")


if __name__ == "__main__":
    if sys.argv[1:] == ["million"]:
        print(json.dumps(million()))
    else:
        main()
