"""What comes back from a trial."""

from typing import NamedTuple


class TrialResult(NamedTuple):
    rows: list[tuple[int, str, float]]  # step, metric, value
    warnings: list[str]
    seconds: float
    versions: dict[str, str]  # of the process that ran it
    saved_name: str = ""  # empty if the task saved nothing
    saved: bytes = b""
    failure: str = ""  # a traceback

    @classmethod
    def failed(cls, failure: str, seconds: float = 0.0) -> "TrialResult":
        return cls([], [], seconds, {}, failure=failure)
