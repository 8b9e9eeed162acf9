"""This module runs work that has to end by a deadline, even if a store holds it up."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from burstlane.model.errors import BurstlaneError

# The work gets this long to notice that its time is up, and to record what it has stored.
_SLACK_S = 5
_POLL_S = 0.1

Check = Callable[[], None]


class OutOfTimeError(BurstlaneError):
    """The deadline passed before the work had ended."""


def run_until(deadline: Callable[[], float | None], work: Callable[[Check], None]) -> None:
    """Run `work`, giving it a check that raises OutOfTimeError once the deadline has passed.

    The deadline is on the monotonic clock, and may be set while the work runs. If the work is held
    up in a store that does not answer, it is left behind.
    """
    outcome: Future[None] = Future()

    def check(slack_s: float = 0) -> None:
        if (at := deadline()) is not None and time.monotonic() > at + slack_s:
            raise OutOfTimeError("it was stopped before that was uploaded")

    def run() -> None:
        try:
            work(check)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(_POLL_S)
        if not outcome.done():
            check(_SLACK_S)
    outcome.result()
