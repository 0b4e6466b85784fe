"""Models of a hidden state that moves through time and is seen through noise."""

from dubio.models.state_space.hidden_markov import HiddenMarkov
from dubio.models.state_space.linear_gaussian import LinearGaussian
from dubio.models.state_space.nonlinear import StateSpace
from dubio.models.state_space.structural import Structural

__all__ = ["HiddenMarkov", "LinearGaussian", "StateSpace", "Structural"]
