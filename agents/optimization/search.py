"""Finds the untried setting that an acquisition function scores highest."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dubio.agents.optimization.spaces import Setting, Space
from dubio.core.posterior import Posterior
from dubio.core.randomness import derive, normal, torch_stream
from dubio.core.scaling import Units

_SPREAD, _NEARBY, _STARTS = 512, 128, 6
_SAFE_SHARE = 0.8
_RESOLUTION = 1e-4  # of each range: settings closer than this are the same experiment


def cube_of(space: Space) -> Units:
    low, high = space._bounds()
    return Units(low, high - low)


def untried(space: Space, settings: list[Setting], taken: Collection[Setting]) -> list[Setting]:
    known = set(taken)
    return [setting for setting in dict.fromkeys(settings) if setting not in known]


def best_setting(
    acquisition: Any, space: Space, taken: list[Setting], leader: Setting, success: Posterior | None, seed: int
) -> Setting:
    """Scores every setting of a small space. In any other, scores a sample and climbs from the best of it.

    `success` predicts the chance that a run does not fail. Settings where that is well below the best come last.
    """
    cube = cube_of(space)

    def ranked(settings: list[Setting]) -> tuple[list[Setting], Tensor]:
        points = cube.to_model(space._features(settings))
        with torch.no_grad():
            scores = torch.cat([acquisition(block[:, None]) for block in points.split(1024)])
        order = scores.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
        if success is not None:
            chances = success.predict(space._features(settings)).mean[order, 0]
            risky = chances < _SAFE_SHARE * chances.max().clamp(max=1)
            order = order[risky.byte().argsort(stable=True)]
        return [settings[position] for position in order], points[order]

    if (listed := space._listed()) is not None:
        return ranked(untried(space, listed, taken))[0][0]
    centre = cube.to_model(space._features([leader]))
    nearby = centre + 0.08 * normal(torch_stream(seed, "nearby"), _NEARBY, centre.shape[1])
    sample = space._spread(_SPREAD + len(taken), derive(seed, "spread")) + space._nearest(cube.to_user(nearby))
    settings, points = ranked(untried(space, sample, taken))
    climbed = space._nearest(cube.to_user(_climb(acquisition, points[:_STARTS], space._numeric())))
    settings, points = ranked(untried(space, climbed + settings[: 8 * _STARTS], taken))
    distances = torch.cdist(points, cube.to_model(space._features(taken)), p=torch.inf).amin(1)
    return settings[int((distances > _RESOLUTION).byte().argmax())]


def _climb(acquisition: Any, starts: Tensor, numeric: Tensor) -> Tensor:
    from botorch.exceptions import OptimizationWarning
    from botorch.generation import gen_candidates_scipy

    if not numeric.any():
        return starts
    fixed = {int(feature): starts[:, feature] for feature in (~numeric).nonzero()[:, 0]}
    with warnings.catch_warnings(record=True), torch.enable_grad():
        # A climb that stops early is harmless: its end is scored against its start.
        warnings.simplefilter("ignore", OptimizationWarning)
        ends, _ = gen_candidates_scipy(
            starts[:, None], acquisition, 0.0, 1.0, options={"maxiter": 60}, fixed_features=fixed or None
        )
    return ends[:, 0].detach()
