"""Planning on beliefs, for POMDPs."""

__all__: list[str] = []
