"""The model-based agents of the shipped configs: 5 seeds, each scored on 20 fresh episodes, beside SAC.

`--only` takes the names of cases, or "picture" to draw docs/pictures/pendulum.png from the two curves.
"""

import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.harness import Ledger, arguments, show
from benchmarks.pendulum_picture import draw
from dubio import agents, models

SEEDS, EPISODES, CURVE_EPISODES = range(5), 20, 5
PICTURE = Path(__file__).parent.parent / "docs/pictures/pendulum.png"
ARM = agents.MPC(
    model=models.NeuralNetwork(hidden=(48, 48), heteroscedastic=True, prior_scale=2),
    exploration="optimism",
    optimism=2,
    terminal_value="none",
)
STANDARD_SAC = agents.SAC(
    hidden=(256, 256), batch_size=256, learning_rate=3e-4, anneal=False, target_rate=0.005, warmup=100
)


def ours(agent, env, steps, seed, episodes=EPISODES):
    began = time.process_time()
    run = agents.train(agent, env, steps, seed)
    seconds = time.process_time() - began
    returns = agents.evaluate(run.policy, env, episodes, seed).tolist()
    return {"returns": returns, "seconds": seconds, "training": [run.steps.tolist(), run.returns.tolist()]}


def our_curve(seed):
    """A run is the beginning of any longer one with its seed, so the last point is that of the case "pendulum"."""
    return {
        steps: ours(agents.MPC(), "Pendulum-v1", steps, seed, CURVE_EPISODES)["returns"] for steps in (50, 150, 300)
    }


def their_curve(seed):
    from stable_baselines3 import SAC

    # RL Zoo's tuned setting for Pendulum, which learns sooner than the default step size of 3e-4.
    model, curve = SAC("MlpPolicy", gymnasium.make("Pendulum-v1"), learning_rate=1e-3, seed=seed), {}
    for steps in (200, 600, 1000, 1600, 2200, 2600, 3000, 3500):
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        policy = lambda observation: model.predict(observation, deterministic=True)[0]  # noqa: E731
        curve[steps] = agents.evaluate(policy, "Pendulum-v1", CURVE_EPISODES, seed).tolist()
    return curve


CASES = {
    "pendulum": partial(ours, agents.MPC(), "Pendulum-v1", 600),
    "cartpole": partial(ours, agents.MPC(), "CartPole-v1", 1000),
    "mountain-car": partial(ours, agents.MPC(exploration="optimism"), "MountainCarContinuous-v0", 1500),
    "mountain-car-mean": partial(ours, agents.MPC(), "MountainCarContinuous-v0", 1500, episodes=1),
    "reacher": partial(ours, ARM, "Reacher-v5", 5000),
    "reacher-defaults": partial(ours, agents.MPC(), "Reacher-v5", 5000),
    "reacher-sac": partial(ours, agents.SAC(), "Reacher-v5", 50_000),
    "reacher-standard-sac": partial(ours, STANDARD_SAC, "Reacher-v5", 50_000),
    "actor-critic": partial(ours, agents.ModelBasedActorCritic(), "Pendulum-v1", 2000),
}


def main():
    options = arguments(__doc__, needs_data=False)
    ledger, rows = Ledger(options.resume), []

    def each_seed(name, measure):
        return [ledger.get(f"{name}, seed {seed}", partial(measure, seed)) for seed in SEEDS]

    for name, measure in CASES.items():
        if name in (options.only or [name]):
            runs = each_seed(name, measure)
            returns, seconds = (np.array([run[key] for run in runs]) for key in ("returns", "seconds"))
            means, goals = returns.mean(1), f"{(returns > 50).sum()} of {returns.size}" if "mountain" in name else ""
            each = ", ".join(f"{mean:.3g}" for mean in means)
            rows.append(
                [name, f"{measure.args[2]:,}", f"{np.median(means):.3g}", each, goals, round(np.median(seconds))]
            )
    show(["Case", "Steps", "Median", "Each seed", "Reached the goal", "CPU seconds to train"], rows)
    if "picture" in (options.only or ["picture"]):
        pairs = zip(each_seed("curve", our_curve), each_seed("pendulum", CASES["pendulum"]), strict=True)
        curves = [curve | {600: run["returns"][:CURVE_EPISODES]} for curve, run in pairs]
        draw(curves, each_seed("curve of Stable-Baselines3", their_curve), PICTURE)


if __name__ == "__main__":
    main()
