"""Methods that fit a point or a simple distribution to the posterior."""
