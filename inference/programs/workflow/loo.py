"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, listing, warn
from dubio.core.progress import note, waiting
from dubio.inference.diagnostics.psis import MAX_PARETO_K
from dubio.inference.programs.workflow.labels import Labels
from dubio.inference.programs.workflow.pointwise import Observations

if TYPE_CHECKING:
    import pandas as pd

MIN_DRAWS = 100


@contextmanager
def quiet_arviz() -> Iterator[Any]:
    """Its warnings on import and on Pareto k are left out; ours name the observations."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        import arviz

        yield arviz


def from_groups(arviz: Any, groups: dict[str, Any], **labels: Any) -> Any:
    return (
        arviz.from_dict(**groups, **labels) if arviz.__version__.startswith("0.") else arviz.from_dict(groups, **labels)
    )


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """How well a model predicts each of its N observations from the others.

    Args:
        elpd: The expected log pointwise predictive density, summed over them. Higher is better.
        se: Its standard error.
        pointwise: Each one's `[N]`, site by site and row by row.
        pareto_k: The check on each `[N]`. Above 0.7, that one's estimate is unreliable.
        effective_parameters: By how much the fit to all of them beats `elpd`.
        observations: Their names, such as "y[3]".
    """

    elpd: Tensor
    se: Tensor
    pointwise: Tensor
    pareto_k: Tensor
    effective_parameters: Tensor
    observations: tuple[str, ...]
    _values: Tensor  # a number that stands for each one's value, or NaN
    _result: Any  # ArviZ's

    @classmethod
    def of(cls, groups: Mapping[str, Observations], labels: Labels, relative_ess: float) -> "Loo":
        table = torch.cat(
            [
                group.log_likelihood[:, group.counted].reshape(len(group.log_likelihood), -1)
                for group in groups.values()
            ],
            1,
        )
        observations = np.array([row for name, group in groups.items() for row in labels.rows(name, group.counted)])
        if not len(observations):
            raise InputError("every observation is masked, so there is none to score")
        if (impossible := ~table.isfinite().all(0)).any():
            raise InputError(
                f"some draws give {listing(observations[impossible.numpy()].tolist())} no finite likelihood"
            )
        with quiet_arviz() as arviz, waiting("leave-one-out"):
            # ArviZ cannot smooth weights that are all equal, so those get a ripple far below any that matters.
            is_constant = table.amax(0) - table.amin(0) < 1e-9
            table[:, is_constant] += torch.linspace(-1e-7, 1e-7, len(table), dtype=table.dtype)[:, None]
            data = from_groups(arviz, {"log_likelihood": {"rows": table[None].numpy()}})
            result = arviz.loo(data, pointwise=True, reff=relative_ess)
        each = result.loo_i if hasattr(result, "loo_i") else result.elpd_i
        scores, shapes = torch.tensor(each.values), torch.tensor(result.pareto_k.values)
        limit = min(MAX_PARETO_K, 1 - 1 / math.log10(len(table)))
        if (poor := shapes > limit).any():
            worst = observations[shapes.argsort(descending=True)[: int(poor.sum())].numpy()].tolist()
            warn(
                f"leave-one-out is unreliable for {len(worst)} of {len(shapes)} observations ({listing(worst, 4)}), "
                f"whose Pareto k is up to {shapes.max():.2f}: each moves the posterior a lot; look for an outlier or a "
                "latent value for each row, or refit without them"
            )
        fitted = (table.logsumexp(0) - math.log(len(table))).sum()
        error = (len(scores) * scores.var(correction=0)).sqrt()
        values = torch.cat([_signatures(group)[group.counted].flatten() for group in groups.values()])
        return cls(
            scores.sum(), error, scores, shapes, fitted - scores.sum(), tuple(observations.tolist()), values, result
        )

    def __repr__(self) -> str:
        return (
            f"Loo(elpd={self.elpd:.1f}, se={self.se:.1f}, {len(self.pointwise)} observations, "
            f"largest Pareto k {self.pareto_k.max():.2f})"
        )


def _signatures(group: Observations) -> Tensor:
    if group.value is None:
        return torch.full(group.counted.shape, math.nan, dtype=torch.float64)
    flat = group.value.reshape(*group.counted.shape, -1).nan_to_num(0.0)
    return (flat * torch.arange(1, flat.shape[-1] + 1)).sum(-1).where(group.unmasked, math.nan)


def comparison(scores: Mapping[str, Loo]) -> "pd.DataFrame":
    import pandas as pd

    names = sorted(scores, key=lambda name: -scores[name].elpd)
    for name in names[1:]:
        _require_same_observations(names[0], scores[names[0]], name, scores[name])
    with quiet_arviz() as arviz:
        unrounded = {} if arviz.__version__.startswith("0.") else {"round_to": "none"}
        weights = arviz.compare({str(n): scores[name]._result for n, name in enumerate(names)}, **unrounded)["weight"]
    rows = []
    for position, name in enumerate(names):
        loo, gaps = scores[name], scores[names[0]].pointwise - scores[name].pointwise
        figures = loo.elpd, loo.se, gaps.sum(), (len(gaps) * gaps.var(correction=0)).sqrt(), weights[str(position)]
        rows.append(list(map(float, figures)))
    return pd.DataFrame(rows, names, ["elpd", "se", "difference", "difference_se", "weight"])


def _require_same_observations(first: str, one: Loo, second: str, other: Loo) -> None:
    problem = f"{first!r} and {second!r} were fitted to different observations, so they cannot be compared"
    if len(one.pointwise) != len(other.pointwise):
        raise InputError(f"{problem}: one has {len(one.pointwise)} and the other {len(other.pointwise)}")
    known = ~(one._values.isnan() | other._values.isnan())
    if len(differing := (known & ~one._values.isclose(other._values, 1e-5, 0)).nonzero()):
        place = int(differing[0])
        reordered = one._values.sort().values.allclose(other._values.sort().values, 1e-5, 0, equal_nan=True)
        advice = (
            "put the rows in one order"
            if reordered
            else "both must observe the same values, so write a transformed target as a transformed distribution"
        )
        raise InputError(
            f"{problem}: {one.observations[place]} in one is not {other.observations[place]} in the other; {advice}"
        )
    if not known.any():
        note(f"{first!r} and {second!r} are taken to score the same observations; their values cannot be compared")
