"""An optimiser for small networks whose gradients are dear, and so worth more arithmetic than Adam spends on them."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dubio.agents.model_free.networks import Network
from dubio.agents.model_free.passes import AVERAGE, FIRST_MOMENT, GRADIENT, SECOND_MOMENT, WEIGHTS

_BETA1, _BETA2, _EPSILON = 0.9, 0.98, 1e-8
_REFRESH = 20  # steps between eigendecompositions


class Soap:
    """SOAP (Vyas et al., 2024): Adam on each layer's matrix, in the eigenbases of its gradient's two covariances.

    Unlike theirs, a new basis is exact, and the second moments are carried into it as independent variances. Until the
    first, this is Adam. The moments stay in the network's `state`.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        sides = [side for below, above in pairwise(network.widths) for side in (above, below + 1)]
        self._covariances = [np.zeros((network.members, side, side)) for side in sides]
        self._bases = [np.tile(np.eye(side), (network.members, 1, 1)) for side in sides]

    def step(self, rate: float) -> None:
        """Descend the network's gradient."""
        network, at = self._network, 0
        share, state = network.count_step(), network.state.cpu().numpy().reshape(6, network.members, -1)
        size = rate * (1 - _BETA2**network.steps) ** 0.5 / (1 - _BETA1**network.steps)
        for layer, (below, above) in enumerate(pairwise(network.widths)):
            blocks = state[..., at : (at := at + above * (below + 1))].reshape(6, -1, above, below + 1)
            gradient, first, second = blocks[GRADIENT].astype(np.float64), blocks[FIRST_MOMENT], blocks[SECOND_MOMENT]
            left, right = self._bases[2 * layer : 2 * layer + 2]
            first += (1 - _BETA1) * (gradient - first)
            second += (1 - _BETA2) * (np.square(left.mT @ gradient @ right) - second)
            blocks[WEIGHTS] -= size * left @ (left.mT @ first @ right / (np.sqrt(second) + _EPSILON)) @ right.mT
            for side, (factor, variances) in enumerate([(gradient, second), (gradient.mT, second.mT)], 2 * layer):
                self._covariances[side] += (1 - _BETA2) * (factor @ factor.mT - self._covariances[side])
                if network.steps % _REFRESH == 0 and np.isfinite(self._covariances[side]).all():
                    basis = np.ascontiguousarray(np.linalg.eigh(self._covariances[side])[1])
                    variances[:], self._bases[side] = np.square(basis.mT @ self._bases[side]) @ variances, basis
        state[AVERAGE] += share * (state[WEIGHTS] - state[AVERAGE])
        if not network.state.is_cpu:
            network.state.copy_(torch.from_numpy(state.reshape(6, -1)))

    def snapshot(self) -> dict[str, Any]:
        return {"covariances": self._covariances, "bases": self._bases}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._covariances, self._bases = ([part.copy() for part in snapshot[key]] for key in ("covariances", "bases"))
