"""Whether Markov chains have converged, and whether an approximation is close."""
