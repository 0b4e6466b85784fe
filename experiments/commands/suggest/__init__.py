"""What `dubio suggest` does: from a table of runs to the next ones."""
