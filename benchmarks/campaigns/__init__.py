"""Optimisation problems, and each contender's way of running a campaign on them."""
