"""Running a program in float64 without changing what it decides about float32 data.

A dose of 0.7 in float32 widens to 0.69999999, and is then no longer `>= 0.7`. So whatever is computed from such data
alone also carries the value that plain torch would have, and comparisons, rounding and casts are made on that.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dubio.compiler.tracing import TRACER

NARROW = (torch.float16, torch.bfloat16, torch.float32)
_ROUNDING = re.compile(
    r"(floor|ceil|round|trunc|fix|frac|sign|sgn|heaviside|fmod|remainder|floor_divide|__r?(mod|floordiv)__)$"
)
_RANDOM = re.compile(r"rand|normal$|bernoulli|poisson|nomial|gamma$|dirichlet|dropout|empty")
_IN_PLACE = re.compile(r"[a-z].*_$|__i(?!nv|nd|nt|ter)|__set")


class _Mark(NamedTuple):
    """On a tensor that plain torch would hold in float32: one made from float32 data, literals and whole numbers."""

    plain: Tensor | None  # its value there, if that is not just this one rounded
    is_data: bool  # literals alone decide nothing in float32, so that a program without such data runs in float64
    version: int  # a write in place, through any view, leaves the mark behind


def _marked(tensor: Tensor, plain: Tensor | None, is_data: bool) -> Tensor:
    tensor._dubio_mark = _Mark(plain, is_data, _version(tensor))  # type: ignore[attr-defined]
    return tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _mark_of(tensor: Tensor) -> _Mark | None:
    mark = getattr(tensor, "_dubio_mark", None)
    return mark if mark and mark.version == _version(tensor) else None


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor) and (mark := _mark_of(value)):
        return value.float() if mark.plain is None else mark.plain
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _floats(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            yield value
        elif type(value) in (list, tuple):
            yield from _floats(value)


def widened(tensor: Tensor) -> Tensor:
    with torch.enable_grad():  # the copy outlives any no_grad block that it is first needed in
        wide = tensor.double()
    return _marked(wide, tensor, True) if tensor.dtype in NARROW and not tensor.requires_grad else wide


def widen_all(fn: Any) -> None:
    """Shows `Float64Mode` the float32 tensors of a distribution that was built outside it, as a draw from it would."""
    for part in vars(fn).values():
        if isinstance(part, torch.distributions.Distribution):
            widen_all(part)
        elif isinstance(part, Tensor):
            with torch._C.DisableTorchFunction():
                is_narrow = part.dtype in NARROW
            if is_narrow:
                part.double()


def as_discrete(value: Tensor) -> Tensor:
    """A discrete site's value can tie with float32 data, as a continuous one cannot."""
    return _marked(value, None, False) if value.is_floating_point() else value


class Marks(NamedTuple):
    """The marks of some tensors, apart from their values, so that a loop can carry both as ordinary tensors."""

    are_data: list[bool | None]  # None where there is no mark

    @classmethod
    def taken(cls, tensors: list[Tensor]) -> tuple[list[Tensor], "Marks"]:
        """The tensors, followed by the plain values of those that are marked."""
        marks = list(map(_mark_of, tensors))
        plain = [_plain(tensor) for tensor, mark in zip(tensors, marks, strict=True) if mark]
        return [*tensors, *plain], cls([mark.is_data if mark else None for mark in marks])

    def restored(self, flat: list[Tensor]) -> list[Tensor]:
        plain, pairs = iter(flat[len(self.are_data) :]), zip(flat, self.are_data, strict=False)
        return [tensor if is_data is None else _marked(tensor, next(plain), is_data) for tensor, is_data in pairs]


def _stacked(items: Any) -> Tensor:
    """`torch.tensor` of nested lists of numbers and one-element tensors, but differentiable."""
    if type(items) in (list, tuple):
        return torch.stack([_stacked(item) for item in items])
    return items.reshape(()) if isinstance(items, Tensor) else torch.tensor(items)


def _is_list_of_scalars(items: Any) -> bool:
    leaves = tree_leaves(items) if type(items) in (list, tuple) else []
    tensors = [leaf for leaf in leaves if not isinstance(leaf, int | float)]
    return bool(tensors) and all(isinstance(tensor, Tensor) and tensor.numel() == 1 for tensor in tensors)


