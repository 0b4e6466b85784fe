"""Plausible values for the cells of a row that are not known: hot-deck multiple imputation (Rubin, 1987)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.core.randomness import torch_stream
from dubio.core.records import Record

_DONORS, _COMPLETIONS = 512, 32
_BLOCK = 2048  # rows whose distances are held at a time


@dataclass(frozen=True, eq=False)
class Donors(Record, kind="donors"):
    """Training rows that lend their values. A blank number comes from similar rows; an unknown label from any.

    Args:
        rows: `[K, D]`, in a random order and with no blanks.
        labels: `[completions, D]`, each column's labels in proportion to their counts, and NaN for numbers.
        learned: `[D]`, the features that were blank so often that the model has learned what a blank means.
    """

    rows: Tensor
    labels: Tensor
    learned: Tensor

    @classmethod
    def of(cls, x: Tensor, widths: Sequence[int], labels: Tensor, learned: Tensor) -> Self:
        """From `x` `[N, D]`, in which each of the user's columns takes one of `widths` and has some known value.

        `labels` `[D]` marks the features that encode a label.
        """
        generator = torch_stream(0, "donors")
        order, blocks = torch.randperm(len(x), generator=generator), []
        for block in x.split(list(widths), 1):
            known = order[~block[order, 0].isnan()][:_DONORS]
            own = block[order[:_DONORS]]
            spare = block[known[torch.arange(len(own)) % len(known)]] if len(known) else torch.zeros_like(own)
            blocks.append(own.where(~own.isnan(), spare))
        count = min(_COMPLETIONS, len(blocks[0]))
        strata = (2 * torch.arange(count) + 1) * len(blocks[0]) // (2 * count)
        ordered = (block[block.unique(dim=0, return_inverse=True)[1].argsort()] for block in blocks)
        typical = torch.cat([block[strata[torch.randperm(count, generator=generator)]] for block in ordered], 1)
        return cls(torch.cat(blocks, 1), typical.where(labels, torch.nan), learned)

    def filled(self, x: Tensor) -> Tensor:
        """`x` with the mean of its plausible values in each unknown cell."""
        partial = x.isnan().any(1).nonzero()[:, 0]
        return x.index_copy(0, partial, self._completed(x[partial], x[partial].isnan()).mean(1)) if len(partial) else x

    def expanded(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The rows of `x`, with several completions of each that needs them; and whose each is. None if none does."""
        unknown = x.isnan() & ~self.learned
        if not (partial := unknown.any(1)).any():
            return None
        completed, position = self._completed(x[partial], unknown[partial]), torch.arange(len(x))
        owners = torch.cat([position[~partial], position[partial].repeat_interleave(completed.shape[1])])
        return torch.cat([x[~partial], completed.flatten(0, 1)]), owners

    def _completed(self, x: Tensor, unknown: Tensor) -> Tensor:
        """`[N, completions, D]`."""
        count, ordered = len(self.labels), self.rows.T.sort().values.contiguous()

        def ranks(rows: Tensor) -> Tensor:  # so that no column's units or far rows decide who is near
            return torch.searchsorted(ordered, rows.detach().T.contiguous()).T.double()

        theirs, nearest = ranks(self.rows), []
        for rows in x.split(_BLOCK):
            known = (~rows.isnan()).double()
            distances = known @ theirs.square().T - 2 * (known * ranks(rows)) @ theirs.T
            nearest.append(distances.argsort(dim=1, stable=True)[:, :count])
        lent = self.rows[torch.cat(nearest)].where(self.labels.isnan(), self.labels)
        return lent.where(unknown[:, None], x[:, None])
