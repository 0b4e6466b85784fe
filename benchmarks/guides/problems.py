"""Three models with their guides, each written once for Pyro and NumPyro, which share their primitives' names."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits

LATENT, HIDDEN, BATCH = 8, 64, 128


class Problem(NamedTuple):
    model: Callable[..., Any]
    guide: Callable[..., Any]
    data: tuple[Any, ...]


def in_pyro() -> SimpleNamespace:
    import pyro
    import pyro.distributions as dist

    def network(name: str, sizes: tuple[int, int, int]) -> Callable[..., Any]:
        net = torch.nn.Sequential(torch.nn.Linear(*sizes[:2]), torch.nn.ReLU(), torch.nn.Linear(*sizes[1:]))
        net.load_state_dict({key: torch.tensor(value) for key, value in _weights(sizes).items()})
        return lambda x: pyro.module(name, net)(x)

    def array(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32)

    return SimpleNamespace(ppl=pyro, dist=dist, array=array, exp=torch.exp, network=network)


def in_numpyro() -> SimpleNamespace:
    import jax
    import numpyro

    def network(name: str, sizes: tuple[int, int, int]) -> Callable[..., Any]:
        def apply(x: Any) -> Any:
            own = {key: numpyro.param(f"{name}$$${key}", value) for key, value in _weights(sizes).items()}
            return jax.nn.relu(x @ own["0.weight"].T + own["0.bias"]) @ own["2.weight"].T + own["2.bias"]

        return apply

    def array(values: Any) -> Any:
        return jax.numpy.asarray(values, "float32")

    return SimpleNamespace(ppl=numpyro, dist=numpyro.distributions, array=array, exp=jax.numpy.exp, network=network)


def _weights(sizes: tuple[int, int, int]) -> dict[str, np.ndarray]:
    """As torch initialises them."""
    rng, found = np.random.default_rng(sizes), {}
    for layer, (inputs, outputs) in zip("02", (sizes[:2], sizes[1:]), strict=True):
        for name, shape in (("weight", (outputs, inputs)), ("bias", outputs)):
            found[f"{layer}.{name}"] = rng.uniform(-1, 1, shape).astype(np.float32) / np.float32(inputs**0.5)
    return found


def _mean_field(side: SimpleNamespace, name: str, start: Any, family: str = "Normal") -> None:
    loc = side.ppl.param(f"{name}_loc", side.array(start))
    scale = side.ppl.param(
        f"{name}_scale", side.array(np.full_like(start, 0.1)), constraint=side.dist.constraints.positive
    )
    side.ppl.sample(name, getattr(side.dist, family)(loc, scale).to_event(np.ndim(start)))


def regression(side: SimpleNamespace) -> Problem:
    rng, dist = np.random.default_rng(0), side.dist
    x = rng.normal(size=(1000, 10))

    def model(x: Any, y: Any) -> None:
        weights = side.ppl.sample("weights", dist.Normal(0.0, 5.0).expand([10]).to_event(1))
        shift, noise = side.ppl.sample("shift", dist.Normal(0.0, 5.0)), side.ppl.sample("noise", dist.HalfNormal(2.0))
        with side.ppl.plate("rows", len(y)):
            side.ppl.sample("y", dist.Normal(shift + x @ weights, noise), obs=y)

    def guide(x: Any, y: Any) -> None:
        _mean_field(side, "weights", np.zeros(10))
        _mean_field(side, "shift", 0.0)
        _mean_field(side, "noise", 0.0, "LogNormal")

    return Problem(model, guide, (side.array(x), side.array(3 + x @ rng.normal(size=10) + rng.normal(0, 0.7, 1000))))


def mixture(side: SimpleNamespace) -> Problem:
    rng, dist = np.random.default_rng(0), side.dist
    y = rng.normal(rng.choice([-3.0, 0.5, 4.0], 1000, p=[0.2, 0.5, 0.3]), 0.8)

    def model(y: Any) -> None:
        shares = side.ppl.sample("shares", dist.Dirichlet(side.array(np.ones(3))))
        means = side.ppl.sample("means", dist.Normal(0.0, 5.0).expand([3]).to_event(1))
        sds = side.ppl.sample("sds", dist.LogNormal(0.0, 1.0).expand([3]).to_event(1))
        with side.ppl.plate("rows", len(y)):
            z = side.ppl.sample("z", dist.Categorical(shares), infer={"enumerate": "parallel"})
            side.ppl.sample("y", dist.Normal(means[z], sds[z]), obs=y)

    def guide(y: Any) -> None:
        counts = side.ppl.param("counts", side.array(np.full(3, 10.0)), constraint=dist.constraints.positive)
        side.ppl.sample("shares", dist.Dirichlet(counts))
        _mean_field(side, "means", np.array([-2.0, 0.0, 2.0]))
        _mean_field(side, "sds", np.zeros(3), "LogNormal")

    return Problem(model, guide, (side.array(y),))


def autoencoder(side: SimpleNamespace, batch: int | None = BATCH) -> Problem:
    dist, encode, decode = (
        side.dist,
        side.network("encoder", (64, HIDDEN, 2 * LATENT)),
        side.network("decoder", (LATENT, HIDDEN, 64)),
    )

    def model(pixels: Any) -> None:
        with side.ppl.plate("rows", len(pixels), subsample_size=batch) as rows:
            z = side.ppl.sample("z", dist.Normal(0.0, 1.0).expand([LATENT]).to_event(1))
            side.ppl.sample("pixels", dist.Bernoulli(logits=decode(z)).to_event(1), obs=pixels[rows])

    def guide(pixels: Any) -> None:
        with side.ppl.plate("rows", len(pixels), subsample_size=batch) as rows:
            code = encode(pixels[rows])
            side.ppl.sample("z", dist.Normal(code[..., :LATENT], side.exp(code[..., LATENT:])).to_event(1))

    return Problem(model, guide, (side.array(load_digits().data >= 8),))


PROBLEMS = {problem.__name__: problem for problem in (regression, mixture, autoencoder)}
