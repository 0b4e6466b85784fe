"""The networks that the contract test runs."""

from dubio import inference, models

MODELS = {
    "network": models.NeuralNetwork(hidden=(16,)),
    "network_heteroscedastic": models.NeuralNetwork(hidden=(16,), heteroscedastic=True),
    "network_classifier": models.NeuralNetwork(hidden=(16,), task="classification"),
}
QUICKER = {(name, "ensemble"): inference.Ensemble(steps=300) for name in MODELS}
