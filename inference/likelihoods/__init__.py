"""Counts and heavy-tailed noise around a latent function: what linear models and Gaussian processes share."""
