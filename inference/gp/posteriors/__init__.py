"""The posteriors of Gaussian processes at fixed hyperparameters."""
