"""The same 21 posteriors in Pyro, Stan, NumPyro and PyMC, each written as that library's users would."""
