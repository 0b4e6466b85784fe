"""Active learning: which candidates are most worth a label."""
