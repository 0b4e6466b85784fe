"""The networks that the contract test runs, and Auto. They are tiny, because it fits each pair three times."""

from dubio import inference, models

_NETWORKS = {
    "network": models.NeuralNetwork(hidden=(6,)),
    "network_heteroscedastic": models.NeuralNetwork(hidden=(6,), heteroscedastic=True),
    "network_classifier": models.NeuralNetwork(hidden=(6,), task="classification"),
}
# A network's predictions take about 1,000 gradients for each effective draw, and the largest of 16 R-hats stays safely
# below its limit only from about 100 of those.
CHAINS = [
    inference.NUTS(chains=1, warmup=300, draws=1000, max_tree_depth=8),
    inference.MALA(chains=1, warmup=300, draws=1000, thin=240),
]
_METHODS = [
    inference.Ensemble(steps=300),
    inference.Dropout(rate=0.1, steps=200),
    inference.SWAG(steps=200),
    inference.SVI(steps=150),
    inference.SGLD(chains=2, warmup=30, draws=40),
    *CHAINS,
]
MODELS = _NETWORKS | {"auto": models.Auto(effort=1), "auto_classifier": models.Auto(effort=1, task="classification")}
QUICKER = {(name, method.kind): method for name in _NETWORKS for method in _METHODS}
