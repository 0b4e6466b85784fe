"""torch's random operations as pure functions of a key. They then compile, and plain torch can repeat their draws."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dubio.compiler import aten, graph
from dubio.compiler.tracing import TRACER

FIRST_KEY, KEYS = 2**52, 2**51
_TINY = torch.finfo(torch.float64).tiny
_LIBRARY = torch.library.Library("dubio", "FRAGMENT")
_OPS = torch.ops.dubio


def _evaluated(name: str, *args: Tensor) -> Tensor:
    node = aten.RULES[f"dubio.{name}"](*(graph.constant(arg.numpy(force=True)) for arg in args))
    return torch.tensor(np.array(graph.evaluate(node, {})))


_ARITIES = {"uniform": 1, "sine": 1, "stop_gradient": 1, "draw_gamma": 2, "draw_poisson": 2, "draw_binomial": 3}
for _name, _arity in _ARITIES.items():
    _LIBRARY.define(f"{_name}({', '.join(f'Tensor {arg}' for arg in 'abc'[:_arity])}) -> Tensor")
    _LIBRARY.impl(_name, partial(_evaluated, _name), "CPU")


def random_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    """`[count, 1]`."""
    return (FIRST_KEY + rng.integers(KEYS, size=(count, 1))).astype(np.float64)


class KeepingCuts(TorchFunctionMode):
    """While tracing, makes `detach` stop the gradient. The tracer alone would see only a view."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = TRACER.get()
        if func in (Tensor.detach, torch.detach) and args[0].is_floating_point() and tracer and tracer.varies(args[0]):
            return _OPS.stop_gradient(args[0])
        return func(*args, **(kwargs or {}))


