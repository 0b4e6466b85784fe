"""A torch function in, native code out."""

import dubio.compiler.primitives  # noqa: F401  (which fills the table that every stage reads)
