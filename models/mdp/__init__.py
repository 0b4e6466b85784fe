"""Markov decision processes."""

__all__: list[str] = []
