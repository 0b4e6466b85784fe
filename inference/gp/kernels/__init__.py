"""Evaluating a kernel: natively, in torch, and through random Fourier features."""
