"""Tells apart the reasons for which chains disagree or diverge, since each has its own cure."""

from collections.abc import Mapping

import numpy as np

from dubio.core.errors import listing
from dubio.inference.diagnostics.convergence import diagnose

_AGREES = 1.1  # an R-hat
_MOST_COLUMNS = 200
_STILL = 0.2  # the share of its iterations in which a stuck chain moves, beside the others
_GATHERED = 0.25  # how far the mean quantile of the divergent draws is from a half
_NECK = 0.6  # a ratio of sds


def why_chains_differ(table: np.ndarray, statistics: Mapping[str, np.ndarray]) -> str | None:
    """The cause and its cure, from the draws `[chains, draws, columns]` that they disagree about. None if just slow."""
    chains, draws, columns = table.shape
    if chains < 2 or draws < 20 or not columns:
        return None
    moves = (table[:, 1:] != table[:, :-1]).any(2).mean(1)
    if len(stuck := np.flatnonzero(moves < _STILL * moves.max())):
        diverged = "diverging" in statistics and statistics["diverging"][stuck].mean() > _STILL
        cure = "where trajectories diverge" if diverged else "so start elsewhere with init=, or lengthen the warmup"
        return f"{_chains(stuck)} stuck, {cure}"
    # Chains are in separate modes if each is steady alone, in a column where they lie far apart.
    means, sds = table.mean(1), table.std(1)
    gaps = np.abs(means[:, None] - means) / (sds[:, None] + sds + 1e-300)
    apart = np.argsort(-gaps.max((0, 1)))[: min(_MOST_COLUMNS, (gaps.max((0, 1)) > 1.5).sum())]
    if not len(apart) or any(np.median(np.nan_to_num(_r_hat(own[None][..., apart]), nan=1)) > _AGREES for own in table):
        return None
    pair = list(np.unravel_index(gaps.max(2).argmax(), (chains, chains)))
    if _are_permuted(means[pair][:, apart], sds[pair][:, apart]):
        return (
            "they found the same components in another order (label switching); order the components, as with an "
            "ordered_vector support, or use only quantities that do not depend on the labels"
        )
    if not (_r_hat(np.abs(table)) > _AGREES).any() and (means[:, apart].min(0) * means[:, apart].max(0) < 0).all():
        return "they are in separate modes that differ only in sign; if the sign means nothing, make one site positive"
    return (
        f"they are in separate modes{_shares(gaps.max(2) > 1.5, statistics)}, so the draws do not weigh the modes "
        "rightly, and more will not help; look at each with init=, rule some out by priors, or use Pathfinder"
    )


def divergence_advice(table: np.ndarray, labels: np.ndarray, statistics: Mapping[str, np.ndarray]) -> str:
    """A funnel shows as divergences at one end of a site's range, where other sites are narrower than at the other."""
    pooled, diverging = table.reshape(-1, table.shape[2]), statistics["diverging"].reshape(-1).astype(bool)
    middle = np.median(pooled[diverging], 0)
    shifts = ((pooled < middle).mean(0) - (pooled > middle).mean(0)) / 2
    step = "raise target_accept" if statistics.get("acceptance_rate", np.zeros(1)).mean() < 0.97 else "reparameterise"
    if abs(shift := shifts[worst := np.abs(shifts).argmax()]) < _GATHERED or len(pooled) < 20:
        return f"{step}, and look for a funnel, a jump in the density, or a bound that no site's support declares"
    place = f"they gather where {labels[worst]} is {'high' if shift > 0 else 'low'}"
    near, *_, far = np.array_split(np.delete(pooled, worst, 1)[np.argsort(-shift * pooled[:, worst])], 4)
    if (near.std(0) < _NECK * far.std(0)).any():
        return (
            f"{place}, in the neck of a funnel; write the sites that it scales as location + scale * a standard normal"
        )
    return f"{place}; if the density ends there, give the site that support, and if not, {step}"


def _are_permuted(means: np.ndarray, sds: np.ndarray) -> bool:
    """Whether in most of the columns `[2, columns]` the first chain has what the second has in another."""
    alike = np.abs(means[0][:, None] - means[1]) + np.abs(sds[0][:, None] - sds[1]) < np.minimum(
        sds[0][:, None], sds[1]
    )
    np.fill_diagonal(alike, False)
    # A weight w becomes 1 - w, and a component may have stayed where it was, so not every column need match.
    return bool((alike.any(0) & alike.any(1)).sum() >= max(2, len(alike) / 2))


def _r_hat(table: np.ndarray) -> np.ndarray:
    return diagnose(table).r_hat


def _chains(numbers: np.ndarray) -> str:
    return f"chain {numbers[0]} is" if len(numbers) == 1 else f"chains {listing(numbers.tolist())} are"


def _shares(apart: np.ndarray, statistics: Mapping[str, np.ndarray]) -> str:
    """Each mode's chains and its share of the mass, given which pairs of chains are `apart`."""
    if "log_mass" not in statistics:
        return ""
    firsts = apart.argmin(1)
    groups = [np.flatnonzero(firsts == first) for first in np.unique(firsts)]
    masses = np.array([statistics["log_mass"][group].mean() for group in groups])
    shares = np.exp(masses - np.logaddexp.reduce(masses))
    parts = [f"{_chains(group)} in one with roughly {share:.0%}" for group, share in zip(groups, shares, strict=True)]
    return f" ({parts[0]} of the mass; {'; '.join(parts[1:4])})" if len(parts) > 1 else ""
