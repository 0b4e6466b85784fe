"""Bayesian optimisation by asking for settings and telling their results."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from dubio.agents.optimization import advice, design
from dubio.agents.optimization.acquisitions import UCB, Acquisition
from dubio.agents.optimization.campaign import CampaignModels, prediction_columns
from dubio.agents.optimization.from_botorch import as_acquisition
from dubio.agents.optimization.goals import Goals, Limits, Names
from dubio.agents.optimization.outcomes import OutcomeFitter, default_model
from dubio.agents.optimization.pareto import undominated
from dubio.agents.optimization.runs import Runs
from dubio.agents.optimization.search import CandidateSearch
from dubio.agents.optimization.spaces import Setting, Space
from dubio.agents.optimization.threads import threads_for
from dubio.core.errors import InputError, SpaceExhausted, counted, listing, warn
from dubio.core.progress import progress
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference import Exact
from dubio.inference.fitting import regression_method_for
from dubio.models import GaussianProcess

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_BATCH = 10_000
_OPTIONS = ("model", "method", "tuned", "acquisition", "initial", "random_every", "repeats", "seed")


class Optimizer(Saveable, kind="optimizer"):
    """Bayesian optimisation by ask and tell: it suggests the settings to run next.

    A batch is chosen greedily, one setting at a time (Wilson, Hutter and Deisenroth 2018). A suggestion depends only on
    the seed, the results and the runs still pending.

    Args:
        space: The `Space` or `Pool` of settings.
        maximize: The name of the outcome to make large, or several.
        minimize: Likewise, to make small.
        limits: Ranges for measured outcomes, in their units: `{"impurity": (None, 2.0)}`.
        model: The regression model of each objective. None is a Matérn Gaussian process on a power transform of it.
        method: How that is fitted. None is the model's default.
        acquisition: An `Acquisition`, or a class of BoTorch's (see `FromBoTorch`). None is `ExpectedImprovement()`.
        initial: How many runs fill the space before a model chooses. None is 4 to 16, by the size of the space.
        random_every: Every so many runs, one is picked at random. None is never.
        repeats: Whether a setting that has a result may be suggested again.
        seed: Fixes every random choice.
    """

    def __init__(
        self,
        space: Space,
        *,
        maximize: Names = None,
        minimize: Names = None,
        limits: Limits | None = None,
        model: Model | None = None,
        method: Method | None = None,
        acquisition: Acquisition | Callable[..., Any] | None = None,
        initial: int | None = None,
        random_every: int | None = None,
        repeats: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"the space must be an agents.Space or an agents.Pool, not a {type(space).__name__}")
        goals = Goals.of(maximize, minimize, limits)
        names = [*space.factors, *goals.outcomes, *prediction_columns(goals)]
        if clashes := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the column {clashes[0]!r} has the name of an outcome or of a prediction; rename it")
        derive(seed)
        self._space, self._goals, self._runs, self._seed = space, goals, Runs(space, goals), seed
        self._model = default_model(space) if model is None else model
        self._method = regression_method_for(self._model, method)
        self._tuned = model is None  # the user's model is used as it is: it may hold values in the outcome's units
        self._acquisition = as_acquisition(acquisition)
        self._initial = checked(design.usual_size(space) if initial is None else initial, Count, "initial")
        self._random_every = checked(random_every, Count | None, "random_every")
        self._repeats = checked(repeats, bool, "repeats")
        self._success = OutcomeFitter(space, GaussianProcess(), Exact(), 1.0, seed)
        self._campaign: CampaignModels | None = None

    def ask(self, n: int = 1, *, replicates: int = 1) -> "pd.DataFrame":
        """`n` distinct, untried settings with their predictions (see `predict`), each in `replicates` rows.

        They count as pending until they are told or cancelled.
        """
        n, replicates = checked(n, Count, "n"), checked(replicates, Count, "replicates")
        n, runs, campaign = self._on_offer(n), self._runs, self._known()
        if n * replicates > _LARGEST_BATCH:
            raise InputError(f"cannot suggest {n * replicates:,} runs at once; the limit is {_LARGEST_BATCH:,}")
        done, chosen = len(runs.settings) + len(runs.pending), []
        if self._starting():
            preferred = campaign.likely_to_work if len(runs.settings) >= self._initial else None
            chosen = design.space_filling(self._space, n, self._taken(), done, preferred, derive(self._seed, "design"))
        with progress("choosing", n, "setting") as bar:
            while len(chosen) < n:
                chosen.append(self._next(campaign, chosen, done + len(chosen) + 1))
                bar.update()
        batch = [setting for setting in chosen for _ in range(replicates)]
        table = self._predicted(batch)
        runs.pending += batch
        return table

    def tell(self, results: "pd.DataFrame") -> None:
        """Add `results`: a DataFrame with the settings and the outcomes. Other columns are ignored.

        A blank objective marks a failed run. It is not imputed or repeated, and suggestions keep away from failures.
        """
        self._runs.add(results)
        self._campaign = None

    def add_pending(self, settings: "pd.DataFrame") -> None:
        """Note `settings` that are under way, but did not come from `ask`."""
        self._runs.pending += self._space._read(settings)

    def cancel(self, settings: "pd.DataFrame") -> None:
        """Withdraw pending `settings` that will not be run. They are on offer again."""
        before = list(self._runs.pending)
        if rows := self._runs.release(self._space._read(settings)):
            self._runs.pending = before
            raise InputError(f"cannot cancel settings that are not pending (rows {listing(rows)})")

    @property
    def results(self) -> "pd.DataFrame":
        """Every run that has been told, in order."""
        return self._runs.table()

    @property
    def pending(self) -> "pd.DataFrame":
        """The settings whose results are still to come."""
        return self._space._table(self._runs.pending)

    def predict(self, settings: "pd.DataFrame") -> "pd.DataFrame":
        """The `settings`, then for each outcome `NAME_mean`, and `NAME_lower` to `NAME_upper`: a 90% interval.

        `NAME_p_improve` is the chance of beating the best observed value, and `p_feasible` that of being within the
        limits. All are about one new measurement, and are blank until there are two results.
        """
        return self._predicted(self._space._read(settings)).set_axis(settings.index)

    def pareto_front(self) -> "pd.DataFrame":
        """The rows of `results`, among those within the limits and constraints, that no other beats in every way."""
        rows = self._runs.valid().nonzero()[:, 0]
        return self.results.iloc[rows[undominated(self._goals.gains(self._runs.values[rows]))].tolist()]

    def best_observed(self) -> "dict[str, Any] | None":
        """The run with the best measurement, luck included. None if none is within the limits and constraints."""
        self._require_one_objective()
        return next(iter(self.pareto_front().to_dict("records")), None)

    def best_predicted(self) -> "dict[str, Any] | None":
        """The setting, tried or not, with the best predicted mean, and its predictions.

        None if there is no model yet, or if no setting is more likely than not to be within the limits.
        """
        self._require_one_objective()
        if not (campaign := self._known()).complete:
            return None

        def acceptable(points: torch.Tensor) -> torch.Tensor:
            within = campaign.chance_within_limits(self._space._cube.to_user(points)) >= 0.5
            return within & campaign.likely_to_work(points) if campaign.likely_to_work else within

        search = CandidateSearch(self._space, preferred=acceptable)
        setting, _ = campaign.choose(UCB(multiplier=0), search, 1, limited=False)
        best = self._predicted([setting]).to_dict("records")[0]
        return best if best.get("p_feasible", 1) >= 0.5 else None

    def stopping_hint(self) -> advice.StoppingHint:
        """Whether more runs seem worth their cost, and why."""
        campaign = self._known()
        search = CandidateSearch(self._space, self._tried(), (), campaign.likely_to_work)
        return advice.stopping_hint(campaign, search, self._initial)

    def importance(self) -> "pd.DataFrame":
        """For each factor (row) and outcome, the share of the predictions' variance over the space that involves it.

        An interaction counts for each of its factors, so the shares can add up to more than 1.
        """
        import pandas as pd

        shares = advice.importance(self._known())
        return pd.DataFrame(shares, index=list(self._space.factors), columns=self._goals.outcomes, dtype=float)

    @cached_property
    def _fitters(self) -> dict[str, OutcomeFitter]:
        space, seed, tuned, signs = self._space, self._seed, self._tuned, self._goals.signs
        return {
            name: OutcomeFitter(space, self._model, self._method, signs[name], seed, warp=tuned, inflate=tuned)
            if name in signs
            else OutcomeFitter(space, default_model(space), Exact(), 1.0, seed, inflate=True)
            for name in self._goals.outcomes
        }

    def _known(self) -> CampaignModels:
        if self._campaign is None:
            features, values = self._space._features(self._runs.settings), self._runs.values
            fits = {
                name: fit(features, column) for (name, fit), column in zip(self._fitters.items(), values.T, strict=True)
            }
            failed = self._goals.failed(values)
            success = self._success(features, (~failed).double()) if 0 < failed.sum() < len(failed) else None
            self._campaign = CampaignModels(self._runs, {n: fit for n, fit in fits.items() if fit}, success, self._seed)
        return self._campaign

    def _starting(self) -> bool:
        return len(self._runs.settings) < self._initial or not self._known().complete

    def _tried(self) -> list[Setting]:
        """The finished runs that may not be suggested again."""
        failed = self._goals.failed(self._runs.values).tolist()
        return [s for s, bad in zip(self._runs.settings, failed, strict=True) if bad or not self._repeats]

    def _taken(self) -> list[Setting]:
        return self._tried() + self._runs.pending

    def _on_offer(self, n: int) -> int:
        if (listed := self._space._listed) is None or (left := len(self._space._untried(self._taken()))) >= n:
            return n
        if not left:
            raise SpaceExhausted(f"the space is exhausted: all {len(listed)} settings are tried or pending")
        warn(f"only {counted(left, 'untried setting')} left, so fewer than {n} are suggested", UserWarning)
        return left

    def _next(self, campaign: CampaignModels, chosen: list[Setting], step: int) -> Setting:
        if self._random_every and step % self._random_every == 0:
            return design.at_random(self._space, self._taken() + chosen, derive(self._seed, step))
        pending = list(dict.fromkeys(self._runs.pending + chosen))
        search = CandidateSearch(self._space, self._tried(), pending, campaign.likely_to_work)
        return campaign.choose(self._acquisition, search, step)[0]

    def _predicted(self, settings: list[Setting]) -> "pd.DataFrame":
        campaign = self._known()
        with threads_for(max(len(settings), len(self._runs.settings))):
            return self._space._table(settings, campaign.predictions(settings))

    def _require_one_objective(self) -> None:
        if len(self._goals.signs) > 1:
            raise InputError("with several objectives no one run is best; use pareto_front()")

    def _state(self) -> dict[str, Any]:
        runs = self._runs
        history = {"settings": runs.settings, "values": runs.values.squeeze(1).tolist(), "pending": runs.pending}
        options = {name: getattr(self, f"_{name}") for name in ("space", *_OPTIONS)}
        return self._goals.arguments() | options | history

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Optimizer":
        settings, values, pending = (list(state.pop(name)) for name in ("settings", "values", "pending"))
        tuned = state.pop("tuned", False)
        optimizer = cls(**state)
        optimizer._tuned = tuned
        runs = optimizer._runs
        runs.settings, runs.pending = settings, pending
        runs.values = runs.values.new_tensor(values).reshape(len(settings), runs.values.shape[1])
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_campaign": None}  # which holds closures, and is made again from the runs

    def __repr__(self) -> str:
        goals = ", ".join(f"{key}={value!r}" for key, value in self._goals.arguments().items())
        return f"Optimizer({goals}, {counted(len(self._runs.settings), 'result')}, {len(self._runs.pending)} pending)"
