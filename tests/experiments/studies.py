"""Configs and users' modules that several test files share."""

import io
import time

import pandas as pd

LINEAR = """
seeds = [0, 1]

[[task]]
name = "diabetes"
kind = "regression"
data = { kind = "sklearn", name = "diabetes" }

[[task.arm]]
name = "linear"
model = { kind = "linear_regression" }
"""
OWN_FILES = {
    "constants.py": "SLOPE = 3\n",
    "offset.txt": "0.25",
    "runs.csv": "dose,batch,response\n"
    + "".join(f"{i / 7:.3f},{'ab'[i % 2]},{i % 5 + i / 3:.2f}\n" for i in range(30)),
    "lab.py": """
import os, random, signal, time
from pathlib import Path
import gymnasium, numpy as np, torch

TILT = torch.randn(1).item()
print("importing")

def measurements():
    from constants import SLOPE
    x = torch.linspace(0, 5, 20)
    return x, SLOPE * x + torch.randn(20)

def bowl(a, b):
    print("measuring")
    offset = float((Path(__file__).parent / "offset.txt").read_text())
    return (a - offset) ** 2 + (b == "y") + TILT + random.random() + np.random.rand()

class Coin(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, prize=1):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.prize * action + self.np_random.random(), True, False, {}

def dying(a, marker, always):
    if always or not Path(marker).exists():
        Path(marker).write_text(str(os.getpid()))
        os.kill(os.getppid() if Path(marker + '-parent').exists() else os.getpid(), signal.SIGKILL)
        time.sleep(600)
    return a

def waiting(a, marker):
    Path(marker).write_text(str(os.getpid()))
    time.sleep(600)
""",
}
OWN = """
seeds = [0, 1]
files = ["offset.txt"]

[[task]]
name = "generated"
kind = "regression"
data = { kind = "python", function = "lab:measurements" }
arm = [{ name = "linear", model = "linear_regression", grid = { model.prior_variance = [1, 10] } }]

[[task]]
name = "table"
kind = "regression"
data = { kind = "table", path = "runs.csv", target = "response" }
arm = [{ name = "linear", model = "linear_regression" }]

[[task]]
name = "bowl"
kind = "optimization"
objective = { kind = "function", function = "lab:bowl", factors = { a = { low = 0, high = 1 }, b = ["x", "y"] } }
budget = 4
arm = [{ name = "default" }]

[[task]]
name = "coin"
kind = "control"
environment = "lab:Coin"
options = { prize = 5 }
steps = 12
arm = [{ name = "mpc", agent = { kind = "mpc", model = "linear_regression", random_steps = 8, planner.horizon = 1 } }]
"""


def write_own_files(folder):
    folder.mkdir(exist_ok=True)
    for name, text in OWN_FILES.items():
        (folder / name).write_text(text)


def calling(function, **constants):
    """A task of one trial, which calls a function of lab.py with these constants."""
    factors = ", ".join(f"{name} = [{value}]" for name, value in constants.items())
    return f"""
[[task]]
name = "{function}-{constants.get("always", "")}"
kind = "optimization"
seeds = [0]
objective = {{ kind = "function", function = "lab:{function}", factors = {{ a = {{ low = 0, high = 1 }}, {factors} }} }}
budget = 1
arm = [{{ name = "default" }}]
"""


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def table(text):
    return pd.read_csv(io.StringIO(text))
