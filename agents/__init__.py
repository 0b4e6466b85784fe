"""From a posterior to a decision: which label to buy, which experiment to run, which action to take."""

from dubio.agents.active import select
from dubio.agents.control.loop import Run, evaluate, train
from dubio.agents.control.mpc import MPC
from dubio.agents.control.planners import CrossEntropy
from dubio.agents.optimization.acquisitions import UCB, ExpectedImprovement, Thompson
from dubio.agents.optimization.optimizer import Optimizer
from dubio.agents.optimization.spaces import Category, Integer, Pool, Real, Space

__all__ = [
    "MPC",
    "UCB",
    "Category",
    "CrossEntropy",
    "ExpectedImprovement",
    "Integer",
    "Optimizer",
    "Pool",
    "Real",
    "Run",
    "Space",
    "Thompson",
    "evaluate",
    "select",
    "train",
]
