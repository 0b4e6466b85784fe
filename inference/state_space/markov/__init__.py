"""Fitting, decoding and forecasting for hidden Markov models."""

from dubio.inference.state_space.markov import fitting  # noqa: F401
from dubio.inference.state_space.markov.states import hmm_filter, hmm_smoother, viterbi

__all__ = ["hmm_filter", "hmm_smoother", "viterbi"]
