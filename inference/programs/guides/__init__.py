"""Guides as Pyro programs: the built-in families, the user's own, and the ELBO of any of them."""
