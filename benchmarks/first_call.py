"""Seconds for a first call in a fresh process, imports included, on an empty cache and on the one that this leaves."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import median

from benchmarks.harness import Ledger, arguments, cases, show, sized

CALLS = {
    "NUTS": """
import pyro, pyro.distributions as dist, torch, dubio
def schools(y, sd):
    mean, spread = pyro.sample("mean", dist.Normal(0.0, 5.0)), pyro.sample("spread", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        pyro.sample("y", dist.Normal(mean + spread * pyro.sample("z", dist.Normal(0.0, 1.0)), sd), obs=y)
data = torch.tensor([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
print(dubio.sample(schools, args=tuple(data)).summary())
""",
    "GP": """
import numpy as np, dubio
x = np.random.default_rng(0).normal(size=(100, 2))
y = np.sin(x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 100)
print(dubio.fit(dubio.models.GaussianProcess(), x, y).predict(x[:3]).interval(0.9))
""",
    "Kalman": """
import numpy as np
from dubio import inference, models
level = models.LinearGaussian(
    transition=1, observation=1, transition_cov=1, observation_cov=1, initial_mean=[0], initial_cov=1
)
print(inference.kalman_smoother(level, np.random.default_rng(0).normal(size=200).cumsum()))
""",
    "SAC": """
from dubio import agents
print(agents.train(agents.SAC(warmup=100), "Pendulum-v1", 300))
""",
    "MPC": """
from dubio import agents
print(agents.train(agents.MPC(random_steps=50), "Pendulum-v1", 60))
""",
}


def seconds(script: str, cache: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"DUBIO_CACHE": cache}, capture_output=True, check=True
    )
    return time.perf_counter() - began


def measure(script: str) -> list[float]:
    pairs = []
    for _ in range(sized(3, 1)):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([seconds(script, cache), seconds(script, cache)])
    return [median(times) for times in zip(*pairs, strict=True)]


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger = Ledger(options.resume)
    times = {
        name: ledger.get(f"first call, {name}", partial(measure, CALLS[name])) for name in options.only or cases(CALLS)
    }
    rows = [[name, f"{empty:.1f}", f"{warm:.1f}", f"{empty / warm:.2f}"] for name, (empty, warm) in times.items()]
    show(["call", "empty cache, s", "warm cache, s", "ratio"], rows, "first_call:times")


if __name__ == "__main__":
    main()
