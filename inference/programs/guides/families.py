"""The built-in guides: a distribution on all unconstrained coordinates at once, written as a Pyro guide."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import distributions as dist
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.nn.functional import silu

from dubio.core.errors import InputError
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.sites import Message, Sites, transform_of

HIDDEN = "_guide."  # begins the names of these guides' own parameters and sites
_FLOW_LAYERS, _FLOW_WIDTHS = 4, (16, 64)


@dataclass(frozen=True, eq=False)
class CoordinateGuide:
    """It runs the model to find each site's support, since a bound may depend on another site."""

    model: Callable[..., Any]
    layout: Layout
    family: str
    values: Values  # its parameters to begin with, and its constants

    @classmethod
    def of(
        cls, model: Callable[..., Any], sites: Sites, family: str, values: Mapping[str, Tensor]
    ) -> "CoordinateGuide":
        shapes = {name: latent.free_shape for name, latent in sites.latent.items() if not latent.discrete}
        return cls(model, Layout(shapes), family, {}).having(values)

    @classmethod
    def from_gaussian(cls, model: Callable[..., Any], sites: Sites, gaussian: Approximation) -> "CoordinateGuide":
        mean, sd, factor = gaussian
        if sd.all() and factor.shape[1] < len(mean):
            family = "low_rank" if factor.size else "mean_field"
            arrays = {"mean": mean, "sd": sd} | ({"factor": factor / sd[:, None]} if factor.size else {})
        else:
            root = gaussian.cholesky()
            lower = (root / root.diagonal()[:, None])[np.tril_indices(len(mean), -1)]
            family, arrays = "full_rank", {"mean": mean, "sd": root.diagonal(), "lower": lower}
        return cls.of(model, sites, family, {HIDDEN + name: torch.tensor(array) for name, array in arrays.items()})

    def having(self, values: Mapping[str, Tensor]) -> "CoordinateGuide":
        return replace(self, values=self.values | {k: v for k, v in values.items() if k.startswith(HIDDEN)})

    def as_flow(self) -> "CoordinateGuide":
        """A flow that begins as this Gaussian, and that works in its whitened coordinates."""
        size, own = self.layout.size, {name.removeprefix(HIDDEN): value for name, value in self.values.items()}
        root = _root(own["sd"], own["lower"]) if "lower" in own else torch.diag(own["sd"])
        if "factor" in own:
            root = torch.tensor(
                Approximation(*(v.numpy() for v in (own["mean"], own["sd"], root @ own["factor"]))).cholesky()
            )
        width = int(np.clip(2 * size, *_FLOW_WIDTHS))
        values = {"centre": own["mean"], "root": root}
        for layer in range(_FLOW_LAYERS):
            values[f"{layer}.hidden"] = torch.randn(width, size + 1) / math.sqrt(size)
            values[f"{layer}.output"] = torch.zeros(2, size, width + size + 1)
            values[f"{layer}.shape"] = torch.zeros(2, size)
        return replace(self, family="flow", values={HIDDEN + name: value for name, value in values.items()})

    def __call__(self, *args: Any, **kwargs: Any) -> Values:
        with _Placing(self.layout.split(self._point())) as placed:
            self.model(*args, **kwargs)
        if self.family != "point":
            pyro.factor(HIDDEN + "jacobian", -placed.log_jacobian, has_rsample=True)
        return placed.values

    def _parameter(self, name: str) -> Tensor:
        constraint = dist.constraints.positive if name == "sd" else dist.constraints.real
        return pyro.param(HIDDEN + name, self.values[HIDDEN + name], constraint)

    def _point(self) -> Tensor:
        if self.family == "flow":
            return self._flow()
        mean = self._parameter("mean")
        if self.family == "point":
            return mean
        sd = self._parameter("sd")
        if self.family == "full_rank":
            return _auxiliary(dist.MultivariateNormal(mean, scale_tril=_root(sd, self._parameter("lower"))))
        if self.family == "low_rank":
            return _auxiliary(dist.LowRankMultivariateNormal(mean, sd[:, None] * self._parameter("factor"), sd**2))
        return _auxiliary(dist.Normal(mean, sd).to_event(1))

    def _flow(self) -> Tensor:
        """Inverse autoregressive layers (Kingma et al., 2016), each after a sinh-arcsinh (Jones and Pewsey, 2009).

        They also have a linear path, which makes a funnel exactly.
        """
        root, size = self.values[HIDDEN + "root"], self.layout.size
        z, log_det = _auxiliary(dist.Normal(torch.zeros(size), 1.0).to_event(1)), root.diagonal().log().sum()
        for layer in range(_FLOW_LAYERS):
            hidden, output, (skew, tail) = (
                self._parameter(f"{layer}.{part}") for part in ("hidden", "output", "shape")
            )
            inner = (z.asinh() + skew) * tail.exp()
            z, log_det = inner.sinh(), log_det + (inner.cosh().log() + tail - (z * z).log1p() / 2).sum()
            # A unit sees the coordinates up to its own rank, and feeds only those after it. A constant has rank -1.
            order = torch.arange(size).flip([0] * (layer % 2))
            ranks, inputs = torch.cat([order, -torch.ones(1)]), torch.cat([z, torch.ones(1)])
            units = torch.linspace(0, max(size - 2, 0), len(hidden)).round()
            features = torch.cat([silu((hidden * (ranks <= units[:, None])) @ inputs), inputs])
            weights = output * (torch.cat([units, ranks]) < order[:, None]) / math.sqrt(size)
            shift, log_scale = (weights * features).sum(-1)
            log_scale = 5 * (log_scale / 5).tanh()
            z, log_det = shift + z * log_scale.exp(), log_det + log_scale.sum()
        pyro.factor(HIDDEN + "flow", -log_det, has_rsample=True)
        return self.values[HIDDEN + "centre"] + root @ z


def _root(sd: Tensor, lower: Tensor) -> Tensor:
    return sd[:, None] * torch.eye(len(sd)).index_put(tuple(torch.tril_indices(len(sd), len(sd), -1)), lower)


def _auxiliary(fn: Any) -> Tensor:
    return pyro.sample(HIDDEN + "coordinates", fn, infer={"is_auxiliary": True})


class _Placing(Messenger):
    """Makes each continuous latent site a point mass at its coordinates, and hides all other sites."""

    def __init__(self, coordinates: Values) -> None:
        super().__init__()
        self.values: Values = {}
        self.log_jacobian, self._coordinates = torch.zeros(()), coordinates

    def _pyro_sample(self, message: Message) -> None:
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            return
        if name not in self._coordinates:
            if message["value"] is None and getattr(fn, "has_enumerate_support", False):
                message["value"] = fn.enumerate_support()[0]
            message["stop"] = True
            return
        free, transform = self._coordinates[name], transform_of(message)
        if transform.forward_shape(free.shape) != fn.shape():
            raise InputError(f"the guide was fitted to another shape of the site {name!r} than {tuple(fn.shape())}")
        self.values[name] = value = transform(free)
        self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(free, value).sum()
        message["fn"] = dist.Delta(value, event_dim=len(fn.event_shape))
