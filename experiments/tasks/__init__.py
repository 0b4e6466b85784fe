"""The kinds of task. Each says how to run one trial, and how to summarise and plot its trials."""

from dubio.experiments.tasks import control, forecast, optimization, regression, sampling

__all__ = ["control", "forecast", "optimization", "regression", "sampling"]
