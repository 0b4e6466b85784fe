"""The networks that the contract test runs, and Auto. They are tiny, because it fits each pair three times."""

from dubio import inference, models

_NETWORKS = {
    "network": models.NeuralNetwork(hidden=(6,)),
    "network_heteroscedastic": models.NeuralNetwork(hidden=(6,), heteroscedastic=True),
    "network_classifier": models.NeuralNetwork(hidden=(6,), task="classification"),
}
_METHODS = [
    inference.Ensemble(steps=300),
    inference.Dropout(rate=0.1, steps=200),
    inference.SWAG(steps=200),
    inference.SVI(steps=150),
    inference.SGLD(chains=2, warmup=30, draws=40),
    inference.NUTS(chains=1, warmup=200, draws=300, max_tree_depth=7),
    inference.MALA(chains=1, warmup=300, draws=1000, thin=40),
]
MODELS = _NETWORKS | {"auto": models.Auto(effort=1), "auto_classifier": models.Auto(effort=1, task="classification")}
QUICKER = {(name, method.kind): method for name in _NETWORKS for method in _METHODS}
