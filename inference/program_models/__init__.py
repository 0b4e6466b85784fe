"""A program `(x, y=None)` as a model that predicts and gives function draws."""