def float32_check(check: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """For a constraint whose tolerance follows the type of the value, which float32 data would miss once widened."""

    def narrowed(constraint: Any, value: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return check(constraint, value.float())

    return narrowed


class Float64Mode(TorchFunctionMode):
    """If it `compares`, then `matters` says afterwards whether the run would have gone otherwise without this mode."""

    def __init__(self, *, has_narrow_data: bool = False, compares: bool = False) -> None:
        super().__init__()
        self.matters, self.has_narrow_data = False, has_narrow_data
        self._compares = compares
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in NARROW:
            self.matters = True
            if id(value) not in self._copies:
                self._copies[id(value)] = value, widened(value)
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype) and value in (*NARROW, torch.complex64):
            self.matters = True
            return torch.complex128 if value.is_complex else torch.float64
        if isinstance(value, Tensor) and value.dtype == torch.complex64:
            self.matters = True
            return value.to(torch.complex128)
        return type(value)(map(self._wide, value)) if type(value) in (list, tuple) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (Tensor.contiguous, Tensor.requires_grad_) and isinstance(args[0], torch.nn.Parameter):
            return func(*args, **kwargs)  # Pyro's store must get a module's own parameter, not a copy
        if (
            func in (torch.tensor, torch.as_tensor)
            and args
            and _is_list_of_scalars(args[0])
            and not kwargs.get("requires_grad")
        ):
            with self:  # torch would copy their values out, and lose the gradient
                result = _stacked(args[0])
                self.matters |= result.requires_grad
                dtype = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
                return result.to(dtype) if dtype else result
        casts = {Tensor.float: torch.float32, Tensor.double: torch.float64}
        cast = casts.get(func) or next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
        args, kwargs = self._wide(args), {key: self._wide(value) for key, value in kwargs.items()}
        result = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        results = result if type(result) is tuple else (result,)
        if not results or not isinstance(results[0], Tensor) or _RANDOM.search(name):
            return result
        if name == "broadcast_tensors":  # each result depends on one argument alone
            for tensor, broadcast in zip(args, results, strict=True):
                if tensor is not broadcast and (mark := _mark_of(tensor)):
                    _marked(broadcast, _plain(tensor).expand_as(broadcast), mark.is_data)
            return result
        if cast in NARROW and isinstance(result, Tensor) and not result.requires_grad:
            self.matters = True
            return _marked(result.view_as(result), result.to(cast), True)
        if cast is torch.float64 and isinstance(result, Tensor) and (result.ndim or isinstance(args[0], Tensor)):
            return result.view_as(result) if _mark_of(result) else result
        return self._with_plain_values(func, name, args, kwargs, result)

    def _with_plain_values(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        floats, results = list(_floats((*args, *kwargs.values()))), result if type(result) is tuple else (result,)
        if (
            _IN_PLACE.match(name)
            or results[0].is_complex()
            or not all(marks := [_mark_of(tensor) for tensor in floats])
        ):
            return result
        is_data = any(mark and mark.is_data for mark in marks)
        self.has_narrow_data |= is_data
        decides = not results[0].is_floating_point() or _ROUNDING.match(name) or kwargs.get("rounding_mode")
        plain = None
        if is_data or (self.has_narrow_data and not decides):
            with _default_type(torch.float32), suppress(RuntimeError):  # a factorisation may need float64
                plain = func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        if is_data and decides and isinstance(plain, Tensor):
            decided = widened(plain) if plain.is_floating_point() else plain
            self.matters |= self._compares and not (
                TRACER.get() is None and decided.shape == result.shape and decided.allclose(result, atol=1e-5)
            )
            return decided
        plains = plain if type(plain) is tuple else [plain] * len(results)
        for tensor, own in zip(results, plains, strict=True):
            if tensor.is_floating_point() and not tensor.requires_grad and not _mark_of(tensor):
                _marked(tensor, own, is_data)
        return result


@contextmanager
def _default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
