"""The rivals of benchmarks/control.py, which know the true plant."""
