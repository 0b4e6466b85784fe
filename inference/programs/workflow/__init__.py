"""What follows a fit: predictions, pointwise likelihoods, cross-validation and the export to ArviZ."""
