"""The kinds of task. Each says how to run one trial, and how to summarise and plot its trials."""

from dubio.experiments.tasks import control, optimization, regression, sampling

__all__ = ["control", "optimization", "regression", "sampling"]
