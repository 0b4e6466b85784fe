"""Choosing the next experiment, through BoTorch."""
