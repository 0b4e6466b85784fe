"""Measurements of dubio beside its peers. See docs/benchmarks/index.md."""
