"""In progress."""

__all__: list[str] = []
