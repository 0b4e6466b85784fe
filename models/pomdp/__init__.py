"""Partially observable Markov decision processes."""

from dubio.models.pomdp.problem import POMDP

__all__ = ["POMDP"]
