"""This module gives a job its own copy of the checkpoints it starts from, before it is queued.

The copy lies where the job's own checkpoints will, so its first attempt resumes as any later one
does, and the earlier job's stay as they were. Each object is copied within the store that holds it:
no data changes its place, and no transfer is paid for.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from burstlane.control.act.orders import hand_over
from burstlane.control.calls import Call, Calls
from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.stores.pool_stores import Stores
from burstlane.control.stores.server_store import SharedFolder
from burstlane.db import expiries, queries
from burstlane.db.codec import decode, encode
from burstlane.model import keys
from burstlane.model.errors import NotFoundError
from burstlane.model.events import Event, Submission
from burstlane.model.fleet import Fleet
from burstlane.model.workload.continuation import (
    CheckpointsCopied,
    CheckpointsUnavailable,
    ContinuationEvent,
    CopiedTask,
)
from burstlane.policy.state.records import Task, Workload
from burstlane.policy.state.view import StateView
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import holds_manifest, is_log_entry, relocated
from burstlane.storage.store import MissingObjectError, StorageError, Store

_QUEUE = "(checkpoint copies)"  # In a queue of their own, large copies hold up no launch.
_THREADS = 8
# One call copies this many objects, so that jobs take turns and a cancel takes effect soon.
_BATCH_SIZE = 32
_GIVE_UP_AFTER_S = 600

_Steps = Generator[None, None, ContinuationEvent]


@dataclass
class _Copy:
    """This tracks one job's copy, which is begun again after a failure and skips what is there."""

    begin: Callable[[], _Steps]
    steps: _Steps | None = None
    steps_taken: int = 0
    failing_since: float | None = None
    result: ContinuationEvent | None = None


class CheckpointCopies:
    """This class makes the copies off the loop's thread, and answers each with an event."""

    def __init__(self, calls: Calls, context: ServerContext, clock: Clock) -> None:
        self._calls, self._context, self._clock = calls, context, clock
        self._copies: dict[str, _Copy] = {}

    def act(self, state: StateView) -> None:
        """Send the next step of the copy for each job that waits only for its checkpoints."""
        for name in self._copies.keys() - state.workloads.awaiting_checkpoints.keys():
            self._calls.forget(("copy-checkpoints", name, self._copies.pop(name).steps_taken))
        for name, workload in state.workloads.awaiting_checkpoints.items():
            job = workload.job
            if workload.blocked_on or job.continues.checkpoints_of in state.workloads:
                continue
            copy = self._copies.setdefault(name, _Copy(partial(self._steps, state.fleet, job)))
            if copy.result is None:
                # Each step has a key of its own, so it can be sent in the turn that the last wakes.
                key = ("copy-checkpoints", name, copy.steps_taken)
                self._calls.once(key, _QUEUE, partial(self._next_call, name, copy), remember=False)

    def _next_call(self, name: str, copy: _Copy) -> Call:
        def take_a_step() -> Sequence[Event]:
            if copy.result is None:
                copy.result = self._step(name, copy)
                copy.steps_taken += 1
            return [copy.result] if copy.result else []

        return take_a_step

    def _step(self, name: str, copy: _Copy) -> ContinuationEvent | None:
        """Copy one batch. Return an event if the copy has finished, or has failed for good."""
        steps, copy.steps = copy.steps or copy.begin(), None
        try:
            next(steps)
        except StopIteration as finished:
            result: ContinuationEvent = finished.value
            return result
        except NotFoundError as error:
            return CheckpointsUnavailable(self._clock.now(), name, str(error))
        except (StorageError, MissingObjectError, OSError) as error:
            if copy.failing_since is None:
                copy.failing_since = self._clock.monotonic()
            if self._clock.monotonic() - copy.failing_since < _GIVE_UP_AFTER_S:
                raise
            problem = f"the checkpoints to start from could not be copied: {error}"
            return CheckpointsUnavailable(self._clock.now(), name, problem)
        copy.steps, copy.failing_since = steps, None
        return None

    def _steps(self, fleet: Fleet, job: Submission) -> _Steps:
        """Copy, with a pause after each batch. Raises NotFoundError if there is nothing to copy."""
        stores = _stores_of(fleet, self._context, job)
        # After a restore or `recover`, the job may have been running from its copy for a while.
        if stores[0].exists(receipt_key := keys.checkpoint_copy_key(job.id)):
            receipt = decode(CheckpointsCopied, stores[0].get(receipt_key).decode())
            return replace(receipt, at=self._clock.now())
        source, earlier_tasks = self._earlier_tasks(job)
        copied, resumed = [], 0
        for index, earlier in earlier_tasks.items():
            task = f"{job.id}.{index}"
            hand_over(self._context, fleet.config, job, [keys.checkpoints_key(task)])
            found = yield from _copy_task(stores, earlier.id, task)
            resumed += found
            # Another job's progress says nothing of how long this one has to go.
            saved_s = earlier.saved_s if found and _is_the_same_work(job) else 0
            copied.append(CopiedTask(index, earlier.attempts, saved_s, earlier.last_pool))
        if not resumed and not _is_the_same_work(job):
            raise NotFoundError(
                f"{source.job.name} has left no checkpoint in the store. Remove `resume_from`, "
                "or name another job."
            )
        result = CheckpointsCopied(
            self._clock.now(),
            job.id,
            tuple(copied),
            source.checkpoint_size if resumed else None,
            source.checkpoint_stall_s,
            _warning(source.job, len(earlier_tasks) - resumed, len(earlier_tasks)),
        )
        stores[0].put(receipt_key, encode(result).encode())
        return result

    def _earlier_tasks(self, job: Submission) -> tuple[Workload, dict[int, Task]]:
        """Return the job that it starts from, and the earlier task for each task that is to run."""
        with self._context.database.reading() as connection:
            source = queries.find_workload(connection, job.continues.checkpoints_of or "")
            tasks: dict[str, Task] = {}
            by_index: dict[int, Task] = {}
            read: set[str] = set()
            kept, kept_by_source = job.continues.kept_by_task, source.job.continues.kept_by_task
            for index in range(job.spec.task_count):
                if index in kept:
                    continue
                # Each trial of a new sweep starts from the same shard of a job that had none.
                earlier_index = index % source.job.spec.task_count
                owner = kept_by_source.get(earlier_index, source.job.id).partition(".")[0]
                if owner not in read:
                    read.add(owner)
                    owner_job = queries.find_workload(connection, owner).job
                    expiries.require(connection, owner_job, "checkpoints")
                    tasks |= {task.id: task for task in queries.tasks_of(connection, owner)}
                by_index[index] = tasks[f"{owner}.{earlier_index}"]
        return source, by_index


