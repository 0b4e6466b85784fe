"""Gradient-based chains, such as NUTS and MALA, on a small network's own program."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dubio.core.devices import CPU
from dubio.core.dispatch import fits
from dubio.core.errors import InputError
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import thinned
from dubio.inference.diagnostics.convergence import diagnose
from dubio.inference.networks.belief import NetworkBelief, network_belief
from dubio.inference.networks.trainer import on_grid
from dubio.inference.networks.validation import draw_count
from dubio.inference.programs.program import Program
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.chains import FullBatchSampler
from dubio.models.neural_network import SAMPLING_PRIOR_SCALE, NeuralNetwork

_MOST_WEIGHTS = 2000
_WATCHED_ROWS = 16
_R_HAT, _DIVERGENT_SHARE = 1.1, 0.1


@fits(FullBatchSampler, NeuralNetwork, when=lambda method, _: method._needs_gradients)
def fit_program(method: FullBatchSampler, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    name, widths = type(method).__name__, model._widths(data.x, data.y)
    if (size := model._architecture(widths).size) > _MOST_WEIGHTS:
        raise InputError(
            f"{name} takes networks of up to {_MOST_WEIGHTS:,} weights, not {size:,}; use SGLD or Ensemble"
        )
    if data.device != CPU:
        raise InputError(f"{name} runs only on the CPU; leave out device=")
    given, targets = model._given_noise(data.scaling), data.y.shape[1]

    def mixture(trace: Trace, kept: slice | torch.Tensor) -> NetworkBelief:
        noise = (
            data.y.new_full((targets,), float(not model.heteroscedastic)) if given is None else given.expand(targets)
        )
        if "noise_variance" in trace:
            noise = trace["noise_variance"].flatten(0, 1)[kept, None]
        return network_belief(model, widths, trace["weights"].flatten(0, 1)[kept], noise, data.y.new_ones(targets))

    def judge(trace: Trace) -> list[str]:
        """Swapping two units changes no prediction, so chains never agree on weights. They must agree on these."""
        rows = data.x[torch.linspace(0, len(data.x) - 1, _WATCHED_ROWS).long()]
        predictions = mixture(trace, slice(None)).each(rows)[0].reshape(*trace._shape, -1)
        problems, total = [], trace._shape.numel()
        if not (r_hat := np.max(diagnose(predictions.numpy()).r_hat)) <= _R_HAT:
            problems.append(
                f"the chains disagree about the predictions (R-hat up to {r_hat:.2f}), so they have not explored the "
                "posterior; run them longer, or use Ensemble"
            )
        if trace.divergences > _DIVERGENT_SHARE * total:
            problems.append(f"{trace.divergences} of {total} trajectories diverged; raise target_accept")
        return problems

    sampled = replace(model, prior_scale=model.prior_scale or SAMPLING_PRIOR_SCALE)
    program = Program(partial(sampled._program, data.scaling), (on_grid(data.x), on_grid(data.y)), None)
    trace, total = method._infer(program, seed, judge)[0], method.chains * method.draws
    return mixture(trace, thinned(total, draw_count(size, total)))
