"""A user's Pyro program with its arguments, run in float64 and on all of its data."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.distributions import constraints
from pyro.poutine.broadcast_messenger import BroadcastMessenger
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from dubio.control_flow import LOOP
from dubio.core.arrays import as_tensor, is_series, is_table
from dubio.core.devices import CPU
from dubio.core.errors import InputError
from dubio.inference.programs.parameters import Parameters
from dubio.inference.programs.precision import NARROW, Float64Mode, float32_check, widened
from dubio.inference.programs.scans import Scans

_PLATE_CONSTRUCTOR = SubsampleMessenger.__init__
_ON_SPHERE = float32_check(type(constraints.sphere).check)
_IS_CORRELATION_FACTOR = float32_check(type(constraints.corr_cholesky).check)


def _as_tensors(value: Any, *, convert: bool = True) -> Any:
    """Tensors become float64. With `convert`, so do numeric arrays, tables and lists. Whole numbers may be indices."""
    if type(value) is dict:
        return {key: _as_tensors(item, convert=convert) for key, item in value.items()}
    if isinstance(value, Tensor):
        return widened(value.detach()) if value.is_floating_point() else value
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
            narrow = array.dtype == np.float32
            return _as_tensors(torch.from_numpy(np.array(array, dtype=array.dtype if narrow else dtype, order="C")))
    return value


class _Observations(Messenger):
    """Lets `obs=` be any array or number."""

    def _pyro_sample(self, message: Any) -> None:
        if message["is_observed"] and not isinstance(message["value"], Tensor):
            value = as_tensor(message["value"], f"the observation at the site {message['name']!r}")
            labels = isinstance(message["fn"], torch.distributions.Categorical) and bool((value == value.round()).all())
            message["value"] = value.long() if labels else value


class Program:
    """Call it inside `isolated` and under handlers. `find_sites` settles how it has to be run."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        parameters: Parameters | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"the program must be a function or a module, not {function!r}")
        if not isinstance(args, tuple | list):
            raise InputError("args must be a tuple of the program's arguments; write a single one as args=(y,)")
        self.function, self.parameters = function, parameters or Parameters()
        self.given = self.arguments = tuple(args), dict(kwargs or {})
        self.subsampled: dict[str, tuple[int, int]] = {}  # each such plate's size, and the subsample size it asks for
        narrow = any(isinstance(leaf, Tensor) and leaf.dtype in NARROW for leaf in tree_leaves(self.given))
        self._mode = Float64Mode(has_narrow_data=narrow)  # of the last run
        self._needs_mode, self._is_first_run = True, False
        self.scans, self.device = Scans(), CPU  # the device is for large dense layers

    def __call__(self, batch: Mapping[str, Tensor] | None = None) -> Any:
        """Run once. A plate sees the rows that `batch` gives it, or else all of them."""
        self._mode = Float64Mode(has_narrow_data=self._mode.has_narrow_data, compares=self._is_first_run)
        check = Distribution._validate_sample if Distribution._validate_args else _unchecked
        self.scans.allowed = self._is_first_run or not torch.is_grad_enabled()
        with (
            _setting(LOOP, self.scans),
            _replacing(SubsampleMessenger, "__init__", self._plate_constructor(batch or {})),
            _replacing(torch, "broadcast_shapes", _broadcast_shapes),
            _replacing(Distribution, "_validate_sample", check),
            _replacing(type(constraints.sphere), "check", _ON_SPHERE),
            _replacing(type(constraints.corr_cholesky), "check", _IS_CORRELATION_FACTOR),
            self._mode if self._needs_mode else nullcontext(),
            self.parameters.applied(self.function, discovering=self._is_first_run),
            _Observations(),
        ):
            return self.function(*self.arguments[0], **self.arguments[1])

    def forms(self) -> list[Any]:
        """The arguments as given, and as tensors."""
        return [_as_tensors(self.given, convert=convert) for convert in (False, True)]

    def with_function(self, function: Any) -> "Program":
        """Another function of the same arguments and parameters, as a guide is."""
        return Program(function, *self.given, self.parameters)

    def on(self, args: tuple[Tensor, ...]) -> "Program":
        """The same on other float64 tensors, with no need of a first run."""
        other = copy.copy(self)
        other.given = other.arguments = args, {}
        return other

    def first_run(self, has_discrete_sites: Callable[[], bool]) -> None:
        """Watching every operation is slow, so after this run it stops unless float32 can make a difference."""
        self._needs_mode = self._is_first_run = True
        try:
            self()
        finally:
            self._is_first_run = False
        self._needs_mode = self._mode.matters or (self._mode.has_narrow_data and has_discrete_sites())

    def _plate_constructor(self, batch: Mapping[str, Tensor]) -> Any:
        # No handler can do this: a plate rejects indices whose number differs from its own `subsample_size`.
        def construct(
            plate: Any,
            name: str,
            size: Any = None,
            subsample_size: Any = None,
            subsample: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            if size == 0:
                _PLATE_CONSTRUCTOR(plate, name, None, None, None, *args, **kwargs)
                plate._indices, plate._process_message = torch.arange(0), partial(_enter_empty, plate)
                return
            if subsample is None and subsample_size is not None and subsample_size < size:
                self.subsampled[name] = int(size), int(subsample_size)
                subsample_size = None
            if name in batch:
                subsample_size, subsample = None, batch[name]
            _PLATE_CONSTRUCTOR(plate, name, size, subsample_size, subsample, *args, **kwargs)

        return construct


def _enter_empty(plate: Any, message: Any) -> None:
    """What a plate of size 0 would do to a site, if Pyro did not divide by its size."""
    message["cond_indep_stack"] = (CondIndepStackFrame(plate.name, plate.dim, 0, 0, 0), *message["cond_indep_stack"])
    BroadcastMessenger._pyro_sample(message)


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


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
