"""The table of primitives. Each module gives its own their evaluation, their derivative and their lowering."""

from dubio.compiler.primitives import linalg, markov, pointwise, sampling, scan, special, structural, while_loop  # noqa: F401
