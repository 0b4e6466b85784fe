"""Compares ways to choose experiments on a simulated reaction, in which hot runs in water fail."""

import math

from dubio import agents, experiments


def reaction(temperature, solvent):
    if solvent == "water" and temperature > 100:
        return None
    return {"water": 60, "ethanol": 90}[solvent] * math.exp(-(((temperature - 75) / 30) ** 2))


if __name__ == "__main__":
    factors = {"temperature": agents.Real(20, 120), "solvent": ["water", "ethanol"]}
    task = {
        "name": "reaction",
        "kind": "optimization",
        "objective": {"kind": "function", "function": reaction, "factors": factors, "maximize": True, "best": 90},
        "budget": 14,
        "noise_sd": 1.0,
        "arm": [{"name": "random", "random_every": 1}, {"name": "ucb", "acquisition": agents.UCB()}],
    }
    results = experiments.run({"seeds": range(3), "task": [task]}, "runs/reaction")
    print(results.table.query("metric == 'regret' and step == 14").groupby("arm").value.mean())
