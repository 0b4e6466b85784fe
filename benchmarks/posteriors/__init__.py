"""The same thirteen posteriors in Pyro, NumPyro and PyMC, each written as that library's users would."""
