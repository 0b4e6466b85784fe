"""Wide stretches of a number's range that no run has tried, as in a two-level design.

If the results on both sides agree, a smooth model is sure that nothing happens between them. Only a run there can
tell, as a design's centre point checks for curvature.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dubio.agents.optimization.factors import Real
from dubio.agents.optimization.spaces import Setting, Space

_WIDE = 0.6  # of the range
_FEWEST_RUNS = 8  # with fewer, the model is unsure anyway
_SAMPLE = 256


class Gap(NamedTuple):
    factor: str
    feature: int
    ends: tuple[float, float]  # in the factor's units
    middle: tuple[float, float]  # its central half, in the cube

    def holds(self, points: Tensor) -> Tensor:
        return (self.middle[0] <= points[:, self.feature]) & (points[:, self.feature] <= self.middle[1])

    def __str__(self) -> str:
        return f"no run has had {self.factor} between {self.ends[0]:g} and {self.ends[1]:g}"


def wide_gaps(space: Space, settings: Sequence[Setting]) -> list[Gap]:
    """Those between the `settings`, in whose middle the space has something to offer."""
    if len(settings) < _FEWEST_RUNS:
        return []
    (values, rows), found = space._points(settings).clamp(0, 1).sort(0), []
    widths, places = values.diff(dim=0).max(0)
    for position, (name, factor) in enumerate(space.factors.items()):
        if isinstance(factor, Real) and (width := float(widths[feature := sum(space._widths[:position])])) > _WIDE:
            at = int(places[feature])
            low, high = (settings[row][position] for row in rows[at : at + 2, feature].tolist())
            start = float(values[at, feature])
            found.append(Gap(name, feature, (low, high), (start + width / 4, start + 3 * width / 4)))
    if not found:
        return []
    offered = space._sample(_SAMPLE, 0) if space._listed is None else space._listed_points
    return [gap for gap in found if gap.holds(offered).any()]
