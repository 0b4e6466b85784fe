"""Posteriors over the weights of linear and logistic regression."""
