"""Rows that sum or average others, which are not data."""
