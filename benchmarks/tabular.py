"""How far each tabular agent's greedy policy is from the optimal start value, by exact evaluation."""

from functools import partial
from typing import Any

import gymnasium

from benchmarks.harness import Ledger, arguments, cases, show, sized
from dubio import agents, models

DISCOUNT, SEEDS = 0.95, cases(range(3))
CASES: dict[str, tuple[str, dict[str, Any], float, int]] = {  # the id, its options, the largest reward, and the steps
    "chain": ("dubio/Chain-v0", {}, 1, sized(20_000, 500)),
    "river": ("dubio/RiverSwim-v0", {"states": 20}, 1, 20_000),
    "FrozenLake": ("FrozenLake-v1", {}, 1, 150_000),
    "CliffWalking": ("CliffWalking-v1", {}, -1, 50_000),
    "Taxi": ("Taxi-v4", {}, 20, 250_000),
}
AGENTS = [
    agents.QLearning,
    agents.OptimisticQLearning,
    agents.EpsilonGreedyModel,
    agents.RMax,
    agents.PosteriorSampling,
]


def shortfall(kind: Any, case: str, seed: int) -> float:
    name, options, reward_max, steps = CASES[case]
    bound = {"reward_max": reward_max} if kind in (agents.OptimisticQLearning, agents.RMax) else {}
    with gymnasium.make(name, **options) as env:
        mdp, run = models.MDP.from_env(env, DISCOUNT), agents.train(kind(discount=DISCOUNT, **bound), env, steps, seed)
    best, found = agents.solve(mdp).values @ mdp.start, agents.policy_evaluation(mdp, run.policy) @ mdp.start
    return float(abs(found / best - 1))


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, table = Ledger(options.resume), []
    for case in options.only or cases(CASES):
        row = [f"`{CASES[case][0]}`" + ", 20 states" * (case in ("chain", "river")), f"{CASES[case][3]:,}"]
        for kind in AGENTS:
            names = {seed: f"tabular, {case}, {kind.kind}, {seed}" for seed in SEEDS}
            found = [ledger.get(name, partial(shortfall, kind, case, seed)) for seed, name in names.items()]
            row.append(f"{100 * max(found):.1f}%")
        table.append(row)
    show(["environment", "steps", *(f"`{kind.__name__}`" for kind in AGENTS)], table, "tabular:shortfalls")


if __name__ == "__main__":
    main()
