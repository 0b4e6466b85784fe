"""Statistics over seeds, plots and HTML pages."""
