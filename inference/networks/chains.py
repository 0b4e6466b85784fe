"""Gradient-based chains, such as NUTS and MALA, on a small network's own program (Neal, 1996)."""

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
from dubio.inference.networks.trainer import quantised
from dubio.inference.networks.validation import draw_count
from dubio.inference.programs.program import Program
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.chains import FullBatchSampler
from dubio.inference.samplers.nuts import NUTS
from dubio.models.neural_network import SAMPLING_PRIOR_SCALE, NeuralNetwork

_MAX_WEIGHTS = 2000
_MONITORED_ROWS = 16
_MAX_R_HAT, _MAX_DIVERGENT_SHARE = 1.1, 0.1
# The curvature changes as units come into and out of use, so a step that suits the warm-up can diverge later.
_TARGET_ACCEPT = 0.95


@fits(FullBatchSampler, NeuralNetwork, when=lambda method, _: method._needs_gradients)
def fit_program(method: FullBatchSampler, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    name, widths = type(method).__name__, model._widths(data.x, data.y)
    if (size := model._architecture(widths).size) > _MAX_WEIGHTS:
        raise InputError(f"{name} takes networks of up to {_MAX_WEIGHTS:,} weights, not {size:,}; use SGLD or Ensemble")
    if data.device != CPU:
        raise InputError(f"{name} runs only on the CPU; leave out device=")
    if isinstance(method, NUTS):
        method = replace(method, target_accept=method.target_accept or _TARGET_ACCEPT, warmup=method._longest_warmup)
    if method.init is None:  # a network has countless modes, and predicts best from chains in several
        method = replace(method, init="random")
    given, targets = model._given_noise(data.scaling), data.y.shape[1]
    fixed = data.y.new_full((targets,), float(not model.heteroscedastic)) if given is None else given.expand(targets)

    def mixture(trace: Trace, kept: slice | torch.Tensor) -> NetworkBelief:
        noise = trace["noise_variance"].flatten(0, 1)[kept, None] if "noise_variance" in trace else fixed
        return network_belief(model, widths, trace["weights"].flatten(0, 1)[kept], noise, data.y.new_ones(targets))

    def check_predictions(trace: Trace) -> list[str]:
        """Swapping two units changes no prediction, so chains never agree on weights. They must agree on these."""
        rows = data.x[torch.linspace(0, len(data.x) - 1, _MONITORED_ROWS).long()]
        predictions = mixture(trace, slice(None)).each(rows)[0].reshape(*trace._shape, -1)
        problems, total = [], trace._shape.numel()
        if not (r_hat := np.max(diagnose(predictions.numpy()).r_hat)) <= _MAX_R_HAT:
            problems.append(
                f"the chains disagree about the predictions (R-hat up to {r_hat:.2f}), so they have not explored the "
                "posterior; run them longer, or use Ensemble"
            )
        if trace.divergences > _MAX_DIVERGENT_SHARE * total:
            problems.append(f"{trace.divergences} of {total} trajectories diverged; raise target_accept")
        return problems

    sampled = replace(model, prior_scale=model.prior_scale or SAMPLING_PRIOR_SCALE)
    program = Program(partial(sampled._program, data.scaling), (quantised(data.x), quantised(data.y)), None)
    trace, total = method._infer(program, seed, check_predictions)[0], method.chains * method.draws
    return mixture(trace, thinned(total, draw_count(size, total)))
