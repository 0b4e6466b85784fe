"""The plate of each axis of each site, and the labels that the user gave to plates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from dubio.core.errors import InputError, nearest
from dubio.core.records import Record
from dubio.inference.programs.density import element_names
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.workflow.arguments import packed, unpacked


@dataclass(frozen=True)
class Labels(Record, kind="trace_labels"):
    axes: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, sites: Sites, coords: Mapping[str, Any]) -> "Labels":
        if not isinstance(coords, Mapping):
            raise InputError(f'coords must map plates to their labels, as in {{"county": names}}, not {coords!r:.60}')
        found = {}
        for plate, given in coords.items():
            if plate not in sites.plates:
                raise InputError(
                    f"coords names the plate {plate!r}, which the program lacks; {nearest(str(plate), sites.plates)}"
                )
            labels = found[plate] = _listed(given)
            if len(labels) != sites.plates[plate]:
                raise InputError(
                    f"coords has {len(labels)} labels for the plate {plate!r}, of size {sites.plates[plate]}"
                )
        return cls({name: axes for name, axes in sites.axes.items() if any(axes)}, found)

    def plates(self, name: str, rank: int) -> Sequence[str | None]:
        """Of the site's first `rank` axes."""
        return [*self.axes.get(name, ()), *[None] * rank][:rank]

    def elements(self, name: str, shape: Sequence[int]) -> list[str]:
        plates = self.plates(name, len(shape))
        return element_names(
            name, [self.coords.get(plate or "", size) for plate, size in zip(plates, shape, strict=True)]
        )

    def rows(self, name: str, chosen: Tensor) -> list[str]:
        """The names of those elements of a site where `chosen` is true."""
        return list(compress(self.elements(name, chosen.shape), chosen.flatten().tolist()))

    def _state(self) -> dict[str, Any]:
        return {"axes": dict(self.axes), "coords": {plate: _packed(labels) for plate, labels in self.coords.items()}}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Labels":
        return cls(state["axes"], {plate: list(unpacked(labels)) for plate, labels in state["coords"].items()})


def _listed(labels: Any) -> list[Any]:
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "M":
        labels = labels.astype("datetime64[us]")  # nanoseconds would come out as integers
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def _packed(labels: Sequence[Any]) -> Any:
    """Dates go in a table, and other objects as text."""
    if all(isinstance(label, date) for label in labels):
        import pandas as pd

        return packed(pd.Series(labels))
    return packed([label if isinstance(label, str | int | float) else str(label) for label in labels])
