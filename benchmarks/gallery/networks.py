"""Neural networks with priors on their weights."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.nn import PyroModule, PyroSample
from torch import nn

from benchmarks.gallery.example import example, flags, labels, walk


def with_priors(module):
    """Replaces each parameter of a torch module by a site with a standard normal prior."""
    pyro.nn.module.to_pyro_module_(module)
    for part in module.modules():
        for name, value in list(part.named_parameters(recurse=False)):
            setattr(part, name, PyroSample(dist.Normal(0.0, 1.0).expand(value.shape).to_event(value.dim())))
    return module


def weights(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


class Perceptron(PyroModule):
    def __init__(self, inputs, width):
        super().__init__()
        self.hidden, self.output = PyroModule[nn.Linear](inputs, width), PyroModule[nn.Linear](width, 1)
        for layer in (self.hidden, self.output):
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event(2))
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(layer.bias.shape).to_event(1))
        self.noise = PyroSample(dist.Gamma(2.0, 2.0))

    def forward(self, x, y):
        mean, noise = self.output(torch.tanh(self.hidden(x))).squeeze(-1), self.noise
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)


@example(lambda: (torch.randn(30, 3), torch.randn(30)))
def perceptron_as_a_module(x, y):
    Perceptron(3, 8)(x, y)


@example(lambda: (torch.randn(25, 4), labels(3, 25)))
def classifier_with_layer_norm(x, y):
    network = with_priors(
        nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3), nn.LogSoftmax(-1))
    )
    pyro.factor("y", -F.nll_loss(network(x), y, reduction="sum"))


@example(lambda: (torch.randn(8, 1, 8, 8), labels(2, 8)))
def convolutional_classifier(images, y):
    layers = [nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 3), nn.ELU()]
    logits = with_priors(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))(images)
    with pyro.plate("images", len(y)):
        pyro.sample("y", dist.Categorical(logits=logits), obs=y)


@example(lambda: (walk(20, 1),))
def recurrent_cell(y):
    cell, readout = nn.GRUCell(1, 3), weights("readout", 3)
    drawn = {name: weights(name, *value.shape) for name, value in cell.named_parameters()}
    hidden = torch.zeros(1, 3)
    for t in range(1, len(y)):
        hidden = torch.func.functional_call(cell, drawn, (y[t - 1 : t], hidden))
        pyro.sample(f"y_{t}", dist.Normal(hidden @ readout, 0.5).to_event(1), obs=y[t])


@example(lambda: (nn.LSTM(2, 4, batch_first=True).requires_grad_(False), torch.randn(3, 10, 2), torch.randn(3)))
def noisy_inputs_to_a_trained_lstm(network, x, y):
    outputs, _ = network(x + 0.1 * weights("errors", 3, 10, 2))
    pyro.sample("y", dist.Normal(outputs[:, -1] @ weights("readout", 4), 0.5).to_event(1), obs=y)


@example(lambda: (torch.randn(4, 5, 3), flags(4)))
def causal_attention(x, y):
    query, key, value = (x @ weights("projections", 3, 9)).chunk(3, dim=-1)
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    pyro.sample("y", dist.Bernoulli(logits=attended.mean((1, 2))).to_event(1), obs=y)


def decoder():
    layers = [nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Softplus(), nn.Unflatten(1, (2, 2, 2))]
    return nn.Sequential(*layers, nn.ConvTranspose2d(2, 1, 2, stride=2), nn.Upsample(scale_factor=2)).eval()


@example(lambda: (decoder(), flags(3, 1, 8, 8)))
def codes_of_a_trained_decoder(network, images):
    with pyro.plate("images", len(images)):
        code = pyro.sample("code", dist.Normal(torch.zeros(2), torch.ones(2)).to_event(1))
        pyro.sample("pixels", dist.Bernoulli(torch.sigmoid(network(code))).to_event(3), obs=images)
