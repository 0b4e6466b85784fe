"""Agents that learn values and policies with networks."""

__all__: list[str] = []
