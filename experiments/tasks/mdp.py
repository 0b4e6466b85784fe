"""The mdp task."""
