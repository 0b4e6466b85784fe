"""The joint distribution of a few discrete variables, and its information measures."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dubio.core.arrays import as_tensor, require_finite
from dubio.core.distributions.variables import Names, checked_names, evidence, matching_order, names_at, positions
from dubio.core.errors import InputError


class ProbabilityTable:
    """A joint distribution of discrete variables, with the methods of `Gaussian`. Information is in nats.

    Args:
        probs: `probs[i, j, ...]` is the probability that the first variable is i, the second j, and so on.
        names: The variables' names, by which they can be chosen as well as by position.
        normalize: Whether the entries may be counts or weights.
    """

    def __init__(self, probs: Any, names: Sequence[str] | None = None, *, normalize: bool = False) -> None:
        table = as_tensor(probs, "probs")
        require_finite(table, "probs")
        if not table.ndim or not table.any() or (table < 0).any():
            raise InputError("probs must have an axis for each variable, no negative entry, and a positive one")
        if not normalize and abs(table.sum() - 1) > 1e-6:
            raise InputError(f"probs sums to {table.sum():.7g}, not 1; for counts or weights, pass normalize=True")
        self._probs, self._names = table / table.sum(), checked_names(names, table.ndim)

    @property
    def probs(self) -> Tensor:
        return self._probs.clone()

    @property
    def names(self) -> Names:
        return self._names

    def marginal(self, which: Any) -> "ProbabilityTable":
        """The distribution of the variables `which`, in the order given. `table[which]` is the same."""
        chosen = self._positions(which)
        names, order = names_at(self._names, chosen), [*chosen, *self._others(chosen)]
        table = self._summed(chosen).permute(order)
        return ProbabilityTable(table.reshape(table.shape[: len(chosen)]), names)

    def conditional(self, given: Mapping[Any, int]) -> "ProbabilityTable":
        """The distribution of the other variables, `given` `{variable: value}`. Impossible values are an error."""
        known, values, rest = evidence(given, self._probs.ndim, self._names)
        for position, value in zip(known, values, strict=True):
            if value not in range(count := self._probs.shape[position]):
                variable = self._names[position] if self._names else position
                raise InputError(f"variable {variable!r} takes the values 0 to {count - 1}, not {value!r}")
        table = self._probs.permute(*known, *rest)[tuple(map(int, values))]
        if not table.any():
            raise InputError(f"{dict(given)} is impossible: its probability is 0")
        return ProbabilityTable(table, names_at(self._names, rest), normalize=True)

    def entropy(self, which: Any = slice(None), given: Any = ()) -> Tensor:
        """H[`which` | `given`], by default of all the others."""
        chosen, known = self._positions(which), self._positions(given)
        return self._expected(self._summed(known).log() - self._summed(chosen + known).log())

    def kl(self, other: "ProbabilityTable") -> Tensor:
        """KL(self || `other`). It is infinite if `other` rules out something that this allows."""
        if isinstance(other, ProbabilityTable) and other._probs.ndim == self._probs.ndim:
            table = other._probs.permute(matching_order(self._names, other._names, self._probs.ndim))
            if table.shape == self._probs.shape:
                return self._expected(self._probs.log() - table.log())
        raise InputError(f"the other must be a ProbabilityTable of shape {tuple(self._probs.shape)}, not {other!r}")

    def mutual_information(self, first: Any, second: Any, given: Any = ()) -> Tensor:
        """I(`first`; `second` | `given`)."""
        a, b, c = map(self._positions, (first, second, given))
        joint, known, with_a, with_b = (self._summed(which).log() for which in (a + b + c, c, a + c, b + c))
        return self._expected(joint + known - with_a - with_b)

    __getitem__ = marginal
    __iter__ = None  # indexing would otherwise make it look like a sequence

    def _positions(self, which: Any) -> list[int]:
        return positions(which, self._probs.ndim, self._names)

    def _others(self, chosen: list[int]) -> list[int]:
        return [axis for axis in range(self._probs.ndim) if axis not in chosen]

    def _summed(self, kept: list[int]) -> Tensor:
        others = self._others(kept)
        return self._probs.sum(others, keepdim=True) if others else self._probs

    def _expected(self, logs: Tensor) -> Tensor:
        return (self._probs * logs).where(self._probs > 0, 0.0).sum().clamp_min(0)

    def __repr__(self) -> str:
        names = f", names={self._names}" if self._names else ""
        return f"ProbabilityTable(shape={tuple(self._probs.shape)}{names})"
