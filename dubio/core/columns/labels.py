"""Class labels that a file cannot hold as they are: the bands of `pandas.cut`, and dates. They load as themselves."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from dubio.core.records import Record


@dataclass(frozen=True)
class _Band(Record, kind="band_label"):
    left: Any
    right: Any
    closed: str

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        import pandas as pd

        return pd.Interval(**state)


@dataclass(frozen=True)
class _Time(Record, kind="time_label"):
    text: str  # in ISO 8601

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        import pandas as pd

        return pd.Timestamp(state["text"]) if "T" in state["text"] else date.fromisoformat(state["text"])


def storable(label: Any) -> Any:
    import pandas as pd

    if isinstance(label, pd.Interval):
        return _Band(storable(label.left), storable(label.right), label.closed)
    if isinstance(label, datetime) and label.tzinfo:  # a band's two ends must have one offset, summer or winter
        label = pd.Timestamp(label).tz_convert("UTC")
    return _Time(label.isoformat()) if isinstance(label, date) else label
