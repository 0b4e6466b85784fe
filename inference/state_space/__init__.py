"""Inference about a hidden state that moves through time."""

from dubio.inference.state_space import linear_fit, structural_fit  # noqa: F401
from dubio.inference.state_space.gains import kalman_gains, steady_state
from dubio.inference.state_space.kalman import kalman_filter, kalman_smoother
from dubio.inference.state_space.likelihood import maximum_likelihood
from dubio.inference.state_space.markov import hmm_filter, hmm_smoother, viterbi
from dubio.inference.state_space.nonlinear import fitting as _fitting  # noqa: F401
from dubio.inference.state_space.nonlinear.gaussian import (
    extended_kalman_filter,
    extended_kalman_smoother,
    unscented_kalman_filter,
    unscented_kalman_smoother,
)
from dubio.inference.state_space.nonlinear.online import ExtendedKalmanFilter, UnscentedKalmanFilter
from dubio.inference.state_space.nonlinear.online_particles import ParticleFilter
from dubio.inference.state_space.nonlinear.particles import particle_filter
from dubio.inference.state_space.online import KalmanFilter

__all__ = [
    "ExtendedKalmanFilter",
    "KalmanFilter",
    "ParticleFilter",
    "UnscentedKalmanFilter",
    "extended_kalman_filter",
    "extended_kalman_smoother",
    "hmm_filter",
    "hmm_smoother",
    "kalman_filter",
    "kalman_gains",
    "kalman_smoother",
    "maximum_likelihood",
    "particle_filter",
    "steady_state",
    "unscented_kalman_filter",
    "unscented_kalman_smoother",
    "viterbi",
]
