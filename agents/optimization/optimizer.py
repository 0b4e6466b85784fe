"""Bayesian optimisation by asking for settings and telling their results."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dubio.agents.optimization import design
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.agents.optimization.batches import BatchChooser, shared_positions
from dubio.agents.optimization.campaign import CampaignModels, prediction_columns
from dubio.agents.optimization.costs import Cost, CostModel
from dubio.agents.optimization.fitting.fitters import default_model
from dubio.agents.optimization.from_botorch import as_acquisition
from dubio.agents.optimization.goals import Goals, Limits, Names
from dubio.agents.optimization.modelling import Modeller
from dubio.agents.optimization.reading import importance, recommendation, stopping, validation
from dubio.agents.optimization.runs import Runs
from dubio.agents.optimization.search import CandidateSearch
from dubio.agents.optimization.spaces import Setting, Space
from dubio.agents.optimization.threads import threads_for
from dubio.core.errors import InputError, SpaceExhausted, counted, listing, warn
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference.fitting import regression_method_for

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_BATCH = 10_000
_INFORMED_START = 3
_OPTIONS = ("model", "method", "tuned", "averaged", "acquisition", "initial", "random_every", "repeats", "seed")


class Optimizer(Saveable, kind="optimizer"):
    """Bayesian optimisation by ask and tell: it suggests the settings to run next.

    A batch is chosen greedily, one setting at a time (Wilson, Hutter and Deisenroth 2018). A suggestion depends only on
    the seed, the results and the runs still pending.

    Args:
        space: The `Space` or `Pool` of settings.
        maximize: The name of the outcome to make large, or several.
        minimize: Likewise, to make small.
        match: Outcomes to bring as near as can be to a value: `{"ph": 7.0}`.
        limits: Ranges for measured outcomes, in their units: `{"impurity": (None, 2.0)}`.
        bounds: What outcomes cannot go beyond: `{"yield": (0, 100)}`. Predictions stay within them.
        cost: A `Cost`, or a function of the settings as that takes it. Suggestions seek the most gain for the money.
        model: The regression model of each objective. None is a Matérn Gaussian process on a power transform of it,
            averaged over its hyperparameters and weighed against noise alone.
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
        match: Mapping[str, float] | None = None,
        limits: Limits | None = None,
        bounds: Limits | None = None,
        cost: Cost | Callable[..., Any] | None = None,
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
        goals = Goals.of(maximize, minimize, limits, match, bounds)
        names = [*space.factors, *goals.outcomes, *prediction_columns(goals)]
        if clashes := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the column {clashes[0]!r} has the name of an outcome or of a prediction; rename it")
        derive(seed)
        self._space, self._goals, self._runs, self._seed = space, goals, Runs(space, goals), seed
        self._model = default_model(space) if model is None else model
        self._method = regression_method_for(self._model, method)
        self._tuned = model is None  # the user's model is used as it is: it may hold values in the outcome's units
        self._averaged = True
        self._acquisition = as_acquisition(acquisition)
        self._initial = checked(design.usual_size(space) if initial is None else initial, Count, "initial")
        self._random_every = checked(random_every, Count | None, "random_every")
        self._repeats = checked(repeats, bool, "repeats")
        if not (cost is None or isinstance(cost, Cost) or callable(cost)):
            raise InputError(f"cost takes a function of the settings or an agents.Cost, not {cost!r:.80}")
        self._cost = cost if isinstance(cost, Cost | None) else Cost(cost)
        self._cost_model  # noqa: B018  (a cost that does not suit the space fails here)
        self._earlier: dict[str, Runs] = {}
        self._campaign: CampaignModels | None = None

    def ask(self, n: int = 1, *, replicates: int = 1, shared: Names = None) -> "pd.DataFrame":
        """`n` distinct, untried settings with their predictions (see `predict`), each in `replicates` rows.

        They count as pending until they are told or cancelled. The factors named in `shared` have one value for the
        whole batch, which is chosen for it.
        """
        n, replicates = checked(n, Count, "n"), checked(replicates, Count, "replicates")
        n, runs, campaign = self._on_offer(n), self._runs, self._known()
        if n * replicates > _LARGEST_BATCH:
            raise InputError(f"cannot suggest {n * replicates:,} runs at once; the limit is {_LARGEST_BATCH:,}")
        chooser = BatchChooser(
            campaign,
            self._acquisition,
            self._cost_model,
            self._tried(),
            self._random_every,
            starting=self._starting(),
            preferred=campaign.likely_to_work if len(runs.settings) >= self._opening else None,
            promise=self._modeller.promise if self._modeller.informed else None,
        )
        chosen = chooser(n, shared_positions(self._space, shared, n))
        batch = [setting for setting in chosen for _ in range(replicates)]
        table = self._predicted(batch)
        runs.pending += batch
        return table

    def tell(self, results: "pd.DataFrame", *, campaign: str | None = None) -> None:
        """Add `results`: a DataFrame with the settings and the outcomes. Other columns are ignored.

        A blank objective marks a failed run. It is not imputed or repeated, and suggestions keep away from failures.
        Results with the name of an earlier `campaign` inform the model, as far as they prove relevant. They never count
        as this campaign's, and their settings stay on offer.
        """
        if (label := checked(campaign, str | int | None, "campaign")) is None:
            self._runs.add(results)
        else:
            runs = self._earlier.get(str(label)) or Runs(self._space, self._goals)
            runs.add(results, partial=True)
            self._earlier[str(label)] = runs
            vars(self).pop("_modeller", None)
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
        rows = self._space._read(settings)
        if gaps := self._known().gaps:
            points = self._space._points(rows)
            for gap in (gap for gap in gaps if gap.holds(points).any()):
                warn(f"{gap}, so predictions there would miss a peak or a dip", UserWarning)
        return self._predicted(rows).set_axis(settings.index)

    def pareto_front(self) -> "pd.DataFrame":
        """The rows of `results`, among those within the limits and constraints, that no other beats in every way."""
        return self.results.iloc[self._runs.front().tolist()]

    def best_observed(self) -> "dict[str, Any] | None":
        """The run with the best measurement, luck included. None if none is within the limits and constraints."""
        self._require_one_objective()
        return next(iter(self.pareto_front().to_dict("records")), None)

    def best_predicted(self) -> "dict[str, Any] | None":
        """The setting, tried or not, with the best predicted mean, and its predictions.

        With a value to match, it is the one with the least expected squared miss.
        None if there is no model yet, or if no setting is more likely than not to be within the limits.
        """
        self._require_one_objective()
        if not (campaign := self._read()).complete:
            return None
        with threads_for(len(self._runs.settings)):
            setting = recommendation.best_predicted(campaign)
        return None if setting is None else self._predicted([setting]).to_dict("records")[0]

    def stopping_hint(self, gain: float | Mapping[str, float] | None = None) -> stopping.StoppingHint:
        """Whether to stop, by the chance that more runs would improve on the best by `gain`.

        Args:
            gain: In the objective's units, or by name for several. None is a tenth of the results' sd, or the noise's
                sd if that is more.
        """
        given, campaign = self._goals.amounts(gain), self._known()
        search = CandidateSearch(self._space, self._tried(), (), campaign.likely_to_work)
        return stopping.stopping_hint(campaign, search, self._initial, given)

    def importance(self, *, intervals: bool = False) -> "pd.DataFrame":
        """For each factor (row) and outcome, the share of the outcome's variance over the space that involves it.

        An interaction counts for each of its factors, so the shares can add up to more than 1.

        Args:
            intervals: Whether to add `NAME_lower` and `NAME_upper`, a 90% interval. It is blank for a factor that was
                never varied, whose share is 0.
        """
        import pandas as pd

        shares, suffixes = importance.importance(self._read()), ("", "_lower", "_upper")[: 3 if intervals else 1]
        columns = {name + suffix: table[:, i] for name, table in shares.items() for i, suffix in enumerate(suffixes)}
        names = [name + suffix for name in self._goals.outcomes for suffix in suffixes]
        return pd.DataFrame(columns, index=list(self._space.factors), columns=names, dtype=float)

    def cross_validate(self, folds: int | None = None) -> "pd.DataFrame":
        """The `results`, with `NAME_mean`, `NAME_lower` and `NAME_upper` from a model that was fitted without the run.

        Args:
            folds: Into how many groups the settings are split. None is 10; or for the default model and at most 100
                runs, 30.
        """
        if checked(folds, Count | None, "folds") == 1:
            raise InputError("folds must be at least 2")
        return self.results.assign(**validation.cross_validate(self._modeller, folds))

    @cached_property
    def _modeller(self) -> Modeller:
        return Modeller(self._runs, self._earlier, self._model, self._method, self._tuned, self._averaged, self._seed)

    @cached_property
    def _cost_model(self) -> CostModel | None:
        return CostModel(self._cost, self._space) if self._cost else None

    @property
    def _opening(self) -> int:
        """How many runs come before a model chooses. Earlier campaigns shorten the usual start."""
        usual = self._initial == design.usual_size(self._space)
        return _INFORMED_START if usual and self._modeller.informed else self._initial

    def _known(self) -> CampaignModels:
        if self._campaign is None:
            self._campaign = self._modeller.fit()
        return self._campaign

    def _read(self) -> CampaignModels:
        """The models, for a figure that would be taken as a finding."""
        for message in self._known().cautions():
            warn(message, UserWarning)
        return self._known()

    def _starting(self) -> bool:
        return len(self._runs.settings) < self._opening or not self._known().complete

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

    def _predicted(self, settings: list[Setting]) -> "pd.DataFrame":
        campaign = self._known()
        with threads_for(max(len(settings), len(self._runs.settings))):
            return self._space._table(settings, campaign.predictions(settings))

    def _require_one_objective(self) -> None:
        if len(self._goals.signs) > 1:
            raise InputError("with several objectives no one run is best; use pareto_front()")

    def _state(self) -> dict[str, Any]:
        options = {name: getattr(self, f"_{name}") for name in ("space", *_OPTIONS)}
        optional = {"cost": self._cost, "earlier": {label: runs.state() for label, runs in self._earlier.items()}}
        return self._goals.arguments() | options | self._runs.state() | {k: v for k, v in optional.items() if v}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Optimizer":
        history = {name: state.pop(name) for name in ("settings", "values", "pending")}
        tuned, averaged, earlier = state.pop("tuned", False), state.pop("averaged", False), state.pop("earlier", {})
        optimizer = cls(**state)
        optimizer._tuned, optimizer._averaged = tuned, averaged
        optimizer._runs.restore(**history)
        for label, runs in earlier.items():
            optimizer._earlier[label] = Runs(optimizer._space, optimizer._goals).restore(**runs)
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        # The models hold closures, and are made again from the runs.
        kept = {name: value for name, value in vars(self).items() if name not in ("_modeller", "_cost_model")}
        return kept | {"_campaign": None}

    def __repr__(self) -> str:
        goals = ", ".join(f"{key}={value!r}" for key, value in self._goals.arguments().items())
        return f"Optimizer({goals}, {counted(len(self._runs.settings), 'result')}, {len(self._runs.pending)} pending)"
