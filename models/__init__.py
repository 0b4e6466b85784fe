"""What is believed before the data. Each model is also a Pyro program, `model.program`, for use on its own."""

from dubio.models.gaussian_process import GaussianProcess
from dubio.models.linear import LinearRegression, LogisticRegression
from dubio.models.markov_chain import MarkovChain
from dubio.models.neural_network import NeuralNetwork
from dubio.models.pyro_program import PyroProgram

__all__ = ["GaussianProcess", "LinearRegression", "LogisticRegression", "MarkovChain", "NeuralNetwork", "PyroProgram"]

from dubio.models.auto import *  # noqa
from dubio.models.features import *  # noqa
from dubio.models.state_space import *  # noqa
