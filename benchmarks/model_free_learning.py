"""The return of each model-free agent's final policy, with its defaults: 5 seeds, each scored on 20 fresh episodes."""

import time
from functools import partial

import numpy as np

from benchmarks.harness import Ledger, arguments, cases, one_thread, show, sized
from dubio import agents

GRADIENT = ("ActorCritic", "A2C", "REINFORCE")
CASES = [
    ("DQN", "CartPole-v1", sized(50_000, 1500), 475),
    ("DQN", "Acrobot-v1", 100_000, -100),
    *((name, "Pendulum-v1", 20_000, -180) for name in ("DDPG", "TD3", "SAC")),
    *((name, "CartPole-v1", steps, 475) for steps in (100_000, 500_000) for name in GRADIENT),
]


def measure(name, env, steps, seed):
    began = time.process_time()
    run = agents.train(getattr(agents, name)(), env, steps, seed)
    seconds = time.process_time() - began
    score = agents.evaluate(run.policy, env, episodes=20, seed=seed).mean().item()
    return {"score": score, "seconds": seconds, "steps": run.steps.tolist(), "returns": run.returns.tolist()}


def first_step_at(target, run):
    """When the mean of the last 10 training episodes, exploration included, first met the target."""
    reached = np.flatnonzero(np.convolve(run["returns"], np.ones(10) / 10, "valid") >= target)
    return run["steps"][reached[0] + 9] if len(reached) else np.inf


def main():
    options = arguments(__doc__, needs_data=False)
    one_thread()
    ledger, rows = Ledger(options.resume), []
    for name, env, steps, target in cases(CASES):
        if name in (options.only or [name]):
            runs = [
                ledger.get(f"{name} on {env}, {steps} steps, seed {seed}", partial(measure, name, env, steps, seed))
                for seed in cases(range(5))
            ]
            scores, seconds = ([run[key] for run in runs] for key in ("score", "seconds"))
            first = np.median([first_step_at(target, run) for run in runs])
            met = f"{first:,.0f}" if np.isfinite(first) else "never"
            figures = [f"{np.median(scores):.0f}", ", ".join(f"{score:.0f}" for score in scores), met]
            rows.append([name, env, f"{steps:,}", target, *figures, f"{np.median(seconds):.0f}"])
    headings = ["Agent", "Environment", "Steps", "Solved at", "Median", "Each seed", "Met in training by"]
    show([*headings, "CPU seconds"], rows, "model_free_learning:returns")


if __name__ == "__main__":
    main()
