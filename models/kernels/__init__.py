"""Kernels for Gaussian processes. Combine them with `+` and `*`; whatever is left as None is learned.

The formulas are those of Rasmussen and Williams (2006, chapter 4).
"""

from dubio.models.kernels.base import Constant, Kernel, Product, Sum
from dubio.models.kernels.standard import RBF, Exp, Exponential, Linear, Matern, Periodic, Polynomial, RationalQuadratic

__all__ = [
    "RBF",
    "Constant",
    "Exp",
    "Exponential",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Sum",
]
