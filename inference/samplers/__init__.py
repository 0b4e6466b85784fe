"""Markov chain samplers: their settings, their warm-up and their native loops."""
