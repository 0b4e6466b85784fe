"""The model-based agents of the shipped configs: 5 seeds, each scored on 20 fresh episodes, beside SAC.

`--only` takes the names of cases, "hopper-sac", or "picture" to draw docs/pictures/pendulum.png from the two curves.
Stable-Baselines3 takes about half an hour for a seed of Hopper, so its returns are kept in model_based_peers.json.
"""

import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.harness import QUICK, Ledger, arguments, cases, one_thread, show, sized
from benchmarks.pendulum_picture import draw
from dubio import agents

SEEDS, EPISODES, CURVE_EPISODES = cases(range(5)), sized(20, 1), 5
PICTURE = Path(__file__).parent.parent / "docs/pictures/pendulum.png"
KEPT = Path(__file__).parent / "model_based_peers.json"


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


def theirs(env, stops, seed, episodes, **settings):
    """The returns of Stable-Baselines3's SAC after each number of steps in `stops`."""
    from stable_baselines3 import SAC

    model, curve = SAC("MlpPolicy", gymnasium.make(env), seed=seed, **settings), {}
    for steps in stops:
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        policy = lambda observation: model.predict(observation, deterministic=True)[0]  # noqa: E731
        curve[str(steps)] = agents.evaluate(policy, env, episodes, seed).tolist()
    return curve


def their_curve(seed):
    # RL Zoo's tuned setting for Pendulum, which learns sooner than the default step size of 3e-4.
    stops = (200, 600, 1000, 1600, 2200, 2600, 3000, 3500)
    return theirs("Pendulum-v1", stops, seed, CURVE_EPISODES, learning_rate=1e-3)


def their_hopper():
    measure = partial(theirs, "Hopper-v5", sized(range(20_000, 100_001, 20_000), [110]), 0, EPISODES)
    curve = Ledger(sized(KEPT, None)).get("Stable-Baselines3 SAC, Hopper-v5, seed 0", measure)
    means = [round(np.mean(returns)) for returns in curve.values()]
    show(["Steps", *(f"{int(steps):,}" for steps in curve)], [["Return", *means]], "model_based:hopper")


MPC, ACTOR = ("`MPC()`", agents.MPC()), ("`ModelBasedActorCritic()`", agents.ModelBasedActorCritic())
OPTIMIST = '`MPC(exploration="optimism")`', agents.MPC(exploration="optimism")
CASES = {  # the environment, the agent, its steps, and the return that is aimed at
    "pendulum": ("Pendulum-v1", MPC, 600, "-200"),
    "actor-critic": ("Pendulum-v1", ACTOR, 2000, "-180"),
    "cartpole": ("CartPole-v1", MPC, 1000, "475"),
    "mountain-car": ("MountainCarContinuous-v0", OPTIMIST, 1500, "90"),
    "acrobot": ("Acrobot-v1", MPC, 5000, "-100"),
    "reacher": ("Reacher-v5", ACTOR, 5000, "SAC's"),
    "reacher-sac": ("Reacher-v5", ("`SAC()`", agents.SAC()), 50_000, ""),
    "hopper": ("Hopper-v5", ACTOR, 20_000, "SAC's"),
}


def main():
    options = arguments(__doc__, needs_data=False)
    ledger, rows = Ledger(options.resume), []
    one_thread()

    def each_seed(name, measure):
        return [ledger.get(f"{name}, seed {seed}", partial(measure, seed)) for seed in SEEDS]

    def runs_of(name):
        env, (_, agent), steps, _ = CASES[name]
        return each_seed(name, partial(ours, agent, env, sized(steps, 160)))

    for name in cases(name for name in CASES if name in (options.only or [name])):
        env, (label, _), steps, aim = CASES[name]
        returns, seconds = (np.array([run[key] for run in runs_of(name)]) for key in ("returns", "seconds"))
        means = [
            f"{mean:,.0f}" if abs(mean) > 999 else f"{mean:.3g}"
            for mean in (np.median(returns.mean(1)), *returns.mean(1))
        ]
        found = means[0], ", ".join(means[1:]), returns.shape[1], round(np.median(seconds))
        rows.append([env, label, f"{steps:,}", aim, *found])
    headings = ["Environment", "Agent", "Steps", "Aim", "Median", "Each seed", "Episodes", "Seconds"]
    if rows:
        show(headings, rows, "model_based:returns")
    if "hopper-sac" in (options.only or ["hopper-sac"]):
        their_hopper()
    if "picture" in (options.only or ["picture"]) and not QUICK:
        pairs = zip(each_seed("curve", our_curve), runs_of("pendulum"), strict=True)
        curves = [curve | {600: run["returns"][:CURVE_EPISODES]} for curve, run in pairs]
        draw(curves, each_seed("curve of Stable-Baselines3", their_curve), PICTURE)


if __name__ == "__main__":
    main()
