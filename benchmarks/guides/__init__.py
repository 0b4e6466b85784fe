"""SVI with guides of the user's own, beside NumPyro and Pyro."""
