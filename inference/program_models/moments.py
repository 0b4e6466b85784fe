"""The mean and variance of a program's site "y" as differentiable functions of x, natively or in plain torch."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.compiler.noise import FIRST_KEY
from dubio.core.isolation import isolated
from dubio.core.progress import note
from dubio.inference.program_models.likelihoods import Runner, elementwise, moments
from dubio.inference.programs.eager import close
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Holding, read_site
from dubio.inference.programs.traced import GRADIENT, TracedFunction, for_each_draw

LOCAL_DRAWS = 64  # of a row's own latent sites, over which its moments are averaged
_BLOCKS = (2, 32)  # rows in one native call; the code then serves any number of rows
_MOST_INPUTS = 2**22  # values in the rows of one batch of calls


class SiteMoments:
    """`at(x)` is the program on those rows. `draws` are its shared sites `[K, ...]`; any others belong to rows."""

    def __init__(
        self, at: Callable[[Tensor], Program], draws: Values, count: int, has_local: bool, compile: bool = True
    ) -> None:
        self._at, self._layout, self._has_local = at, Layout.of(draws, 1), has_local
        self._points = self._layout.join(draws, count)
        # Each draw has local values of its own, which are the same in every row and at every call.
        self._keys = FIRST_KEY + 2.0**32 * np.arange(count)[:, None]
        self._functions: dict[tuple[int, bool], TracedFunction] = {}
        self._may_compile = self._compiles = compile

    def __call__(self, chosen: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each `[S, N, L]`, for the `chosen` draws `[S]` at `x` `[S or 1, N, D]`."""
        if self._has_local or (self._compiles and not torch._C._are_functorch_transforms_active()):
            try:
                return _Native.apply(x, self, chosen)
            except Unsupported as reason:
                self._compiles = False
                note(f"this program predicts eagerly, which is much slower, because {reason}")
        return self.plain(chosen, x)

    def plain(self, chosen: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        found = self.each(chosen, x, moments)
        return found["mean"], found["variance"]

    def each(self, chosen: Tensor, x: Tensor, read: Callable[[Any], Values], local: Values | None = None) -> Values:
        """`read` of the site's distribution, `[S, N, L]`, in plain torch. The `local` sites are `[S, ...]`."""

        def once(one: dict[str, Any]) -> Values:
            return self._read(one.get("x", x[0]), one["point"], read, one["local"])

        given = {"point": self._points[chosen], "local": local or {}} | ({"x": x} if len(x) > 1 else {})
        with isolated():
            return for_each_draw(once, given, len(chosen), "predicting")

    def mixture(self, count: int, x: Tensor) -> Runner:
        """`each` at `x` `[N, D]`, over at least `count` components. Local sites are drawn once, on first use."""
        chosen = torch.arange(len(self._points)).repeat(max(count // len(self._points), 1))

        def draw(point: Tensor) -> Values:
            with Holding({}) as run:
                read_site(self._at(x), self._layout.split(point), "y", id)
            return {name: value for name, value in run.values.items() if name not in self._layout.shapes}

        @cache
        def local() -> Values:
            with isolated():
                drawing = TracedFunction(draw, [self._points[0]], "the prediction", compile=self._may_compile)
                return drawing.each(len(chosen), self._points[chosen])

        return lambda read: self.each(chosen, x[None], read, local() if self._has_local else None)

    def _read(
        self, rows: Tensor, point: Tensor, read: Callable[[Any], Values], local: Mapping[str, Tensor] = {}
    ) -> Values:
        found = read_site(
            self._at(rows), {**self._layout.split(point), **local}, "y", lambda fn: read(elementwise(fn, len(rows)))
        )
        return {name: value.reshape(len(rows), -1) for name, value in found.items()}

    def _moments(self, rows: Tensor, point: Tensor) -> Values:
        if not self._has_local:
            return self._read(rows, point, moments)
        mean, variance = self._read(rows.repeat(LOCAL_DRAWS, 1), point, moments).values()
        spread = mean.var(0, correction=0, keepdim=True)
        return {"mean": mean.mean(0, keepdim=True), "variance": variance.mean(0, keepdim=True) + spread}

    def _pullback(self, rows: Tensor, point: Tensor, by_mean: Tensor, by_variance: Tensor) -> Values:
        found = self._moments(rows, point)
        variance = found["variance"].where(by_variance != 0, 0.0)  # it may be infinite, and not wanted
        return {GRADIENT: (found["mean"] * by_mean).sum() + (variance * by_variance).sum()}

    def natively(self, chosen: Tensor, x: Tensor, *cotangents: Tensor) -> list[Tensor]:
        """The two moments; or, given their `cotangents`, that of x `[S, N, D]`."""
        count, rows = len(chosen), x.shape[1]
        block = 1 if self._has_local else _BLOCKS[rows > 4 * _BLOCKS[0]]
        calls, padded = -(-rows // block), np.minimum(np.arange(-(-rows // block) * block), rows - 1)
        arrays = [each.detach().numpy()[:, padded].reshape(len(each), calls, -1) for each in (x, *cotangents)]
        columns = [arrays[0], self._points[chosen, None].numpy(), *arrays[1:], self._keys[chosen.numpy(), None]]
        columns = [np.broadcast_to(column, (count, calls, column.shape[-1])) for column in columns]
        is_new = (block, bool(cotangents)) not in self._functions
        function = self._function(block, [torch.tensor(column[0, 0]) for column in columns[:-1]])
        step, results = max(_MOST_INPUTS // (calls * sum(column.shape[-1] for column in columns)), 1), []
        for start in range(0, count, step):
            table = np.concatenate([column[start : start + step] for column in columns], -1)
            with nullcontext() if function.never_runs_python else isolated():
                results.append(function.at_rows(table.reshape(-1, table.shape[-1])))
        parts = function.layout.split(torch.from_numpy(np.concatenate(results))).values()
        found = [part.reshape(count, calls * block, -1)[:, :rows] for part in parts]
        if is_new and not cotangents and not self._has_local:
            expected = self.plain(chosen[-1:], x[-1:].detach())
            if not all(
                close(own[-1:].numpy(), plain.detach().numpy()) for own, plain in zip(found, expected, strict=True)
            ):
                raise Unsupported("its prediction for a row depends on the other rows")
        return found

    def _function(self, block: int, examples: list[Tensor]) -> TracedFunction:
        if (key := (block, len(examples) > 2)) not in self._functions:
            inputs = [each if position == 1 else each.reshape(block, -1) for position, each in enumerate(examples)]
            function, strata = self._pullback if key[1] else self._moments, LOCAL_DRAWS * self._has_local
            with isolated():
                try:
                    built = TracedFunction(
                        function,
                        inputs,
                        "the prediction",
                        compile=self._may_compile,
                        differentiate=key[1],
                        strata=strata,
                    )
                except (RuntimeError, IndexError, ValueError) as error:
                    if self._has_local:
                        raise
                    raise Unsupported(f"it fails on {block} rows ({error})".splitlines()[0]) from error
            if not built.compiled and not self._has_local:
                raise Unsupported("it cannot be compiled")
            self._functions[key] = built
        return self._functions[key]


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, site: SiteMoments, chosen: Tensor) -> tuple[Tensor, ...]:
        context.site, context.chosen = site, chosen
        context.save_for_backward(x)
        return tuple(part.clone() for part in site.natively(chosen, x))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (x,), site, is_second_order = context.saved_tensors, context.site, torch.is_grad_enabled()
        if site._has_local or not is_second_order:
            try:
                return site.natively(context.chosen, x, *cotangents)[0].sum_to_size(x.shape), None, None
            except Unsupported:
                site._compiles = False
        with torch.enable_grad():
            found = [each + 0 * x.sum() for each in site.plain(context.chosen, x)]
        return torch.autograd.grad(found, x, cotangents, create_graph=is_second_order)[0], None, None
