"""The kinds of task. Each says how to run one trial, and how to summarise and plot its trials."""

from dubio.experiments.tasks import active, bandit, control, forecast, optimization, regression, sampling

__all__ = ["active", "bandit", "control", "forecast", "optimization", "regression", "sampling"]
