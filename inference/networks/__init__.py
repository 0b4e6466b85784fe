"""Every way to fit a `NeuralNetwork` but `Ensemble`. Importing a module registers it with its general method."""

from dubio.inference.networks import bayes_by_backprop, chains, langevin, laplace  # noqa: F401
from dubio.inference.networks.dropout import Dropout
from dubio.inference.networks.swag import SWAG

__all__ = ["SWAG", "Dropout"]
