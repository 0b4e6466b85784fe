"""Solvers for known MDPs."""

__all__: list[str] = []
