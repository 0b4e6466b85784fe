"""Inference for Gaussian processes: exact, sparse, by random features and local."""
