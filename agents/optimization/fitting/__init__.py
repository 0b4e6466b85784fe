"""From a column of results to its model: by default a Gaussian process with its hyperparameters integrated out."""
