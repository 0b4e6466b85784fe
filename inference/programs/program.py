"""A user's Pyro program with its arguments, run in float64 and on all of its data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from dubio.core.arrays import as_tensor, is_series, is_table
from dubio.core.errors import InputError

_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def _as_tensors(value: Any, *, convert: bool = True) -> Any:
    """Tensors become float64. With `convert`, so do numeric arrays, tables and lists. Whole numbers may be indices."""
    if type(value) is dict:
        return {key: _as_tensors(item, convert=convert) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.detach().double() if value.is_floating_point() else value
    if type(value) in (list, tuple):
        items = [_as_tensors(item, convert=convert) for item in value]
        if not convert or type(value) is tuple or not items:
            return type(value)(items)
        if all(isinstance(item, Real) for item in items):
            return _as_tensors(np.array(items))
        rows = all(type(a) is list and isinstance(b, Tensor) for a, b in zip(value, items, strict=True))
        return torch.stack(items) if rows and len({item.shape for item in items}) == 1 else items
    if convert and (isinstance(value, np.ndarray) or is_series(value) or is_table(value)):
        array = np.asarray(value)
        if dtype := {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}.get(array.dtype.kind):
            return torch.from_numpy(np.array(array, dtype=dtype, order="C"))
    return value


class _Observations(Messenger):
    """Lets `obs=` be any array or number."""

    def _pyro_sample(self, message: Any) -> None:
        if message["is_observed"] and not isinstance(message["value"], Tensor):
            value = as_tensor(message["value"], f"the observation at the site {message['name']!r}")
            labels = isinstance(message["fn"], torch.distributions.Categorical) and bool((value == value.round()).all())
            message["value"] = value.long() if labels else value


class _Float64Mode(TorchFunctionMode):
    """Widens float32 tensors that a program makes or has captured, which would otherwise round its density."""

    def __init__(self) -> None:
        super().__init__()
        self.used = False
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in _NARROW:
            self.used = True
            if id(value) not in self._copies:
                with torch.enable_grad():  # the copy outlives any no_grad block that it is first needed in
                    self._copies[id(value)] = value, value.double()
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype) and value in _NARROW:
            self.used = True
            return torch.float64
        return type(value)(map(self._wide, value)) if type(value) in (list, tuple) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.contiguous, Tensor.requires_grad_) and isinstance(args[0], torch.nn.Parameter):
            return func(*args, **(kwargs or {}))  # Pyro's store must get a module's own parameter, not a copy
        if func is Tensor.float:
            func, self.used = Tensor.double, True
        return func(*self._wide(args), **{key: self._wide(value) for key, value in (kwargs or {}).items()})


class Program:
    """Call it inside `isolated` and under handlers. `find_sites` settles how it has to be run."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not callable(function):
            raise InputError(f"the program must be a function or a module, not {function!r}")
        if not isinstance(args, tuple | list):
            raise InputError("args must be a tuple of the program's arguments; write a single one as args=(y,)")
        self.function = function
        self._given = self.arguments = tuple(args), dict(kwargs or {})
        self.subsampled: dict[str, tuple[int, int]] = {}  # each such plate's size, and the subsample size it asks for
        self._widens: bool | None = None

    def __call__(self, batch: Mapping[str, Tensor] | None = None) -> Any:
        """Run once. A subsampling plate sees the rows that `batch` gives it, or else all of them."""
        with _replacing(SubsampleMessenger, "_subsample", self._subsample(batch or {})):
            return self.subsampling()

    def forms(self) -> list[Any]:
        """The arguments as given, and as tensors."""
        return [_as_tensors(self._given, convert=convert) for convert in (False, True)]

    def with_function(self, function: Any) -> "Program":
        other = Program(function, (), None)
        other.arguments = self.arguments
        return other

    def subsampling(self) -> Any:
        """Run once, with plates that subsample as they do in plain Pyro."""
        widen, check = _Float64Mode(), Distribution._validate_sample if Distribution._validate_args else _unchecked
        with (
            _replacing(torch, "broadcast_shapes", _broadcast_shapes),
            _replacing(Distribution, "_validate_sample", check),
            nullcontext() if self._widens is False else widen,
            _Observations(),
        ):
            result = self.function(*self.arguments[0], **self.arguments[1])
        if self._widens is None:
            self._widens = widen.used
        return result

    def _subsample(self, batch: Mapping[str, Tensor]) -> Any:
        # No handler can do this: a plate rejects indices whose number differs from its own `subsample_size`.
        original = SubsampleMessenger._subsample

        def subsample(name: str, size: Any = None, wanted: Any = None, indices: Any = None, *rest: Any) -> Any:
            if size == 0:
                raise InputError(f"the plate {name!r} is empty; leave it and its sites out when it has no rows")
            if indices is None and wanted is not None and wanted < size:
                self.subsampled[name] = int(size), int(wanted)
                wanted, indices = None, batch.get(name)
            return original(name, size, wanted, indices, *rest)

        return staticmethod(subsample)


def _unchecked(distribution: Distribution, value: Tensor) -> None:
    """A distribution that was built outside the program would otherwise keep validating after that is turned off."""


def _broadcast_shapes(*shapes: Any) -> torch.Size:
    """torch's own imports SymPy, which takes longer than compiling and sampling a small program."""
    return reduce(torch._C._infer_size, (torch.Size([s] if isinstance(s, int) else s) for s in shapes), torch.Size())


@contextmanager
def _replacing(owner: Any, name: str, substitute: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, substitute)
    try:
        yield
    finally:
        setattr(owner, name, original)
