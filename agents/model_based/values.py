"""The terminal value, learned off-policy by fitted value iteration through the model."""

from collections.abc import Callable

import torch
from torch import Tensor

from dubio.agents.model_based.planners import perturbations
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.core.randomness import derive, torch_stream
from dubio.inference.networks.ensemble import Ensemble
from dubio.models import NeuralNetwork

_NETWORK, _METHOD = NeuralNetwork(hidden=(32, 32)), Ensemble(members=2, steps=900, learning_rate=0.03)
_STATES, _PLANS, _STEPS = 500, 12, 8  # of a sweep: its states, the plans that are tried from each, and their length
_IMAGINED_SHARE = 0.6  # of the states: those move on along a plan after a sweep, and the others go back to real ones


@torch.no_grad()
def learned_value(
    simulators: Callable[[int], WorldSimulator], states: Tensor, sweeps: int, seed: int, value: Regression | None
) -> Regression | None:
    """Each sweep regresses V(x) on the best of a few short plans from x, each followed by the last sweep's `value`.

    The x are real `states` `[N, D]`, and imagined ones that follow from them, since that is where plans end.
    `simulators` gives a new draw of the world for each seed.
    """
    generator, positions = torch_stream(seed, "plans"), torch.arange(_STATES)

    def real() -> Tensor:
        return states[torch.randint(len(states), (_STATES,), generator=generator)]

    x = real()
    for sweep in range(sweeps):
        simulator = simulators(derive(seed, "world", sweep))
        guess, discount = states.new_zeros(_STEPS, simulator.world.actions.size), simulator.agent.discount
        plans = torch.from_numpy(perturbations(_STATES * _PLANS, guess, generator))
        held = 3 * plans[1::_PLANS, :1]  # a firm action and its opposite, which random plans seldom keep up
        plans[1::_PLANS], plans[2::_PLANS] = held, -held
        outlook = simulator.rollouts(x.repeat_interleave(_PLANS, 0), _STEPS, generator)(plans.clamp(-1, 1))
        terminal = None if value is None else simulator.drawn(value, "value").capped(outlook.ends)
        returns = outlook.returns(terminal).mean(0).reshape(_STATES, _PLANS)
        targets, best = returns.where(returns.isfinite(), -torch.inf).max(1)
        if not (usable := targets.isfinite()).any():
            raise FloatingPointError("no plan's return is finite; look at the model, and at any function that you gave")
        if discount < 1:
            # No return can beat the best step repeated for ever, which stops a maximum of errors from feeding itself.
            targets = targets.clamp(*(outlook.rewards / (1 - outlook.carries)).nan_to_num().aminmax())
        value = Regression.fitted(_NETWORK, _METHOD, x[usable], targets[usable, None], derive(seed, sweep), value)

        taken = positions * _PLANS + best.where(positions % 2 == 0, 0)  # the best plan, or a random one
        alive = (outlook.carries[0, :, taken] / discount).prod(0) if isinstance(outlook.carries, Tensor) else 1.0
        moves = torch.rand(_STATES, generator=generator, dtype=torch.float64) < _IMAGINED_SHARE * alive
        ends = outlook.ends[0, taken]
        x = ends.where((moves & ends.isfinite().all(1))[:, None], real())
    return value
