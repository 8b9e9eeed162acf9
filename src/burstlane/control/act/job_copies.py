"""This module copies each job that uses a rented node to the store, for `recover` to resubmit.

The stages that wait for such a job are copied too. Each copy holds the stages before it, whose
outputs it reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter

from burstlane.control.calls import Calls
from burstlane.control.context import ServerContext
from burstlane.db import queries
from burstlane.db.codec import decode, encode
from burstlane.model.config.config import Config
from burstlane.model.events import Event, Submission
from burstlane.policy.state.view import StateView
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import MissingObjectError, Store

_FOLDER = "jobs"
_QUEUE = "(job copies)"  # With a queue of their own, a slow store holds up no launch.


@dataclass(frozen=True)
class JobCopy:
    """A copy holds all that `recover` needs to submit a job again without the database."""

    installation: str
    job: Submission
    earlier: tuple[Submission, ...] = ()  # each after those that it waits for


class JobCopies:
    """This class writes and deletes the copies, off the loop's thread."""

    def __init__(self, calls: Calls, context: ServerContext) -> None:
        self._calls, self._context = calls, context
        self._kept: dict[str, Store] = {}

    def keep(self, config: Config, job: Submission) -> None:
        """Write the job's copy, unless it has one, was adopted, or is a probe of `doctor`'s."""
        if job.id in self._kept or job.adopted or job.probe:
            return
        store = self._kept[job.id] = self._context.store(config)
        self._later(("keep", job.id), partial(self._copy, store, job))

    def drop_ended(self, state: StateView) -> None:
        """Delete the copies of ended jobs, and copy the later stages of those that are live.

        A later stage may be submitted at any time.
        """
        for name in (names := list(self._kept)):
            if name not in state.workloads:
                self._calls.forget(("keep", name))
                self._later(("drop", name), partial(self._kept.pop(name).delete, _key(name)))
                continue
            for later in state.workloads.dependants.get(name, ()):
                if later in state.workloads and later not in self._kept:
                    self.keep(state.fleet.config, state.workloads[later].job)
                    names += [later] if later in self._kept else []

    def _copy(self, store: Store, job: Submission) -> None:
        database, found, unread = self._context.database, dict[str, Submission](), set(job.after)
        with database.reading() as connection:
            while unread:
                name = unread.pop()
                found[name] = queries.find_workload(connection, name).job
                unread |= {earlier for earlier in found[name].after if earlier not in found}
        order = TopologicalSorter(
            {name: stage.after for name, stage in found.items()}
        ).static_order()
        copy = JobCopy(database.installation, job, tuple(found[name] for name in order))
        _write(store, job.id, encode(copy).encode())

    def _later(self, key: tuple[str, str], write: Callable[[], None]) -> None:
        def call() -> Sequence[Event]:
            write()
            return []

        self._calls.once(key, _QUEUE, lambda: call, remember=False)


def read_copies(store: Store) -> tuple[dict[str, JobCopy], list[str]]:
    """Return the store's copies by job id, and the keys of those that can't be read."""
    copies, damaged = {}, []
    for entry in store.list(_FOLDER):
        try:
            copy = decode(JobCopy, store.get(entry.key).decode())
        except MissingObjectError:
            continue
        except ValueError:
            damaged.append(entry.key)
        else:
            copies[copy.job.id] = copy
    return copies, damaged


def _write(store: Store, workload: str, data: bytes) -> None:
    if isinstance(store, FolderStore):  # A cluster's users can pass through the store's folder.
        (store.root / _FOLDER).mkdir(0o700, parents=True, exist_ok=True)
    store.put(_key(workload), data)


def _key(workload: str) -> str:
    return f"{_FOLDER}/{workload}.json"
