"""The kinds of task. Each says how to run one trial, and how to summarise and plot its trials."""

from dubio.experiments.tasks import (
    active,
    bandit,
    control,
    exploration,
    forecast,
    mdp,
    optimization,
    pomdp,
    regression,
    sampling,
)

__all__ = [
    "active",
    "bandit",
    "control",
    "exploration",
    "forecast",
    "mdp",
    "optimization",
    "pomdp",
    "regression",
    "sampling",
]
