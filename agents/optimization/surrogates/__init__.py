"""Posteriors as BoTorch models. BoTorch is slow to import, so `adapter` loads the rest only when it is called."""
