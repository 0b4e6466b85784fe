"""Filters and smoothers for `models.StateSpace`."""
