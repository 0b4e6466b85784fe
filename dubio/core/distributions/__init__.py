"""The distributions that users are handed: predictives, Gaussians and probability tables."""
