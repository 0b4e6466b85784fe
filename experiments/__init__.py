"""Reproducible experiments from TOML configs. The command line is their public interface."""
