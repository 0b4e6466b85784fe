"""Partially observable Markov decision processes."""

from dubio.models.pomdp.process import POMDP

__all__ = ["POMDP"]
