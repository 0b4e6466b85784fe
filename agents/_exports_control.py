from dubio.agents.control.baselines import Fixed, Random
from dubio.agents.control.contract import check_agent
from dubio.agents.control.protocols import Agent, ExternalLearner, Learner, Policy, Setup, Transition
from dubio.agents.model_based.planners import Planner

__all__ = [
    "Agent",
    "ExternalLearner",
    "Fixed",
    "Learner",
    "Planner",
    "Policy",
    "Random",
    "Setup",
    "Transition",
    "check_agent",
]
