"""The structural time series model."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, require_finite
from dubio.core.errors import InputError, counted, listing
from dubio.core.settings import Count, Finite, Natural, checked, plain
from dubio.core.storage import Saveable
from dubio.models.state_space.components import Components, frequencies, supported_harmonics
from dubio.models.state_space.linear_gaussian import LinearGaussian
from dubio.models.state_space.marginal import Marginal, is_live, is_traced, live_tensor, may_be_sampled, refuse_tracing
from dubio.models.state_space.timeline import Timeline, on_grid

# In the order of the variances, and then of the coefficients, in `Components`.
SDS = ("noise_sd", "level_sd", "slope_sd", "ar_sd", "season_sds")
COEFFICIENTS = ("damping", "ar_coefficients")
_MAX_STATES = 400


class Prepared(NamedTuple):
    """A model's states, for one series."""

    components: Components
    y: np.ndarray  # [T], on the model's scale
    x: np.ndarray | None  # the regressors, less their values at the first reading; it may go on past y
    prior: tuple[np.ndarray, np.ndarray]
    jacobian: float  # of the logarithm


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Structural(Saveable, Marginal, kind="structural"):
    """One series as a sum of parts that drift (Harvey, 1989), with trigonometric seasons of any period.

        y[t]         = level[t] + seasons[t] + autoregression[t] + regressors[t] @ coefficients + noise
        level[t + 1] = level[t] + slope[t] + shock
        slope[t + 1] = damping * slope[t] + shock

    `inference.maximum_likelihood` learns the parameters that are None, and weighs the choices that are "auto". Inside a
    Pyro program give them all, and call `observe`; a part that is "auto" is then present if its parameters are given,
    and the scale is the data's own. Regressors go where other models take controls.

    Args:
        seasons: The period of each season, in steps: `[12]` for months, or `[7, 365.25]` for days.
        harmonics: The number of waves in each season. None is all of them for a period up to 13, and otherwise as many
            as the data support.
        slope: True for one that persists, "damped" for one that dies away, and False for none.
        autoregressive: The order of a stationary autoregressive part; 0 is none.
        log: Whether the parts add up to the logarithm of y, so that seasons and noise grow with the level.
        noise_sd: The standard deviation of the noise. All of these are on the log scale if the model is.
        level_sd: That of the level's shock in each step.
        slope_sd: That of the slope's.
        season_sds: For each season, that of the shock to each of its waves. 0 keeps a season's shape fixed.
        ar_sd: That of the autoregression's.
        damping: The share of a damped slope that is left after one step.
        ar_coefficients: The autoregression's, from the first lag on.
    """

    seasons: Any = ()
    harmonics: Any = None
    slope: bool | Literal["damped", "auto"] = "auto"
    autoregressive: int | Literal["auto"] = "auto"
    log: bool | Literal["auto"] = "auto"
    noise_sd: Any = None
    level_sd: Any = None
    slope_sd: Any = None
    season_sds: Any = None
    ar_sd: Any = None
    damping: Any = None
    ar_coefficients: Any = None

    def __post_init__(self) -> None:
        def put(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name, member in (("seasons", Finite), ("harmonics", Count)):
            if (value := plain(getattr(self, name))) is not None or name == "seasons":
                several = value if isinstance(value, list | tuple) else () if value is None else [value]
                put(name, checked(several, tuple[member, ...], name))  # type: ignore[valid-type]
        if min(self.seasons, default=2) < 2 or len(set(self.seasons)) < len(self.seasons):
            raise InputError(f"seasons cannot be {list(self.seasons)}: periods must differ, and be at least 2 steps")
        most = [int(period // 2) for period in self.seasons]
        if self.harmonics is not None and (len(self.harmonics) != len(most) or np.greater(self.harmonics, most).any()):
            raise InputError(f"harmonics cannot be {list(self.harmonics)}: give one for each season, up to {most}")
        for name, words in (("slope", ("damped", "auto")), ("log", ("auto",))):
            if (value := getattr(self, name)) not in (True, False, *words):
                raise InputError(
                    f"{name} cannot be {value!r}: it should be True, False or {' or '.join(map(repr, words))}"
                )
            put(name, value if isinstance(value, str) else bool(value))
        if self.autoregressive != "auto":
            put("autoregressive", checked(self.autoregressive, Natural, "autoregressive"))
        for name in (*SDS, *COEFFICIENTS):
            if (value := getattr(self, name)) is not None:
                put(name, self._checked(name, live_tensor(value, name), may_be_sampled(value)))
        if self.slope == "auto" and self.damping is not None:
            put("slope", "damped")
        if self.autoregressive == "auto" and self.ar_coefficients is not None:
            put("autoregressive", len(self.ar_coefficients))
        for name in set(self._given()) - set(self._parameters(self.slope, self.autoregressive)):
            raise InputError(f"{name} was given, but the model has no such part: {self!r}")

    def _checked(self, name: str, value: Tensor, sampled: bool) -> Tensor:
        order = value.numel() if self.autoregressive == "auto" else self.autoregressive
        shape = {"season_sds": (len(self.seasons),), "ar_coefficients": (order,)}.get(name, ())
        if value.numel() != math.prod(shape) and not (name == "season_sds" and value.numel() == 1) and all(shape):
            raise InputError(f"{name} should be {counted(math.prod(shape), 'number')}, but it has {value.numel()}")
        value = value.reshape(-1).expand(shape) if shape and all(shape) else value.reshape(shape if all(shape) else -1)
        if not sampled:
            numbers = value.numpy(force=True)
            if name == "ar_coefficients":
                sound = np.isfinite(numbers).all() and np.abs(np.roots([1, *-numbers])).max(initial=0) < 1
                fault = "be those of a stationary autoregression"
            else:
                sound = ((numbers >= 0) & (numbers <= 1 if name == "damping" else numbers < math.inf)).all()
                fault = "be from 0 to 1" if name == "damping" else "be finite and at least 0"
            if not sound:
                raise InputError(f"{name} cannot be {numbers.tolist()}: it should {fault}")
        return value

    def _given(self) -> dict[str, Tensor]:
        return {name: value for name in (*SDS, *COEFFICIENTS) if (value := getattr(self, name)) is not None}

    def _parameters(self, slope: Any, order: Any) -> list[str]:
        """The names of those that a model with these parts has."""
        parts = {"slope_sd": slope, "ar_sd": order, "season_sds": self.seasons, "ar_coefficients": order}
        parts["damping"] = slope == "damped"
        return [name for name in (*SDS, *COEFFICIENTS) if parts.get(name, True)]

    def _parts(self) -> tuple[Any, int]:
        """The slope and the autoregression's order, where nothing is left to weigh."""
        slope = self.slope_sd is not None if self.slope == "auto" else self.slope
        return slope, int(self.ar_sd is not None) if self.autoregressive == "auto" else self.autoregressive

    def _numbers(self) -> tuple[Tensor, Tensor]:
        """The variances and the coefficients."""
        names = self._parameters(*self._parts())
        if absent := [name for name in names if getattr(self, name) is None]:
            raise InputError(f"the model has no {listing(absent)}; give all, or use inference.maximum_likelihood")
        sds, coefficients = (
            [getattr(self, n).reshape(-1) for n in group if n in names] for group in (SDS, COEFFICIENTS)
        )
        return torch.cat(sds).square(), torch.cat(coefficients) if coefficients else sds[0].new_zeros(0)

    def _on_grid(self, y: Any, controls: Any) -> tuple[Any, Any, Timeline | None]:
        return on_grid(y, controls, name="the regressors", blanks_allowed=True)

    def _prepare(self, y: Any, controls: Any, future: np.ndarray | None = None) -> Prepared:
        values = series_values(y)
        seen = ~np.isnan(values)
        if self.log is True:
            if (values <= 0).any():
                raise InputError(
                    f"log=True needs y above 0, but it is not at step {listing(np.flatnonzero(values <= 0).tolist())}"
                )
            values = np.log(values)
        waves = frequencies(self.seasons, self.harmonics or supported_harmonics(self.seasons, values))
        x = None if controls is None else checked_regressors(controls, seen, future)
        slope, order = self._parts()
        if (size := order + 2 * sum(map(len, waves)) + (0 if x is None else x.shape[1])) > _MAX_STATES:
            raise InputError(
                f"the model would have {size} states, over the limit of {_MAX_STATES}; use fewer harmonics"
            )
        components = Components(slope, order, waves, 0 if x is None else x.shape[1])
        prior = components.prior(values, None if x is None else x[: len(seen)][seen], max(self.seasons, default=0))
        return Prepared(components, values, x, prior, -float(values[seen].sum()) if self.log is True else 0.0)

    def _linear(self, prepared: Prepared) -> LinearGaussian:
        variances, coefficients = (numbers.numpy(force=True) for numbers in self._numbers())
        return prepared.components.linear(variances, coefficients, prepared.prior, prepared.x)

    @property
    def _reading_shape(self) -> tuple[int, ...]:
        return ()

    def _log_prob(self, y: Tensor, controls: Any) -> Tensor:
        from dubio.models.state_space import score  # it loads Numba

        if is_live(y) or is_live(controls):
            raise InputError(
                "a Structural model's series and regressors cannot depend on parameters; give what you would subtract "
                "as a regressor, or use a models.LinearGaussian"
            )
        (components, values, x, prior, jacobian), (variances, coefficients) = (
            self._prepare(y, controls),
            self._numbers(),
        )
        transition, shocks = components.filled(variances, coefficients, torch.from_numpy)
        noise, start, block = torch.diag(shocks), torch.from_numpy(np.diag(prior[1])), components.autoregression
        if block.stop > block.start:
            settled = score.stationary_covariance(transition[block, block], noise[block, block])
            start = start + torch.nn.functional.pad(settled, (block.start, components.size - block.stop) * 2)
        zeros, sensing = y.new_zeros(components.size), torch.from_numpy(components.sensing(x))
        slotted = transition[None], noise[None], zeros[None], sensing, variances[:1], zeros[:1]
        readings = torch.from_numpy(values[:, None])
        first = torch.from_numpy(prior[0]), start, zeros
        return score.log_likelihood(first, slotted, readings, components.moving) + jacobian

    def _simulate(self, steps: int, controls: Any) -> Tensor:
        raise InputError(
            "a Structural model takes its start from a series, so it can be simulated only after `observe`"
        )

    def _replicate(self, y: Tensor, controls: Any) -> Tensor:
        refuse_tracing()
        prepared = self._prepare(y, controls)
        replica = self._linear(prepared)._replicate(torch.from_numpy(prepared.y), None, prepared.prior[1] > 0)
        return replica.exp() if self.log is True else replica

    def __repr__(self) -> str:
        settings = {"seasons": [*self.seasons] or "auto", "harmonics": [*(self.harmonics or ())] or "auto"}
        settings |= {name: getattr(self, name) for name in ("slope", "autoregressive", "log")}
        shown = [f"{name}={value!r}" for name, value in settings.items() if value != "auto"]
        for name, value in self._given().items():
            numbers = "..." if is_traced(value) else ", ".join(f"{number:.4g}" for number in value.reshape(-1).tolist())
            shown.append(f"{name}=[{numbers}]" if value.ndim else f"{name}={numbers}")
        return f"Structural({', '.join(shown)})"


def series_values(y: Any) -> np.ndarray:
    values = torch.atleast_1d(as_tensor(y, "y"))
    if values.shape[1:] not in ((), (1,)):
        raise InputError(f"a Structural model is of one series, but y has shape {tuple(values.shape)}; fit each column")
    require_finite(values, "y", blanks_allowed=True, advice=", or mark them as missing with NaN")
    if values.isnan().all():
        raise InputError("y has no readings")
    return values.numpy().reshape(-1)


def checked_regressors(controls: Any, seen: np.ndarray, future: np.ndarray | None = None) -> np.ndarray:
    x = as_tensor(controls, "the regressors").numpy()
    if x.ndim not in (1, 2) or len(x) != len(seen) or not x.size:
        raise InputError(f"the regressors have shape {x.shape}, but they need a row for each of y's {len(seen)} steps")
    x = x.reshape(len(x), -1)
    if blank := np.flatnonzero(seen & ~np.isfinite(x).all(1)).tolist():
        raise InputError(f"the regressors are missing at step {listing(blank)}; fill them, or make y missing there too")
    x = x if future is None else np.concatenate([x, future])
    return np.nan_to_num(x - x[seen.argmax()], posinf=0, neginf=0)
