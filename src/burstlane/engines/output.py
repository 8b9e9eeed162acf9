"""An engine may be able to read what an adopted job writes, which no supervisor stores."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from burstlane.engines.engine import Run


class Output(NamedTuple):
    """This is a piece of one source's output, and the cursor from which to read on."""

    data: bytes
    cursor: str
    # This is True if more is waiting already.
    more: bool = False


@runtime_checkable
class KeepsOutput(Protocol):
    """An engine may have these methods too. They go by its last survey."""

    def output_sources(self, run: Run) -> Sequence[str]:
        """Return a lasting name for each part of the run that can be read now, such as a pod."""

    def read_output(self, run: Run, source: str, cursor: str) -> Output:
        """Return what the source has written since the cursor. An empty cursor is its start."""
