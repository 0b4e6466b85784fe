"""A learned model of one outcome (dynamics, reward, termination or value), and functions drawn from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based import ilqr, network_loops, physics
from dubio.agents.model_based.curved_terms import NativeAutoregression
from dubio.agents.model_based.network_loops import NativeEnsemble
from dubio.core.posterior import Draws, Posterior
from dubio.core.protocols import Method, Model
from dubio.core.randomness import balanced_choice, torch_stream
from dubio.core.records import Record
from dubio.core.scaling import TamedUnits
from dubio.inference.networks.belief import NetworkBelief
from dubio.models.architectures import Dense
from dubio.models.neural_network import LEAST_NOISE


@dataclass(frozen=True, eq=False)
class Regression(Record, kind="regression_of_outcomes"):
    """The posterior covers the targets that have varied. The others keep their one value, in `constants` `[L]`.

    A classifier's one target is the log odds of its second class.
    """

    posterior: Posterior | None
    varies: Tensor
    constants: Tensor
    span: Tensor  # [2, L]: the range of the targets
    autoregressive: bool = False  # whether the posterior is from `fit_autoregression`

    @classmethod
    def fitted(
        cls,
        model: Model,
        method: Method,
        x: Tensor,
        y: Tensor,
        seed: int,
        start: "Regression | None",
        *,
        residual: bool = True,
    ) -> Self:
        # A user's program may count on its columns.
        varies = (y != y[0]).any(0) | model._has_own_program
        earlier = start.posterior if start and torch.equal(start.varies, varies) else None
        posterior = (
            physics.refit_dynamics(model, method, x, y[:, varies], seed, earlier, residual=residual)
            if varies.any()
            else None
        )
        return cls(posterior, varies, y[0].where(~varies, 0.0), torch.stack(y.aminmax(dim=0)))

    @classmethod
    def constant(cls, values: Tensor) -> Self:
        return cls(None, torch.zeros(len(values), dtype=torch.bool), values, values.expand(2, -1))

    @cached_property
    def networks(self) -> NativeEnsemble | None:
        """The members as the native loops take them, if they are plain networks."""
        if self.posterior is None:
            return None
        belief, scaling = self.posterior._beliefs()[0]
        if type(belief) is not NetworkBelief or belief.centre is not None or isinstance(scaling.x, TamedUnits):
            return None
        dense, count, size = Dense(belief.widths), len(belief.members), len(self.varies)
        pieces = belief.members.split(dense.sizes, 1)
        blocks = [
            torch.cat([matrix.reshape(count, -1, bias.shape[1]) * scales[0], bias[:, None] * scales[1]], 1)
            for matrix, bias, scales in zip(pieces[::2], pieces[1::2], dense.scales, strict=True)
        ]
        spread = torch.eye(size, dtype=torch.float64)[self.varies]  # from the posterior's targets to all of them
        noise = torch.zeros(count, 2, size, dtype=torch.float64)
        if belief.model.classifies:
            blocks[-1] = blocks[-1].diff(dim=2)
        else:
            halves = 1 + belief.model.heteroscedastic
            blocks[-1] = blocks[-1] @ torch.block_diag(*[spread] * halves)
            factor = belief.noise_factor * (halves - 1)
            noise[:, :1] = (belief.noise + LEAST_NOISE * factor) @ spread
            noise[:, 1] = factor @ spread
        return NativeEnsemble(
            torch.cat([block.flatten(1) for block in blocks], 1).float().numpy(),
            np.array([*belief.widths[:-1], blocks[-1].shape[2]]),
            torch.stack([scaling.x.shift, 1 / scaling.x.scale]).numpy(),
            torch.stack([self.constants + scaling.y.shift @ spread, scaling.y.scale @ spread]).numpy(),
            noise.float().numpy(),
        )


NativeFunctions = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # as `ParticleFunctions.evaluate`


class NativeNetworks:
    """`NativeFunctions` that are these `members` of an ensemble."""

    def __init__(self, networks: NativeEnsemble, members: np.ndarray, held: Tensor | None) -> None:
        if held is not None:
            inputs = networks.inputs.copy()
            inputs[1, : len(held)] *= held.isnan().numpy()[: inputs.shape[1]]  # the held value is the shift
            networks = networks._replace(inputs=inputs)
        self.networks, self.members, self.work = networks, members, networks.workspace()

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, sds = np.empty((2, *x.shape[:2], self.networks.outputs.shape[1]))
        network_loops.apply(self.networks, self.members, x, values, sds, self.work)
        return values, sds


class ParticleFunctions:
    """A function for each of S particles: each its own, or with `shared` the same one for all.

    Plain networks and autoregressions run natively unless a gradient is wanted. `native=False` is their twin, which any
    posterior takes. The first inputs are taken to be `held`, wherever that is not NaN, and surplus ones are ignored.
    """

    def __init__(
        self,
        source: Regression,
        particles: int,
        seed: int,
        *,
        shared: bool = False,
        held: Tensor | None = None,
        native: bool = True,
    ) -> None:
        self._source, self._seed, self._count = source, seed, 1 if shared else particles
        self.particles, self._held, self._may_be_native, self._shared = particles, held, native, shared

    @cached_property
    def _native(self) -> NativeFunctions | None:
        source, seed = self._source, self._seed
        if not self._may_be_native or source.posterior is None:
            return None
        if source.autoregressive:
            return NativeAutoregression(source.posterior, source.varies.numpy(), self._count, self.particles, seed)
        if source.networks is not None:
            chosen = balanced_choice(torch_stream(seed, "draw", 0), len(source.networks.weights), self._count)
            return NativeNetworks(source.networks, np.resize(chosen.numpy(), self.particles), self._held)
        return physics.native_functions(source.posterior, self._count, seed, self._of_residual)

    def _of_residual(self, posterior: Posterior, seed: int) -> NativeFunctions:
        residual = replace(self._source, posterior=posterior)
        return ParticleFunctions(residual, self.particles, seed, shared=self._shared).evaluate

    @cached_property
    def _native_mean(self) -> NativeFunctions | None:
        source = self._source
        if not (source.posterior and self._may_be_native) or self._shared:
            return None
        if source.autoregressive:
            return NativeAutoregression(source.posterior, source.varies.numpy(), 1, 1, None)
        return physics.native_centre(source.posterior, self._mean_of_residual)

    def _mean_of_residual(self, posterior: Posterior) -> NativeFunctions:
        mean = ParticleFunctions(replace(self._source, posterior=posterior), self.particles, self._seed).mean
        return lambda x: (mean(x[0])[None],) * 2

    @cached_property
    def _draws(self) -> Draws | None:
        return None if self._source.posterior is None else self._source.posterior.draw(self._count, self._seed)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """At each particle's rows `[S, N, D]`, the values and the sd of the noise around them, `[S, N, L]`."""
        source = self._source
        shape = (*x.shape[:2], len(source.varies))
        if self._native is not None and not x.requires_grad:
            results = self._native(x.contiguous().numpy())
            return torch.from_numpy(results[0]), torch.from_numpy(results[1])
        if source.posterior is None or self._draws is None:
            return source.constants.expand(shape), x.new_zeros(shape)
        x = x[..., : source.posterior._layout.inputs]
        if self._held is not None:
            held = torch.nn.functional.pad(self._held, (0, x.shape[2] - len(self._held)), value=torch.nan)
            x = x.where(held.isnan(), held)
        values, noise = self._draws._evaluate(x.reshape(self._count, -1, x.shape[2]))
        if source.posterior.model.classifies:
            return values.clamp_min(1e-300).log().diff(dim=2).reshape(shape), x.new_zeros(shape)
        sds = noise.sqrt().expand_as(values)
        if values.shape[2] < shape[2]:
            spread = torch.eye(shape[2], dtype=torch.float64)[source.varies]
            values, sds = source.constants + values @ spread, sds @ spread
        return values.reshape(shape), sds.reshape(shape)

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, on contiguous arrays."""
        if self._native is not None:
            return self._native(x)
        values, sds = self(torch.from_numpy(x))
        return values.detach().numpy().copy(), sds.detach().numpy().copy()

    def mean(self, x: np.ndarray) -> np.ndarray:
        """The posterior mean `[N, L]` at contiguous rows `[N, D]`, or else the particles' mean."""
        if self._native_mean is not None:
            return self._native_mean(x[None])[0][0]
        return self.evaluate(x[None].repeat(self.particles, 0))[0].sum(0) / self.particles

    def follow(self, course: ilqr.Course, x: np.ndarray, *, mean: bool) -> None:
        """As `ilqr.follow`: by each particle, or by one that keeps to the `mean`."""
        if isinstance(
            native := self._native_mean if mean else self._native, NativeAutoregression | physics.NativeProgram
        ):
            native.follow(course, x)
        else:
            ilqr.follow((lambda now: (self.mean(now[0])[None],) * 2) if mean else self.evaluate, course, x)

    def capped(self, x: Tensor) -> Tensor:
        """The one target `[S, N]`, no higher than it has been: a planner would wait for ever for a better prize."""
        return self(x)[0][..., 0].clamp_max(self._source.span[1, 0])

    def rollout(self, starts: Tensor, actions: Tensor, shocks: Tensor, box: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Trajectory sampling, where the first D targets are the change of state.

        From `starts` `[N, D + P]`, each a state and its past, with `actions` `[H, N, A]` and `shocks` `[S, H, D]`,
        within the bounds and under the disturbance in `box` `[3, D]`: the rows `[S, H, N, D + A + P]`, the values at
        them `[S, H, N, L]` and the last states `[S, N, D]`.
        """
        (particles, horizon, size), count = shocks.shape, actions.shape[1]
        width, past = size + actions.shape[2], starts.shape[1] - size
        if self._native is not None and not actions.requires_grad:
            x, found = np.empty((horizon + 1, particles, count, width + past)), []
            x[0, ..., :size], x[0, ..., width:] = np.hsplit(starts.numpy(), [size])
            x[:-1, ..., size:width] = actions.numpy()[:, None]
            noise, bounds = shocks.transpose(0, 1)[:, :, None].contiguous().numpy(), box.numpy()
            for step in range(horizon):
                changes, spreads = self._native(x[step])
                ilqr.advance(x[step], changes, spreads, noise[step], bounds, width, x[step + 1])
                found.append(changes)
            rows = torch.from_numpy(x[:-1]).transpose(0, 1).contiguous()
            return rows, torch.from_numpy(np.stack(found, 1)), torch.from_numpy(x[-1, ..., :size])
        (states, earlier), inputs, outputs = starts.expand(particles, count, -1).split([size, past], 2), [], []
        for action, shock in zip(actions, shocks.unbind(1), strict=True):
            inputs.append(torch.cat([states, action.expand(particles, -1, -1), earlier], 2))
            output, sds = self(inputs[-1])
            outputs.append(output)
            states = ((states + output[..., :size]).addcmul(sds[..., :size], shock[:, None]) + box[2]).clamp(*box[:2])
            earlier = inputs[-1][..., :past]
        return torch.stack(inputs, 1), torch.stack(outputs, 1), states
