"""Greedy information gain, `I(S) = log det(I + N^-1 K_SS) / 2`, without the candidates' full covariance.

Adding x gains `log(1 + var(x) / noise(x)) / 2`, and lowers every variance by a rank-one update. Gains only ever
shrink, so an old gain bounds the new one, and only candidates that might still be the best are brought up to date:
Minoux's (1978) lazy greedy algorithm, here on blocks of candidates.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dubio.core.progress import progress
from dubio.core.protocols import Belief, JointlyGaussian
from dubio.core.randomness import torch_stream
from dubio.core.records import is_users
from dubio.core.scaling import Scaling

Covariance = Callable[[Tensor, Tensor], Tensor]  # of two sets of candidates, given by position

_DRAWS = 256
_FIRST_BLOCK, _LARGEST_BLOCK, _JOINT_BLOCK = 256, 8192, 256
_LEAST_NOISE = 1e-10  # of the largest variance; without noise, one label would hold infinite information


class GaussianOutput:
    """One Gaussian output's distribution over the candidates, given the picks so far."""

    def __init__(self, covariance: Covariance, variance: Tensor, noise: Tensor) -> None:
        self._covariance, self._variance = covariance, variance
        self._noise = noise.clamp_min(_LEAST_NOISE * variance.max() + 1e-300)
        self._picks = torch.zeros(0, dtype=torch.long)
        self._factor = variance.new_zeros(0, 0)  # Cholesky's, of the picks' covariance with their noise

    def _explained(self, rows: Tensor) -> Tensor:
        if not len(self._picks):
            return self._variance.new_zeros(0, len(rows))
        return torch.linalg.solve_triangular(self._factor, self._covariance(rows, self._picks).T, upper=False)

    def gains(self, rows: Tensor) -> Tensor:
        left = (self._variance[rows] - self._explained(rows).square().sum(0)).clamp_min(0)
        return 0.5 * (left / self._noise[rows]).log1p()

    def add(self, row: Tensor) -> None:
        """`row` is `[1]`."""
        known = self._explained(row)[:, 0]
        pivot = ((self._variance[row] - known @ known).clamp_min(0) + self._noise[row]).sqrt()
        self._factor = torch.nn.functional.pad(self._factor, (0, 1, 0, 1))
        self._factor[-1] = torch.cat([known, pivot])
        self._picks = torch.cat([self._picks, row])


def lazy_greedy(outputs: list[GaussianOutput], count: int, n: int) -> tuple[Tensor, Tensor]:
    """`n` of `count` candidates, and what each gained in nats. Outputs are independent, so their gains add up."""

    def gains(rows: Tensor) -> Tensor:
        return torch.cat([sum(output.gains(block) for output in outputs) for block in rows.split(_LARGEST_BLOCK)])  # type: ignore[misc]

    bounds, picks, gained = gains(torch.arange(count)), [], []
    with progress("selecting", n, "row") as bar:
        for _ in range(n):
            stale, best, size = bounds.clone(), -torch.inf, _FIRST_BLOCK
            while len(contenders := (stale > best).nonzero()[:, 0]):
                rows = contenders[stale[contenders].topk(min(size, len(contenders))).indices]
                bounds[rows], stale[rows] = gains(rows).minimum(bounds[rows]), -torch.inf
                best, size = max(best, float(bounds[rows].max())), 2 * size
            picks.append(pick := bounds.argmax()[None])
            gained.append(bounds[pick])
            bounds[pick] = -torch.inf
            for output in outputs:
                output.add(pick)
            bar.update()
    return torch.cat(picks), torch.cat(gained)


def outputs_of(belief: Belief, scaling: Scaling, candidates: Tensor, seed: int) -> list[GaussianOutput]:
    """Exact for a Gaussian belief. Any other is matched by the Gaussian with the covariance of its draws."""
    x = scaling.x.to_model(candidates)
    predictives = [belief.predict(block) for block in x.split(_LARGEST_BLOCK)]
    variance, noise = (
        torch.cat([getattr(p, f"{kind}_variance") for p in predictives]) for kind in ("epistemic", "aleatoric")
    )
    if isinstance(belief, JointlyGaussian):
        if not is_users(type(belief)) and (between := getattr(belief, "covariance", None)):
            return [GaussianOutput(lambda a, b: between(x[a], x[b]), variance[:, 0], noise[:, 0])]
        joint = belief.joint

        def from_joint(a: Tensor, b: Tensor) -> Tensor:
            return torch.cat([joint(x[torch.cat([b, rows])])[1][len(b) :, : len(b)] for rows in a.split(_JOINT_BLOCK)])

        return [GaussianOutput(from_joint, variance[:, 0], noise[:, 0])]
    functions = belief.draw(_DRAWS, torch_stream(seed, "information"))

    def deviations(rows: Tensor) -> Tensor:
        values = functions(x[None, rows])[0]
        return (values - values.mean(0)) / _DRAWS**0.5

    def from_draws(column: int) -> Covariance:
        return lambda a, b: deviations(a)[..., column].T @ deviations(b)[..., column]

    variance = torch.cat([deviations(rows).square().sum(0) for rows in torch.arange(len(x)).split(1024)])
    return [
        GaussianOutput(from_draws(column), variance[:, column], noise[:, column]) for column in range(variance.shape[1])
    ]
