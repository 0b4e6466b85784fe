"""Gaussian processes for counts, and with Student-t noise."""
