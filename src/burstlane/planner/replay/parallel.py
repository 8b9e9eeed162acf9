"""Replays several options at once, with a process for each core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, MutableSequence, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from operator import setitem
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.options import FleetOption, Outcome
from burstlane.planner.replay.run import replay
from burstlane.planner.replay.scenario import Scenario, scenario_for
from burstlane.planner.work import JobColumns

# Below this, starting the processes takes longer than they save.
_FEW_JOBS = 1000
_MAX_WORKERS = 4
_POLL_S = 0.1

# In a worker: the jobs that each replay has submitted, in memory shared with the parent.
_submitted: MutableSequence[int] = []


def replay_all(
    work: JobColumns,
    given: Assumptions,
    options: Sequence[FleetOption],
    progress: Callable[[float], None] | None = None,
) -> dict[FleetOption, Outcome]:
    """Replay each distinct option, and return the outcomes. `progress` gets the share done."""
    # The slowest go first, so that no core is left with a long one at the end.
    distinct = sorted(dict.fromkeys(options), key=_quickness)
    scenarios = [scenario_for(option, work, given) for option in distinct]
    workers = min(_cores(), len(scenarios), _MAX_WORKERS)
    if workers > 1 and len(work) >= _FEW_JOBS:
        outcomes = _in_processes(scenarios, work, given, workers, progress)
    else:
        outcomes = []
        for scenario in scenarios:
            outcomes.append(replay(scenario, work, given))
            if progress:
                progress(len(outcomes) / len(scenarios))
    return dict(zip(distinct, outcomes, strict=True))


def _in_processes(
    scenarios: Sequence[Scenario],
    work: JobColumns,
    given: Assumptions,
    workers: int,
    progress: Callable[[float], None] | None,
) -> list[Outcome]:
    """Replay the scenarios in worker processes, and return their outcomes in order."""
    # Not `fork`: the progress bar and NumPy have threads.
    context = multiprocessing.get_context("spawn")
    submitted: Any = context.RawArray("q", len(scenarios))
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (submitted, lifeline))
    with lifeline, pool, our_end:
        try:
            futures = [
                pool.submit(_replay, *numbered, work, given) for numbered in enumerate(scenarios)
            ]
            while (so_far := wait(futures, _POLL_S)).not_done:
                for future in so_far.done:
                    future.result()
                if progress:
                    progress(sum(submitted) / len(work) / len(scenarios))
            pool.shutdown()
            return [future.result() for future in futures]
        except BrokenProcessPool:
            raise BurstlaneError(
                "A replay's process was killed, most likely for lack of memory. "
                "Plan a shorter period, or on a larger machine."
            ) from None


def _start_worker(submitted: MutableSequence[int], lifeline: Connection) -> None:
    global _submitted
    _submitted = submitted
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_cut, args=(lifeline,), daemon=True).start()


def _exit_when_cut(lifeline: Connection) -> None:
    """End this worker when its parent's end of the pipe closes.

    So no replay outlives a command that is interrupted, fails or is killed.
    """
    with suppress(EOFError, OSError):
        lifeline.recv_bytes()
    os._exit(0)


def _replay(slot: int, scenario: Scenario, work: JobColumns, given: Assumptions) -> Outcome:
    return replay(scenario, work, given, partial(setitem, _submitted, slot))


def _quickness(option: FleetOption) -> tuple[bool, bool, bool, int]:
    """Return a key that sorts options from the slowest to replay to the quickest."""
    return option.config is None, option.market != "spot", option.market is None, option.owned


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
