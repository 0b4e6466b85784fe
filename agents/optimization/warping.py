"""A change of the outcome's scale, so that a few very bad runs do not hide the differences between good ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubio.core.scaling import Units

_POWERS = np.linspace(0, 4, 81)
_POWER_SD = 1.0  # of its prior, around 1, which changes nothing


def _box_cox(sizes: np.ndarray, powers: np.ndarray) -> np.ndarray:
    powers = np.where(powers == 0, 1e-12, powers)
    return np.expm1(powers * np.log1p(sizes)) / powers


def _yeo_johnson(z: np.ndarray, power: np.ndarray | float) -> np.ndarray:
    return np.sign(z) * _box_cox(np.abs(z), np.where(z >= 0, power, 2 - power))


@dataclass(frozen=True, eq=False)
class Warp:
    """Yeo and Johnson's power transform of the standardised outcome, between the least and greatest of those seen.

    Beyond `ends` it goes on in straight lines, so that every prediction has a way back.
    """

    units: Units
    power: float
    ends: np.ndarray

    @classmethod
    def of(cls, values: Tensor) -> "Warp":
        """The power that makes `values` `[N, 1]` look most Gaussian."""
        units = Units.of(values)
        z = units.to_model(values)[:, 0].numpy()
        spread = _yeo_johnson(z, _POWERS[:, None]).std(1) + 1e-300
        stretch = (_POWERS - 1) * (np.sign(z) * np.log1p(np.abs(z))).sum()
        evidence = stretch - len(z) * np.log(spread) - 0.5 * ((_POWERS - 1) / _POWER_SD) ** 2
        return cls(units, float(_POWERS[evidence.argmax()]), np.array([z.min(), z.max()]))

    def _slope(self, z: np.ndarray) -> np.ndarray:
        return (1 + np.abs(z)) ** (np.sign(z) * (self.power - 1))

    def to_model(self, values: Tensor) -> Tensor:
        inside = (z := self.units.to_model(values).numpy()).clip(*self.ends)
        return torch.from_numpy(_yeo_johnson(inside, self.power) + self._slope(inside) * (z - inside))

    def to_user(self, values: Tensor) -> Tensor:
        inside = values.numpy().clip(*_yeo_johnson(self.ends, self.power))
        powers = np.where(inside >= 0, self.power, 2 - self.power)
        powers = np.where(powers == 0, 1e-12, powers)
        z = np.sign(inside) * np.expm1(np.log1p(powers * np.abs(inside)) / powers)
        return self.units.to_user(torch.from_numpy(z + (values.numpy() - inside) / self._slope(z)))
