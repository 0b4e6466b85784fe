"""Pyro programs of the kinds in the Pyro, NumPyro and Stan example collections, written as modellers write them."""

from benchmarks.gallery import (
    control_flow,
    dynamics,
    ecology,
    gaussian_processes,
    hierarchical,
    markov,
    mixtures,
    multivariate,
    networks,
    regression,
    survival,
    time_series,
)
from benchmarks.gallery.example import EXAMPLES

__all__ = [
    "EXAMPLES",
    "control_flow",
    "dynamics",
    "ecology",
    "gaussian_processes",
    "hierarchical",
    "markov",
    "mixtures",
    "multivariate",
    "networks",
    "regression",
    "survival",
    "time_series",
]