def _is_the_same_work(job: Submission) -> bool:
    """Return whether the job goes on from a run of its own, not from its `resume_from`."""
    return job.continues.checkpoints_of != job.continues.resume_from


def _warning(source: Submission, without: int, total: int) -> str | None:
    if not without:
        return None
    if without == total:
        return f"{source.name} had left no checkpoint, so this starts from the beginning."
    return f"{without} of {total} tasks had left no checkpoint, and start from the beginning."


def _stores_of(fleet: Fleet, context: ServerContext, job: Submission) -> list[Store]:
    """Return the server's store, and then those of the pools where the earlier jobs ran."""
    stores, pools = Stores(fleet.config, context.home), fleet.config.pools
    stores.places |= {key: place for key, place in fleet.places.items() if not place.problem}
    used = [name for name in job.continues.pools if name in pools and pools[name].store]
    return list(dict.fromkeys([stores.base, *map(stores.of_pool, used)]))


def _copy_task(stores: list[Store], earlier: str, task: str) -> Generator[None, None, bool]:
    """Copy one task's checkpoints in every store, and return whether it had any."""
    source, target = f"{keys.checkpoints_key(earlier)}/", f"{keys.checkpoints_key(task)}/"
    found = False
    for store in stores:
        names = [entry.key.removeprefix(source) for entry in store.list(source)]
        present = {entry.key.removeprefix(target) for entry in store.list(target)} if names else ()
        missing = [name for name in names if name not in present and not is_log_entry(name)]
        for first in range(0, len(missing), _BATCH_SIZE):
            batch = missing[first : first + _BATCH_SIZE]
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(partial(_copy_object, store, source, target), batch))
            yield
        for name in filter(is_log_entry, names):
            entry = store.get(source + name)
            found = found or holds_manifest(name, entry)
            store.create(target + name, relocated(name, entry, source, target))
        if isinstance(store, SharedFolder):
            store.hand_over_contents(target)
    yield
    return found


def _copy_object(store: Store, source: str, target: str, name: str) -> None:
    assert isinstance(store, FolderStore | BucketStore)
    store.copy(source + name, target + name)
