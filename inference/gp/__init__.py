"""Exact inference for Gaussian processes."""
