"""The `dubio suggest` command."""


def suggest() -> None:
    """Suggest the next experiments."""
