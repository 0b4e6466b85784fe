"""Running trials here, in child processes or on a cluster, and keeping their results."""
