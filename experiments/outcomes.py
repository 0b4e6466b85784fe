"""What comes back from a trial."""

from typing import NamedTuple

Row = tuple[int, str, float]  # step, metric, value


class Outcome(NamedTuple):
    rows: list[Row]
    warnings: list[str]
    seconds: float
    versions: dict[str, str]  # of the process that ran it
    fitted: bytes = b""
    failure: str = ""  # a traceback

    @classmethod
    def failed(cls, failure: str, seconds: float = 0.0) -> "Outcome":
        return cls([], [], seconds, {}, failure=failure)
