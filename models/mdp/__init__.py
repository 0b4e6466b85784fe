"""Markov decision processes."""

from dubio.models.mdp.process import MDP

__all__ = ["MDP"]
