"""Finding, hashing and importing the modules and files that a config names."""
