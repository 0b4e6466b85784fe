"""The entry points for a user's own Pyro program."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dubio.core.devices import checked_device
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.settings import Count, checked, not_one_of
from dubio.inference.approximations.point import MAP
from dubio.inference.approximations.svi import SVI
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from dubio.inference.programs.trace import Trace
from dubio.inference.programs.workflow.loo import Loo, comparison
from dubio.inference.programs.workflow.predictive import simulated
from dubio.inference.samplers.nuts import NUTS

if TYPE_CHECKING:
    import pandas as pd


def checked_method(method: Any) -> ProgramMethod:
    if not isinstance(method := NUTS() if method is None else method, ProgramMethod):
        raise not_one_of(ProgramMethod, method, "the method for a Pyro program")
    return method


def sample(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    method: ProgramMethod | None = None,
    seed: int = 0,
    *,
    coords: Mapping[str, Any] | None = None,
    device: Any = "cpu",
) -> Trace:
    """Draw from the posterior of the Pyro program `program(*args, **kwargs)`.

    The program is compiled to native code where possible and runs in float64. A doubtful fit warns.

    Args:
        program: The Pyro program.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        method: Any method for programs. None is `NUTS()`.
        seed: Fixes the draws.
        coords: The labels of plates, as in `{"county": names}`, for summaries and for ArviZ.
        device: Where `SVI` and `MAP` run large dense layers while they learn parameters: "cpu", "cuda" or "cuda:N".
    """
    method, bound = checked_method(method), Program(program, args, kwargs)
    bound.device = checked_device(device)
    if bound.device.type == "cuda" and not isinstance(method, SVI | MAP):
        raise InputError(f"{type(method).__name__} runs a program on the CPU; leave out device=")
    return method._infer(bound, seed, coords=coords)[0]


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
        return simulated(bound, find_sites(bound), {}, checked(draws, Count, "draws"), is_prior=True)


def compare(traces: Mapping[str, Trace | Loo]) -> "pd.DataFrame":
    """Models of the same observations, by leave-one-out cross-validation: one row for each, the best first.

    The columns are `elpd` and its `se`; the `difference` by which it falls short of the best, with its paired
    `difference_se`; and the `weight` in the mixture of them all that predicts best (stacking; Yao et al., 2018).

    Args:
        traces: Each model's trace, or the result of its `loo()`, by name.
    """
    if (
        not isinstance(traces, Mapping)
        or len(traces) < 2
        or not all(isinstance(t, Trace | Loo) for t in traces.values())
    ):
        raise InputError('compare takes two or more traces by name, as in {"one": trace, "two": other}')
    return comparison({name: each if isinstance(each, Loo) else each.loo() for name, each in traces.items()})
