"""Runs a program forwards from many sets of site values at once."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, is_deterministic

Values = dict[str, Tensor]


class _Replay(Messenger):
    def __init__(self, values: Values, simulate: bool, stop_at: Collection[str]) -> None:
        super().__init__()
        self.messages: dict[str, Message] = {}
        self._values, self._simulate, self._stop_at = values, simulate, stop_at

    def _pyro_param(self, message: Message) -> None:
        if message["name"] in self._values:
            message["value"] = self._values[message["name"]]

    def _pyro_sample(self, message: Message) -> None:
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message) or site_is_factor(message):
            return
        self.messages[name] = message
        if name in self._stop_at:
            raise _Reached
        if is_deterministic(message):
            return
        if message["value"] is None and name in self._values:
            value, shape = self._values[name], fn.batch_shape + fn.event_shape
            if value.shape != shape:
                raise InputError(
                    f"the site {name!r} was fitted with shape {tuple(value.shape)}, but now has shape {tuple(shape)}"
                )
            message["value"] = value.long() if isinstance(fn, torch.distributions.Categorical) else value
        elif message["value"] is not None and self._simulate:
            observed = torch.as_tensor(message["value"]).shape
            batch = torch.broadcast_shapes(fn.batch_shape, observed[: max(len(observed) - len(fn.event_shape), 0)])
            message["fn"], message["value"], message["is_observed"] = fn.expand(batch), None, False


class _Reached(Exception):
    """The run has come to the site that was wanted."""


def replay(
    program: Program, values: Values, *, simulate: bool = False, stop_at: Collection[str] = ()
) -> dict[str, Message]:
    """One run's sites. Latent sites take `values` where it has them; with `simulate`, observed ones are drawn anew."""
    handler = _Replay(values, simulate, stop_at)
    try:
        with handler, pyro.validation_enabled(False):
            program()
    except _Reached:
        pass
    return handler.messages


def for_each_draw(function: Callable[[Any], Values], draws: Any, count: int, description: str) -> Values:
    """`function` of each slice of `draws`, a nest of tensors with a leading axis `count`, stacked along that axis."""
    pytree = torch.utils._pytree
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # about vmap, which users did not ask for
            return torch.vmap(lambda one, _: function(one), randomness="different")(draws, torch.empty(count))
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError):
        # vmap cannot follow a branch on a value, a write in place, or some of the samplers.
        results = []
        with progress(description, count, "draw") as bar:
            for position in range(count):
                results.append(function(pytree.tree_map(lambda leaf, at=position: leaf[at], draws)))
                bar.update()
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def simulate(program: Program, draws: Values, count: int) -> Values:
    """Every site `[count, ...]`, with the latent ones in `draws` held and all others drawn."""

    def once(values: Values) -> Values:
        messages = replay(program, values, simulate=True)
        return {name: torch.as_tensor(message["value"]).double() for name, message in messages.items()}

    with torch.no_grad():
        return {name: value.contiguous() for name, value in for_each_draw(once, draws, count, "simulating").items()}
