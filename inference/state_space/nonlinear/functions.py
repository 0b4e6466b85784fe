"""The user's transition and observation functions: calling them, differentiating them, and finding their angles."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dubio.compiler import branches, transforms
from dubio.core.errors import InputError, counted
from dubio.inference.programs.precision import Float64Mode

_DIFFERENCE = 6e-6  # the cube root of the rounding error, which suits central differences
_ESCAPES = {"__float__", "item", "tolist", "numpy", "__array__", "detach"}
_DATA = vars(torch._C.TensorBase)["data"].__get__
_ARCTANGENTS, _REMAINDERS = {"atan2", "arctan2", "angle"}, {"remainder", "__mod__", "fmod"}


@dataclass(frozen=True)
class StateFunction:
    """A function of one state, with `size` outputs, or any number if that is 0.

    Outputs that are angles have their full turn in `periods`. `stand_ins` replace tensors that it closes over, by id.
    """

    function: Callable[..., Any]
    name: str
    size: int
    periods: tuple[float, ...] = ()
    stand_ins: Mapping[int, Tensor] = field(default_factory=dict)

    def __call__(self, x: Tensor, extra: Tensor) -> Any:
        """A vector or a distribution. `extra` is the control or the covariates, and is passed on unless it is empty."""
        # The copies let it write into its arguments.
        arguments = (x.clone(), extra.clone()) if extra.numel() else (x.clone(),)
        with self.as_user_code():
            found = self.function(*arguments)
            if isinstance(found, Distribution):
                return found
            if isinstance(found, list | tuple) and any(isinstance(item, Tensor) for item in found):
                found = torch.cat([torch.as_tensor(item).reshape(-1) for item in found])
            try:
                vector = torch.as_tensor(found).double().clone()
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"{self.name} should return a tensor, but it returned {found!r:.80}") from None
        if vector.numel() != (self.size or vector.numel()) or not vector.numel() or vector.squeeze().ndim > 1:
            per = "state" if self.name == "transition" else "sensor"
            raise InputError(
                f"{self.name} returned shape {tuple(vector.shape)}, but it should return "
                f"{counted(self.size, 'number') if self.size else 'a flat vector'}, one for each {per}"
            )
        return vector.reshape(-1)

    def traced(self, x: Tensor, extra: Tensor) -> Tensor:
        """The vector, with both sides of any Python branch recorded if a tracer is running."""
        return branches.merged(lambda point: self(point, extra), x) if transforms.is_tracing() else self(x, extra)

    @contextmanager
    def as_user_code(self) -> Iterator[None]:
        with torch._C._EnableTorchFunction(), _WithStandIns(self.stand_ins):
            yield

    def wrapped(self, differences: Tensor) -> Tensor:
        """Differences of outputs `[..., size]`, with angles taken the short way round."""
        if not any(self.periods):
            return differences
        inverse = [1 / period if period else 0.0 for period in self.periods]
        return (
            differences - differences.new_tensor(self.periods) * (differences * differences.new_tensor(inverse)).round()
        )

    def at_points(self, points: Tensor, extra: Tensor) -> Tensor:
        """`[K, size]` at `points` `[K, N]`."""
        if transforms.is_tracing():
            return transforms.mapped(partial(self.traced, extra=extra), points)
        return torch.stack([self(point, extra) for point in points])

    def with_jacobian(self, x: Tensor, extra: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        """The value and its Jacobian. The `root` of the state's covariance gives a scale, if differences are needed."""
        if transforms.is_tracing():
            return transforms.value_and_jacobian(partial(self.traced, extra=extra), x)
        keeps_graph = torch.is_grad_enabled()
        try:
            with torch.enable_grad():
                point = x.clone() if keeps_graph and x.requires_grad else x.detach().requires_grad_()
                with _StaysInTorch():
                    value = self(point, extra)
                options: dict[str, Any] = {"retain_graph": True, "create_graph": keeps_graph, "materialize_grads": True}
                rows = [torch.autograd.grad(each, point, **options)[0] for each in value.unbind()]
            return (value if keeps_graph else value.detach()), torch.stack(rows)
        except RuntimeError:  # if the fault is the function's own, it is raised again below
            scales = torch.maximum(x.abs(), root.norm(dim=1).clamp(max=1.0)).detach()
            steps = _DIFFERENCE * scales.where(scales > 0, 1.0)
            ahead, behind = (self.at_points(x + sign * steps.diag(), extra) for sign in (1, -1))
            return self(x, extra), self.wrapped(ahead - behind).T / (2 * steps)

    def with_angles(self, listed: Sequence[int] | None, x: Tensor, extra: Tensor) -> "StateFunction":
        """With the `listed` outputs as angles in radians. If None, those that prove at `x` to be angles."""
        if listed is not None:
            if strays := [index for index in listed if index >= self.size]:
                raise InputError(
                    f"the angle {strays[0]} is not one of the outputs of {self.name}, 0 to {self.size - 1}"
                )
            return replace(self, periods=tuple(math.tau * (index in listed) for index in range(self.size)))
        with _AddedTurn(-1) as here:
            value = self(x, extra)
        if not here.abscissas or not isinstance(value, Tensor):
            return self
        with _AddedTurn(-1) as nearby:
            self(x + 1e-7 * (1 + x.abs()) * torch.arange(1.0, len(x) + 1).sqrt(), extra)
        periods = torch.zeros(self.size, dtype=torch.float64)
        for position, (a, b) in enumerate(zip(here.abscissas, nearby.abscissas, strict=False)):
            if a is not None and b is not None and a.equal(b) and (a > 0).all():  # it never comes round
                continue
            with _AddedTurn(position):
                change = (self(x, extra) - value).abs()
            for period in (math.tau, 360.0):
                periods[(change / period - 1).abs() < 1e-6] = period
        return replace(self, periods=tuple(periods.tolist()))


class _WithStandIns(Float64Mode):
    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _wide(self, value: Any) -> Any:
        return super()._wide(self._stand_ins.get(id(value), value))


class _StaysInTorch(TorchFunctionMode):
    """Raises where a value would leave autograd, which would then miss a part of the Jacobian without a word."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = getattr(func, "__name__", "") in _ESCAPES or func in (
            torch.tensor,
            Tensor.new_tensor,
            _DATA,
        )
        if leaves and any(
            isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(args[-1:] + args[:1])
        ):
            raise RuntimeError("the function leaves autograd")
        return func(*args, **(kwargs or {}))


class _AddedTurn(TorchFunctionMode):
    """Adds a full turn to the result of one arctangent or remainder. An output that gains a turn too is an angle."""

    def __init__(self, position: int) -> None:
        super().__init__()
        self._position = position
        self.abscissas: list[Tensor | None] = []  # for each call; None for a remainder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name not in _ARCTANGENTS and not (name in _REMAINDERS and len(args) == 2):
            return result
        self.abscissas.append(args[-1] if name in _ARCTANGENTS and args else None)
        return result + (math.tau if name in _ARCTANGENTS else args[1]) * (len(self.abscissas) - 1 == self._position)
