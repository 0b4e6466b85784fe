"""Steps a second of DQN, TD3 and SAC beside Stable-Baselines3, with the same networks, batch and updates.

Each library runs its own training loop, with one update a step, and is timed from inside the environment once its
warm-up is over. They take turns, and the best of each one's rounds counts.
"""

import time
from contextlib import suppress
from functools import partial

import gymnasium
import stable_baselines3
import torch

from benchmarks.harness import THREADS, Ledger, arguments, cases, show, sized
from dubio import agents

CASES = [("DQN", "CartPole-v1", 32), ("DQN", "CartPole-v1", 256)]
CASES += [("TD3", "Pendulum-v1", 256), ("SAC", "Pendulum-v1", 256)]
WARMUP, SECONDS, ROUNDS = 100, sized(1.0, 0.1), sized(3, 1)


class Enough(Exception):
    pass


class Timed(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.steps, self.began = -WARMUP - 4, None

    def step(self, action):
        self.steps += 1
        if self.steps == 0:
            self.began = time.perf_counter()
        elif self.steps > 0 and self.steps % 2 == 0 and (spent := time.perf_counter() - self.began) > SECONDS:
            self.rate = self.steps / spent
            raise Enough
        return self.env.step(action)


def ours(name, env, width, batch):
    agent = getattr(agents, name)(hidden=(width, width), batch_size=batch, updates_per_step=1, warmup=WARMUP)
    agents.train(agent, env, 20_000)


def theirs(name, env, width, batch):
    settings = {"batch_size": batch, "learning_starts": WARMUP, "train_freq": 1, "gradient_steps": 1}
    networks = {"net_arch": [width, width]}
    getattr(stable_baselines3, name)("MlpPolicy", env, **settings, policy_kwargs=networks, device="cpu").learn(20_000)


def rate(library, name, env, width, batch):
    with Timed(gymnasium.make(env)) as timed, suppress(Enough):
        library(name, timed, width, batch)
    return timed.rate


def measure(threads, *case):
    torch.set_num_threads(threads)
    rounds = [[rate(library, *case) for library in (ours, theirs)] for _ in range(ROUNDS)]
    return [max(rates) for rates in zip(*rounds, strict=True)]


def main():
    options = arguments(__doc__, needs_data=False)
    ledger, rows = Ledger(options.resume), []
    for name, env, batch in cases(CASES):
        for width in cases((64, 256)) if name in (options.only or [name]) else ():
            settings = [(threads, name, env, width, batch) for threads in THREADS]
            runs = [ledger.get(f"model-free speed {case}", partial(measure, *case)) for case in settings]
            mine, peer = zip(*runs, strict=True)
            rates = (" / ".join(f"{rate:,.0f}" for rate in side) for side in (mine, peer))
            rows.append([name, width, batch, *rates, f"{max(mine) / max(peer):.1f}"])
    headings = ["Agent", "Width", "Batch", "dubio, on 1 / 2 threads", "SB3", "Ratio of the better ones"]
    show(headings, rows, "model_free_speed:rates")


if __name__ == "__main__":
    main()
