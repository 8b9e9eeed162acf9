"""Replays options as a search asks for them, each only once, with a process for each core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, MutableSequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from operator import setitem
from typing import Any, Self

from burstlane.model.errors import BurstlaneError
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.options import FleetOption, OptionResult, Outcome
from burstlane.planner.progress import Watcher
from burstlane.planner.replay.run import replay
from burstlane.planner.replay.scenario import Scenario, scenario_for
from burstlane.planner.search import Search
from burstlane.planner.work import JobColumns

# Below this, starting the processes takes longer than they save.
_FEW_JOBS = 1000
_MAX_WORKERS = 4
_POLL_S = 0.1

Errand = Generator[FleetOption, OptionResult, None]
"""A search that yields each option that it needs, and is sent that option's result."""

# A worker is given these once. The last holds how many jobs each running replay has submitted, in
# memory that is shared with the parent.
_in_worker: tuple[JobColumns, Assumptions, MutableSequence[int]]


class Replayer:
    """Runs one plan's replays. No process outlives its `with` block.

    What it returns never depends on the number of cores, or on which replay ends first.
    """

    def __init__(self, search: Search, watcher: Watcher | None = None) -> None:
        self.search, self._watcher = search, watcher or Watcher()
        self._workers = min(_cores(), _MAX_WORKERS) if len(search.work) >= _FEW_JOBS else 1
        self._asked: dict[FleetOption, None] = {}
        self._unstarted: dict[FleetOption, Scenario] = {}
        # Each running replay has a slot in `_submitted`.
        self._running: dict[Future[Outcome], tuple[FleetOption, int]] = {}
        self._outcomes: dict[FleetOption, Outcome] = {}
        self._errands: dict[Errand, FleetOption] = {}  # Each waits for this option.
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        if self._workers > 1:
            # Not `fork`: the progress bar and NumPy have threads.
            context = multiprocessing.get_context("spawn")
            self._submitted: Any = context.RawArray("q", self._workers)
            lifeline, our_end = context.Pipe(duplex=False)
            arguments = self.search.work, self.search.given, self._submitted, lifeline
            self._pool = ProcessPoolExecutor(self._workers, context, _start_worker, arguments)
            for resource in (lifeline, self._pool, our_end):
                self._resources.enter_context(resource)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def when_idle(self, options: Iterable[FleetOption]) -> None:
        """Note options that will be needed later, to be replayed whenever a core is free.

        One that can't be replayed is refused now.
        """
        for option in options:
            if option not in self._asked:
                self._unstarted[option] = scenario_for(option, self.search.work, self.search.given)
                self._asked[option] = None

    def meanwhile(self, errand: Errand) -> None:
        """Have a search go on whenever a core is free, until `finish_errands` waits for it."""
        self._errands[errand] = option = next(errand)
        self.when_idle([option])
        self._resume_errands()

    def fleets_asked_for(self) -> list[int]:
        """Return the sizes of the fleets that rent nothing, of all the options asked for so far."""
        return [option.owned for option in self._asked if not (option.market or option.config)]

    def result(self, option: FleetOption) -> OptionResult:
        return self.results([option])[0]

    def results(self, options: Iterable[FleetOption]) -> list[OptionResult]:
        """Return the options' results in order, once those that are new have been replayed."""
        wanted = list(options)
        self.when_idle(wanted)
        while missing := [option for option in wanted if option not in self._outcomes]:
            if self._workers > 1:
                self._advance_processes(missing)
            else:
                self._replay_here(missing[0])
            self._resume_errands()
        return [OptionResult.of(option, self._outcomes[option], self.search) for option in wanted]

    def finish_errands(self) -> None:
        while self._errands:
            self.results(self._errands.values())

    def _resume_errands(self) -> None:
        for errand, option in list(self._errands.items()):
            try:
                while option in self._outcomes:
                    result = OptionResult.of(option, self._outcomes[option], self.search)
                    self._errands[errand] = option = errand.send(result)
                    self.when_idle([option])
            except StopIteration:
                del self._errands[errand]

    def _replay_here(self, option: FleetOption) -> None:
        work, scenario = self.search.work, self._unstarted.pop(option)
        self._outcomes[option] = replay(scenario, work, self.search.given, self._report)
        self._report(0)

    def _advance_processes(self, urgent: list[FleetOption]) -> None:
        """Give each idle worker a replay, the urgent ones first, and wait a moment for results."""
        idle = set(range(self._workers)) - {slot for _, slot in self._running.values()}
        # Neither a replay on spot, which is by far the slowest, nor one that others have to follow
        # is left for last.
        awaited = self._errands.values()
        in_turn = sorted(
            self._unstarted,
            key=lambda option: (
                option not in urgent,
                option.market != "spot",
                option not in awaited,
            ),
        )
        try:
            for slot, option in zip(idle, in_turn, strict=False):
                future = self._pool.submit(_replay, slot, self._unstarted.pop(option))
                self._running[future] = option, slot
            for future in wait(self._running, _POLL_S, FIRST_COMPLETED).done:
                option, slot = self._running.pop(future)
                self._outcomes[option], self._submitted[slot] = future.result(), 0
        except BrokenProcessPool:
            raise BurstlaneError(
                "A replay's process was killed, most likely for lack of memory. "
                "Plan a shorter period, or on a larger machine."
            ) from None
        self._report(sum(self._submitted))

    def _report(self, submitted_jobs: int) -> None:
        self._watcher.replayed(len(self._outcomes) + submitted_jobs / len(self.search.work))


def _start_worker(
    work: JobColumns, given: Assumptions, submitted: MutableSequence[int], lifeline: Connection
) -> None:
    global _in_worker
    _in_worker = work, given, submitted
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_cut, args=(lifeline,), daemon=True).start()


def _exit_when_cut(lifeline: Connection) -> None:
    """End this worker when its parent's end of the pipe closes.

    So no replay outlives a command that is interrupted, fails or is killed.
    """
    with suppress(EOFError, OSError):
        lifeline.recv_bytes()
    os._exit(0)


def _replay(slot: int, scenario: Scenario) -> Outcome:
    work, given, submitted = _in_worker
    return replay(scenario, work, given, partial(setitem, submitted, slot))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
