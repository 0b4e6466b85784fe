"""The work behind each command. `cli.py` declares their options."""
