"""A program's unconstrained log density in plain Pyro, as Pyro's own NUTS finds it. Nothing here comes from dubio."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import biject_to
from torch.utils._pytree import tree_map

_MOST_COORDINATES = 10_000
_STEP = 1e-5


@contextmanager
def default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _FromPoint(poutine.messenger.Messenger):
    """Hands out the coordinates of a point to the continuous latent sites, in the order in which they are met."""

    def __init__(self, point: Tensor) -> None:
        super().__init__()
        self.rest, self.log_jacobian = point, 0.0

    def _pyro_sample(self, message: Any) -> None:
        fn = message["fn"]
        if message["value"] is None and not site_is_subsample(message) and not fn.has_enumerate_support:
            transform = biject_to(fn.support)
            shape = transform.inverse_shape(fn.shape())
            free, self.rest = self.rest[: math.prod(shape)].reshape(shape), self.rest[math.prod(shape) :]
            message["value"], message["is_observed"] = transform(free), True
            self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(free, message["value"]).sum()
            if message["name"].endswith("_unobserved"):  # of `obs_mask=`: the entries not in use keep their prior
                message["mask"] = None


class PlainPyro:
    """In float32 it runs the program just as its user would. In float64 the arguments are widened first."""

    def __init__(self, program: Callable[..., Any], args: tuple[Any, ...], dtype: torch.dtype) -> None:
        def cast(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(dtype) if is_float or isinstance(value, torch.nn.Module) else value

        self._program, self._args, self._dtype = program, tree_map(cast, copy.deepcopy(args)), dtype
        self._parameters: Any = None
        sites = [
            site
            for site in self._trace(_FromPoint(torch.zeros(_MOST_COORDINATES, dtype=dtype))(program)).nodes.values()
            if site["type"] == "sample"
        ]
        self._enumerates = any(not site["is_observed"] and site["fn"].has_enumerate_support for site in sites)
        frames = [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
        self._nesting = max((-frame.dim for frame in frames), default=0)

    def _log_density(self, point: Tensor) -> tuple[Tensor, Tensor]:
        handler = _FromPoint(point := point.detach().to(self._dtype).requires_grad_())
        model = handler(self._program)
        trace = self._trace(poutine.enum(config_enumerate(model), -1 - self._nesting) if self._enumerates else model)
        with default_type(self._dtype), pyro.validation_enabled(False):
            total = TraceEinsumEvaluator(trace, self._enumerates, self._nesting).log_prob(trace) + handler.log_jacobian
        assert not len(handler.rest), "the point has coordinates to spare"
        return total, point

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        total, free = self._log_density(point)
        try:
            gradient = torch.autograd.grad(total, free)[0].double()
        except NotImplementedError:  # torch lacks a derivative, so Pyro's gradient methods cannot run this program
            wide, steps = PlainPyro(self._program, self._args, torch.float64), _STEP * torch.eye(len(point)).double()
            rises = [wide._log_density(point + step)[0] - wide._log_density(point - step)[0] for step in steps]
            gradient = torch.stack(rises).detach() / (2 * _STEP)
        return total.detach().double(), gradient

    def sites(self, point: Tensor, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every site at `point`, where the discrete ones take the values that were `drawn`."""
        nodes = self._trace(_FromPoint(point.to(self._dtype))(self._program)).nodes
        discrete = {
            name: drawn[name].to(site["value"].dtype)
            for name, site in nodes.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        nodes = self._trace(_FromPoint(point.to(self._dtype))(poutine.condition(self._program, discrete))).nodes
        return {name: nodes[name]["value"].detach().double() for name in drawn}

    def _trace(self, model: Callable[..., Any]) -> Any:
        with (
            default_type(self._dtype),
            pyro.validation_enabled(False),
            pyro.get_param_store().scope(self._parameters) as self._parameters,
        ):
            return prune_subsample_sites(poutine.trace(model).get_trace(*self._args))
