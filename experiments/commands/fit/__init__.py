"""What `dubio fit` does: from a table to a saved model and its held-out scores."""
