"""Inference about a hidden state that moves through time."""

from dubio.inference.state_space.forward_backward import hmm_filter, hmm_smoother
from dubio.inference.state_space.gains import kalman_gains, steady_state
from dubio.inference.state_space.kalman import kalman_filter, kalman_smoother
from dubio.inference.state_space.likelihood import maximum_likelihood
from dubio.inference.state_space.online import KalmanFilter

__all__ = [
    "KalmanFilter",
    "hmm_filter",
    "hmm_smoother",
    "kalman_filter",
    "kalman_gains",
    "kalman_smoother",
    "maximum_likelihood",
    "steady_state",
]
