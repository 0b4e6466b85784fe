"""A table's columns as the numbers that a model sees."""
