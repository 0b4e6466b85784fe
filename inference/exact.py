"""Inference in closed form. Each model's algorithm stands beside its posterior, under `@fits(Exact, ...)`."""

from dataclasses import dataclass

from dubio.core.protocols import Method


@dataclass(frozen=True, kw_only=True)
class Exact(Method, kind="exact"):
    """The model's closed-form posterior. Variances and lengthscales that were not given are set by the evidence."""
