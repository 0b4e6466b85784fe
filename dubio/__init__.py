"""Decisions under uncertainty: data becomes a posterior, and the posterior decides.

Names load on first use, so that `import dubio` does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dubio._version import __version__ as __version__
from dubio.core.errors import ConvergenceWarning, InputError, SpaceExhausted

if TYPE_CHECKING:
    from dubio import agents, experiments, inference, models
    from dubio._loading import load
    from dubio.control_flow import scan
    from dubio.core.distributions.gaussian import Gaussian
    from dubio.core.distributions.probability_table import ProbabilityTable
    from dubio.core.posterior import Posterior
    from dubio.inference import Trace, fit, sample
    from dubio.ode import odeint
    from dubio.special import betainc


__all__ = [
    "ConvergenceWarning",
    "Gaussian",
    "InputError",
    "Posterior",
    "ProbabilityTable",
    "SpaceExhausted",
    "Trace",
    "agents",
    "betainc",
    "experiments",
    "fit",
    "inference",
    "load",
    "models",
    "odeint",
    "sample",
    "scan",
]

_HOMES = {
    "Gaussian": "dubio.core.distributions.gaussian",
    "Posterior": "dubio.core.posterior",
    "ProbabilityTable": "dubio.core.distributions.probability_table",
    "Trace": "dubio.inference",
    "betainc": "dubio.special",
    "fit": "dubio.inference",
    "load": "dubio._loading",
    "odeint": "dubio.ode",
    "sample": "dubio.inference",
    "scan": "dubio.control_flow",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"dubio.{name}")
    raise AttributeError(f"module 'dubio' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
