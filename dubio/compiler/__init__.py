"""A torch function in, native code out. Private. docs/architecture.md describes the stages."""
