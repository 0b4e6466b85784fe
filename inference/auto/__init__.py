"""How `models.Auto` is fitted: several models, each judged on rows that it has not seen, and a stack of them."""

from dubio.inference.auto.stacking import Stacking

__all__ = ["Stacking"]
