"""From a config's text to an `Experiment`, and back."""