class KeyedNoise(TorchDispatchMode):
    """Draws that have an axis of length `strata` are a Latin hypercube along it, unless they are made by rejection.

    If it `checks`, impossible probabilities raise as in torch. Other impossible parameters give NaN.
    """

    def __init__(self, key: Tensor, *, strata: int = 0, checks: bool = True) -> None:
        super().__init__()
        self.drew_gammas = False  # for which torch's own derivative is only approximate
        self._key, self._strata, self._checks, self._used = key, strata, checks, 0
        self._gammas: dict[int, tuple[Tensor, Tensor]] = {}  # by the storage of the Dirichlet draw that they made

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            if name == "_dirichlet_grad":  # of these draws, where torch's has the same mean but another path
                gammas = self._gammas[args[0].untyped_storage()._cdata][1]
                return torch._standard_gamma_grad(args[1], gammas) / gammas.sum(-1, True)
            if name not in _DRAWS or kwargs.get("generator") or "out" in kwargs:
                return func(*args, **kwargs)
            drawn = _DRAWS[name](self, *args, *([kwargs["p"]] if "p" in kwargs else []))
            if name.endswith("_"):
                return args[0].copy_(drawn)
            like = args[0].dtype if isinstance(args[0], Tensor) and name != "multinomial" else drawn.dtype
            return drawn.to(kwargs.get("dtype") or like)

    def counters(self, shape: Sequence[int]) -> Tensor:
        start, self._used = self._used, self._used + math.prod(shape)
        return self._key + start + torch.arange(math.prod(shape), dtype=torch.float64).reshape(shape)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        uniforms = _OPS.uniform(self.counters(shape))
        if not self._strata or self._strata not in shape:
            return uniforms
        ranks = np.random.default_rng(self._used).random(shape).argsort(list(shape).index(self._strata))
        return (uniforms + torch.from_numpy(ranks)) / self._strata

    def standard_normal(self, shape: Sequence[int]) -> Tensor:
        """Box and Muller (1958)."""
        if self._strata:
            return torch.special.ndtri(self.uniform(shape))
        radius, angle = (self.exponential(shape) * 2).sqrt(), self.uniform(shape) - 0.5
        return radius * _OPS.sine(angle)

    def exponential(self, shape: Sequence[int]) -> Tensor:
        return -self.uniform(shape).log()

    def normal(self, mean: Any, sd: Any = 1.0, size: Sequence[int] | None = None) -> Tensor:
        mean, sd = torch.broadcast_tensors(*(torch.as_tensor(each, dtype=torch.float64) for each in (mean, sd)))
        noise = self.standard_normal(mean.shape if size is None else size)
        return _OPS.stop_gradient(mean + sd.where(sd >= 0, math.nan) * noise)

    def bernoulli(self, like: Tensor, p: Any = None) -> Tensor:
        p = torch.as_tensor(like if p is None else p)
        self._require(lambda: (p >= 0) & (p <= 1))
        return self.uniform(like.shape) < p

    def multinomial(self, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
        self._require(lambda: weights >= 0)
        if count > 1 and not replacement:
            return (weights / self.exponential(weights.shape)).topk(count).indices
        totals = weights.cumsum(-1)
        places = self.uniform((*weights.shape[:-1], count)) * totals[..., -1:]
        return (totals[..., None, :-1] <= places[..., None]).sum(-1)

    def integers(self, shape: Sequence[int], *bounds: int) -> Tensor:
        low, high = (0, *bounds)[-2:]
        return ((self.uniform(shape) * (high - low)).floor() + low).long()

    def by_rejection(self, op: Any, *parameters: Tensor) -> Tensor:
        parameters = torch.broadcast_tensors(*(parameter.double() for parameter in parameters))
        self.drew_gammas |= op is _OPS.draw_gamma
        return op(self.counters(parameters[0].shape), *parameters)

    def dirichlet(self, concentration: Tensor) -> Tensor:
        gammas = self.by_rejection(_OPS.draw_gamma, concentration)
        shares = (gammas / gammas.sum(-1, True)).clamp(_TINY, 1 - 2.0**-53)
        self._gammas[shares.untyped_storage()._cdata] = shares, gammas
        return shares

    def _require(self, valid: Callable[[], Tensor]) -> None:
        if self._checks and not valid().all():
            raise ValueError("a probability is blank, or is not from 0 to 1")


# Each takes the noise, and then ATen's own positional arguments.
_DRAWS: dict[str, Callable[..., Tensor]] = {
    "rand": KeyedNoise.uniform,
    "rand_like": lambda noise, x: noise.uniform(x.shape),
    "uniform_": lambda noise, x, low=0, high=1: noise.uniform(x.shape) * (high - low) + low,
    "randn": KeyedNoise.standard_normal,
    "randn_like": lambda noise, x: noise.standard_normal(x.shape),
    "normal": KeyedNoise.normal,
    "normal_": lambda noise, x, mean=0, sd=1: noise.standard_normal(x.shape) * sd + mean,
    "log_normal_": lambda noise, x, mean=1, sd=2: (noise.standard_normal(x.shape) * sd + mean).exp(),
    "exponential_": lambda noise, x, rate=1: noise.exponential(x.shape) / rate,
    "cauchy_": lambda noise, x, median=0, scale=1: ((noise.uniform(x.shape) - 0.5) * math.pi).tan() * scale + median,
    "geometric_": lambda noise, x, p: (noise.exponential(x.shape) / -math.log1p(-p)).ceil(),
    "bernoulli": KeyedNoise.bernoulli,
    "bernoulli_": lambda noise, x, p=0.5: noise.bernoulli(x, p),
    "multinomial": KeyedNoise.multinomial,
    "randint": lambda noise, *args: noise.integers(args[-1], *args[:-1]),
    "randint_like": lambda noise, x, *bounds: noise.integers(x.shape, *bounds),
    "randperm": lambda noise, n: noise.uniform((n,)).argsort(),
    "poisson": lambda noise, rate, _=None: noise.by_rejection(_OPS.draw_poisson, rate),
    "binomial": lambda noise, n, p, _=None: noise.by_rejection(_OPS.draw_binomial, n, p),
    "_standard_gamma": lambda noise, shape, _=None: noise.by_rejection(_OPS.draw_gamma, shape),
    "_sample_dirichlet": lambda noise, concentration, _=None: noise.dirichlet(concentration),
}
