"""Bayesian optimisation by asking for settings and telling their results."""

import math
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dubio.agents.optimization.acquisitions import Acquisition, ExpectedImprovement
from dubio.agents.optimization.search import best_setting, cube_of, untried
from dubio.agents.optimization.spaces import Setting, Space
from dubio.core import storage
from dubio.core.arrays import as_tensor, column_names, require_finite
from dubio.core.errors import InputError, SpaceExhausted, counted, listing, warn
from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.posterior import Posterior
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive
from dubio.core.records import Record
from dubio.core.scaling import Units
from dubio.core.settings import Count, checked, not_one_of
from dubio.inference import Exact
from dubio.inference.fitting import refit, regression_method_for
from dubio.models import GaussianProcess, PyroProgram

if TYPE_CHECKING:
    import pandas as pd

_PREDICTIONS = ("mean", "lower", "upper")
_SAME_RUN = 0.02  # of each range: a result this near to a pending setting is that run, as the lab rounded it


class Optimizer(Record, kind="optimizer"):
    """Suggests settings in `space` that make the column `maximize` large, or the column `minimize` small.

    The first `initial` runs fill the space. After them, `model` is fitted by `method` to all results, and
    `acquisition` chooses. A suggestion depends only on the seed, the results and the runs still pending.
    """

    def __init__(
        self,
        space: Space,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        model: Model | None = None,
        method: Method | None = None,
        acquisition: Acquisition | None = None,
        initial: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"the space must be an agents.Space or an agents.Pool, not a {type(space).__name__}")
        if (maximize is None) == (minimize is None):
            raise InputError("name the outcome with exactly one of maximize= and minimize=")
        self._outcome = checked(minimize if maximize is None else maximize, str, "the outcome's name")
        if clashes := [name for name in (self._outcome, *self._prediction_columns()) if name in space.factors]:
            raise InputError(f"the factor {clashes[0]!r} has the name of the outcome or of a prediction; rename it")
        if not isinstance(acquisition, Acquisition | None):
            raise not_one_of(Acquisition, acquisition, "the acquisition")
        derive(seed)
        self._space, self._sign, self._seed = space, -1.0 if maximize is None else 1.0, seed
        self._model = GaussianProcess() if model is None else model
        self._method = regression_method_for(self._model, method)
        self._acquisition = acquisition or ExpectedImprovement()
        self._initial = checked(min(2 * len(space.factors) + 2, 10) if initial is None else initial, Count, "initial")
        self._settings: list[Setting] = []
        self._values: list[float] = []
        self._pending: list[Setting] = []

    def ask(self, n: int = 1) -> "pd.DataFrame":
        """`n` distinct, untried settings, each with its predicted outcome and a 90% interval for its measurement.

        They count as pending until they are told. The predictions are blank until there are two results.
        """
        n, listed = checked(n, Count, "n"), self._space._listed()
        if listed is not None and (left := len(untried(self._space, listed, self._taken()))) < n:
            if not left:
                raise SpaceExhausted(f"the space is exhausted: all {len(listed)} settings are tried or pending")
            warn(f"only {counted(left, 'untried setting')} left, so fewer than {n} are suggested", UserWarning)
            n = left
        measured = [row for row, value in enumerate(self._values) if not math.isnan(value)]
        posterior = self._fit(measured) if len(measured) >= 2 else None
        if posterior is None or len(self._values) < self._initial:
            chosen = self._fill_space(n)
        else:
            chosen = self._acquire(n, posterior, measured)
        table = self._table(chosen).assign(**dict.fromkeys(self._prediction_columns(), math.nan))
        if posterior is not None:
            predictive = posterior.predict(self._space._features(chosen))
            ends = torch.cat(predictive.interval(0.9), 1) * self._fitted_sign
            columns = torch.cat([predictive.mean * self._fitted_sign, ends.sort(1).values], 1)
            table[self._prediction_columns()] = columns.numpy()
        self._pending += chosen
        return table

    def tell(self, results: "pd.DataFrame") -> None:
        """Add runs: a DataFrame with the settings and the outcome. Other columns are ignored.

        A blank outcome marks a failed run. It is not imputed or repeated, and suggestions keep away from failures.
        """
        if (names := column_names(results)) is None:
            raise InputError(f"tell takes a DataFrame of settings and outcomes, not a {type(results).__name__}")
        if self._outcome not in names:
            raise InputError(f"the table has no column {self._outcome!r}; it has {listing(names, 20)}")
        settings, place = self._space._read(results), f"the column {self._outcome!r}"
        values = as_tensor(results.iloc[:, names.index(self._outcome)], place)
        require_finite(values, place, blanks_allowed=True)
        self._settings += settings
        self._values += values.tolist()
        cube, exact = cube_of(self._space), self._space._listed() is not None
        for setting in settings:
            if self._pending:
                offsets = (self._space._features(self._pending) - self._space._features([setting])) / cube.scale
                distance, position = offsets.abs().amax(1).min(0)
                if distance <= (1e-9 if exact else _SAME_RUN):
                    del self._pending[int(position)]

    @property
    def results(self) -> "pd.DataFrame":
        """Every run that has been told, in order."""
        return self._table(self._settings).assign(**{self._outcome: np.array(self._values, float)})

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, from which `dubio.load` resumes exactly."""
        storage.save(self, path)

    @property
    def _fitted_sign(self) -> float:
        """Built-in models fit the negated outcome when minimising, so that both directions give the same picks."""
        return 1.0 if isinstance(self._model, PyroProgram) else self._sign

    def _taken(self) -> list[Setting]:
        return self._settings + self._pending

    def _prediction_columns(self) -> list[str]:
        return [f"{self._outcome}_{suffix}" for suffix in _PREDICTIONS]

    def _table(self, settings: list[Setting]) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(settings, columns=list(self._space.factors))

    def _data(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.tensor([[self._values[row]] for row in rows], dtype=torch.float64)
        return self._space._features([self._settings[row] for row in rows]), self._fitted_sign * values

    def _extent(self) -> torch.Tensor:
        """Two points with the mean and the spread of a uniform design fix the scaling, wherever the runs cluster."""
        return cube_of(self._space).to_user(0.5 + torch.tensor([[-1.0], [1.0]], dtype=torch.float64) / math.sqrt(12))

    def _fit(self, measured: list[int]) -> Posterior:
        seed = derive(self._seed, len(measured))
        return refit(self._model, self._method, *self._data(measured), seed, None, self._extent())

    def _success(self) -> Posterior:
        """A regression of whether runs succeed. Failures with no pattern end up in its noise, and steer nothing."""
        succeeded = torch.tensor([[not math.isnan(value)] for value in self._values], dtype=torch.float64)
        return refit(
            GaussianProcess(), Exact(), self._space._features(self._settings), succeeded, 0, None, self._extent()
        )

    def _fill_space(self, n: int) -> list[Setting]:
        space, taken = self._space, self._taken()
        listed = space._listed()
        design = space._spread(len(taken) + (n if listed else 4 * n + 64), derive(self._seed, "design"))[len(taken) :]
        if listed is None:
            return untried(space, design, taken)[:n]
        offered, cube = untried(space, listed, taken), cube_of(space)
        distances = torch.cdist(cube.to_model(space._features(design)), cube.to_model(space._features(offered)))
        chosen = []
        for row in distances:
            chosen.append(offered[position := int(row.argmin())])
            distances[:, position] = math.inf
        return chosen

    def _acquire(self, n: int, posterior: Posterior, measured: list[int]) -> list[Setting]:
        """One at a time, each treating the earlier ones as pending."""
        from dubio.agents.optimization.surrogate import Surrogate

        (x, y), cube, seed = self._data(measured), cube_of(self._space), derive(self._seed, "ask", len(self._taken()))
        units = Units.of(y)
        outcome = Units(units.shift, units.scale * self._sign * self._fitted_sign)
        leader = self._settings[measured[int(outcome.to_model(y).argmax())]]
        chosen: list[Setting] = []
        success = self._success() if len(measured) < len(self._values) else None
        with isolated(seed), exact_gpytorch():
            surrogate = Surrogate(posterior, cube, outcome, seed)
            for position in range(n):
                waiting = self._pending + chosen
                pending = cube.to_model(self._space._features(waiting)) if waiting else None
                score = self._acquisition._build(surrogate, cube.to_model(x), pending, derive(seed, position))
                taken = self._taken() + chosen
                chosen.append(best_setting(score, self._space, taken, leader, success, derive(seed, position)))
        return chosen

    def _state(self) -> dict[str, Any]:
        names = ("space", "model", "method", "acquisition", "initial", "seed", "settings", "values", "pending")
        goal = {"maximize" if self._sign > 0 else "minimize": self._outcome}
        return goal | {name: getattr(self, f"_{name}") for name in names}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Optimizer":
        runs = [list(state.pop(name)) for name in ("settings", "values", "pending")]
        optimizer = cls(**state)
        optimizer._settings, optimizer._values, optimizer._pending = runs
        return optimizer

    def __repr__(self) -> str:
        goal = f"{'maximize' if self._sign > 0 else 'minimize'}={self._outcome!r}"
        return f"Optimizer({goal}, {counted(len(self._values), 'result')}, {len(self._pending)} pending)"
