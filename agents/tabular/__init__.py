"""Agents that keep tables."""

__all__: list[str] = []
