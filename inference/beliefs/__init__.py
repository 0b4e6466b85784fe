"""Fitted posteriors over functions, in scaled units."""
