"""Whether a set of Markov chains has converged."""
