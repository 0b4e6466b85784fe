"""What is believed before the data. Each model is also a Pyro program, `model.program`, for use on its own."""

from dubio.core.protocols import Model
from dubio.models import kernels
from dubio.models.auto import Auto
from dubio.models.features import PeriodicFeatures, PolynomialFeatures, RadialFeatures
from dubio.models.gp.gpytorch_model import GPyTorchModel
from dubio.models.gp.process import GaussianProcess
from dubio.models.gp.scalable import LocalGP, RandomFeatureGP, SparseGP
from dubio.models.linear import LinearRegression, LogisticRegression
from dubio.models.markov_chain import MarkovChain
from dubio.models.mdp import MDP
from dubio.models.neural_network import NeuralNetwork
from dubio.models.pomdp import POMDP
from dubio.models.pyro_program import PyroProgram
from dubio.models.state_space import HiddenMarkov, LinearGaussian, StateSpace, Structural

__all__ = [
    "MDP",
    "POMDP",
    "Auto",
    "GPyTorchModel",
    "GaussianProcess",
    "HiddenMarkov",
    "LinearGaussian",
    "LinearRegression",
    "LocalGP",
    "LogisticRegression",
    "MarkovChain",
    "Model",
    "NeuralNetwork",
    "PeriodicFeatures",
    "PolynomialFeatures",
    "PyroProgram",
    "RadialFeatures",
    "RandomFeatureGP",
    "SparseGP",
    "StateSpace",
    "Structural",
    "kernels",
]
