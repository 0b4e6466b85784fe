"""From a posterior to a decision: which label to buy, which experiment to run, which action to take."""
# ruff: noqa: F405

from dubio.agents.active.loop import learn_actively
from dubio.agents.active.selection import select
from dubio.agents.bandits.arms import BernoulliArms, ContextualArms, GaussianArms, ProcessArms
from dubio.agents.bandits.bandit import Bandit, EpsilonGreedy
from dubio.agents.bandits.regret import play
from dubio.agents.beliefs import *  # noqa: F403
from dubio.agents.control.evaluation import evaluate
from dubio.agents.control.loop import Run, train
from dubio.agents.model_based import *  # noqa: F403
from dubio.agents.model_free import *  # noqa: F403
from dubio.agents.optimization.acquisitions import UCB, ExpectedImprovement, Thompson
from dubio.agents.optimization.constraints import LinearConstraint, Mixture
from dubio.agents.optimization.factors import Category, Integer, Real
from dubio.agents.optimization.minimizing import minimize
from dubio.agents.optimization.optimizer import Optimizer
from dubio.agents.optimization.spaces import Pool, Space
from dubio.agents.planning import *  # noqa: F403
from dubio.agents.tabular import *  # noqa: F403

__all__ = [
    "MPC",
    "UCB",
    "Bandit",
    "BernoulliArms",
    "Category",
    "ContextualArms",
    "CrossEntropy",
    "EpsilonGreedy",
    "ExpectedImprovement",
    "GaussianArms",
    "Integer",
    "LinearConstraint",
    "Mixture",
    "Optimizer",
    "Pool",
    "ProcessArms",
    "Real",
    "Run",
    "Space",
    "Thompson",
    "evaluate",
    "learn_actively",
    "minimize",
    "play",
    "select",
    "train",
]
