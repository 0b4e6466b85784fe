"""The entry points for a user's own Pyro program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dubio.core.isolation import isolated
from dubio.core.settings import Count, checked, not_one_of
from dubio.inference.programs import replay
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.nuts import NUTS


def sample(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    method: ProgramMethod | None = None,
    seed: int = 0,
) -> Trace:
    """Draw from the posterior of the Pyro program `program(*args, **kwargs)`.

    The program is compiled to native code where possible and runs in float64. A doubtful fit warns.

    Args:
        program: The Pyro program.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        method: Any method for programs. None is `NUTS()`.
        seed: Fixes the draws.
    """
    method = NUTS() if method is None else method
    if not isinstance(method, ProgramMethod):
        raise not_one_of(ProgramMethod, method, "the method for a Pyro program")
    return method._infer(Program(program, args, kwargs), seed)[0]


def prior_predictive(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int = 1000,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Every site `[draws, ...]` as the program generates it before any data. Observed sites are drawn too.

    Args:
        program: The Pyro program.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        draws: How many runs to make.
        seed: Fixes them.
    """
    bound = Program(program, args, kwargs)
    with isolated(seed):
        find_sites(bound)
        return replay.simulate(bound, {}, checked(draws, Count, "draws"))
