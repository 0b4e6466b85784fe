"""Gaussian process priors: their settings, and their kernels as expressions and as GPyTorch modules."""
