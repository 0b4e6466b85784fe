"""The plate of each axis of each site, and the labels that the user gave to plates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dubio.core.errors import InputError, nearest
from dubio.core.records import Record
from dubio.inference.programs.density import element_names
from dubio.inference.programs.sites import Sites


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
            labels = found[plate] = given.tolist() if hasattr(given, "tolist") else list(given)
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

    def _state(self) -> dict[str, Any]:
        """Dates and other objects are stored as text."""
        coords = {
            plate: [label if isinstance(label, str | int | float) else str(label) for label in labels]
            for plate, labels in self.coords.items()
        }
        return {"axes": dict(self.axes), "coords": coords}
