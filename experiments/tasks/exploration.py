"""The exploration task."""
