"""Shows how a plan is getting on, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from burstlane.cli.output import note
from burstlane.planner.options import OptionResult
from burstlane.planner.progress import STEPS, Watcher
from burstlane.planner.report.answer import first_answer
from burstlane.planner.work import JobColumns

# A plan for fewer jobs is over before a word about its progress could be read.
_MANY_JOBS = 1000


class _Shown(Watcher):
    """Keeps one line up to date on a terminal. Elsewhere, it writes a line for each step."""

    def __init__(self, currency: str, display: Progress) -> None:
        self._currency, self._display = currency, display
        self._line = display.add_task("Planning", total=None)
        self._is_slow = False

    def step(self, number: int, work: JobColumns) -> None:
        self._is_slow = len(work) >= _MANY_JOBS
        text = f"Step {number} of {len(STEPS)}: {STEPS[number - 1]}"
        self._display.update(self._line, description=text)
        if self._is_slow and self._display.disable:
            note(text)

    def replayed(self, replays: float) -> None:
        self._display.update(self._line, completed=replays)

    def first_answer(self, floor: OptionResult, fleet: OptionResult) -> None:
        if self._is_slow:
            note(first_answer(floor, fleet, self._currency))


@contextmanager
def shown_progress(currency: str) -> Iterator[Watcher]:
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description} ({task.completed:.1f} replays done)"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    if display.disable:
        yield _Shown(currency, display)
        return
    with display:
        yield _Shown(currency, display)
