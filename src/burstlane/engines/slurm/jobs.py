"""This module reads jobs from squeue and sacct, with the marks that tell ours from others'."""

import math
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from burstlane.engines.slurm.commands import UNREADABLE, SlurmCommands, SlurmError
from burstlane.formats.sbatch.slurm_syntax import (
    expand_hosts,
    gpus_by_type,
    keys_in_comment,
    parse_memory,
    parse_time_limit,
)
from burstlane.model.errors import InputError
from burstlane.model.fleet import Held

_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}
_ENDED |= {"BOOT_FAIL", "DEADLINE", "PREEMPTED", "REVOKED"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_MARK = re.compile(r"burstlane-run:([^:\s]*):([^:\s]+):([^:\s]+)(?::(\d{1,9}):([^:\s]*):(\S*))?")
_PLAIN = re.compile(r"burstlane-plain(?::(\S+))?")
_RELEASED, _NOTE = "burstlane-released", "burstlane: "
_EMPTY = ("(null)", "N/A")
_TRIES_WHILE_BUSY, _BUSY_PAUSE_S = 6, 0.2
# This word in a job's comment, after `burstlane`, keeps it at home.
OPT_OUT = "off"


class OriginalSettings(NamedTuple):
    """These are an adopted job's settings from before its release, kept to put it back."""

    restarts: int
    partitions: str
    required_nodes: str


class Mark(NamedTuple):
    """A mark names a job's run, in our own job's comment or an adopted job's admin comment."""

    installation: str
    pool: str
    key: str
    origin: OriginalSettings | None = None

    def __str__(self) -> str:
        return ":".join(map(str, ("burstlane-run", *self[:3], *(self.origin or ()))))


class AdminComment(NamedTuple):
    """This is what a job's admin comment holds. Its owner can read that, but can't edit it."""

    # The site may keep words of its own there.
    theirs: str = ""
    mark: Mark | None = None
    # A plain job is one that we never hold. `nodes` were rented for it.
    plain: bool = False
    nodes: tuple[str, ...] = ()
    # We have lifted a marked job's hold, so any hold that it has now is somebody else's.
    released: bool = False
    note: str = ""

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> "AdminComment":
        # The note may quote a user, so nothing in it counts as a mark.
        head, _, note = text.partition(_NOTE)
        mark, found, plain = None, _MARK.search(head), _PLAIN.search(head)
        if found and found[4]:
            origin = OriginalSettings(int(found[4]), found[5], found[6])
            mark = Mark(found[1], found[2], found[3], origin)
        nodes = tuple(plain[1].split(",")) if plain and plain[1] else ()
        theirs = _PLAIN.sub("", _MARK.sub("", head)).replace(_RELEASED, "").strip()
        return AdminComment(theirs, mark, bool(plain), nodes, _RELEASED in head, note)

    def __str__(self) -> str:
        plain = ":".join(filter(None, ("burstlane-plain", ",".join(self.nodes))))
        parts = (self.theirs, self.mark, self.plain and plain, self.released and _RELEASED)
        return " ".join(map(str, filter(None, (*parts, self.note and _NOTE + self.note))))


class Ending(NamedTuple):
    """An ending is a job's last Slurm state and its exit code."""

    state: str
    code: int  # as a shell gives it: 128 and the number, for a signal
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """This is one line of squeue. Most lines are barely used, so fields stay text until read."""

    id: str
    state: str
    reason: str
    priority: str
    user: str
    account: str
    partition: str
    node_list: str
    required_nodes: str
    node_count: str
    task_count: str
    tres: str
    tres_per_node: str
    tres_per_job: str
    tres_per_task: str
    wait_status: str
    restart_count: str
    submit_time: str
    time_limit: str
    dependency: str
    name: str
    comment: str
    admin_comment: str
    qos: str
    features: str
    licenses: str
    reservation: str
    work_dir: str
    stdin: str
    stdout: str
    stderr: str
    batch_flag: str
    het_job: str
    requeue: str
    oversubscribe: str
    min_memory: str
    eligible_time: str
    start_time: str
    end_time: str
    min_cpus: str
    cpus_per_gpu: str
    min_disk: str
    sockets_cores_threads: str
    cpus_per_task: str
    memory_per_gpu: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def held(self) -> bool:
        return self.waiting and self.priority == "0"

    @property
    def partitions(self) -> list[str]:
        return self.partition.split(",")

    @property
    def nodes(self) -> list[str]:
        return expand_hosts(self.node_list)

    @property
    def size(self) -> int:
        return max(_number(self.node_count), 1)

    @property
    def named_nodes(self) -> list[str]:
        return expand_hosts(self.required_nodes)

    @property
    def array(self) -> str:
        """Return the id of the array that it is a task of, or nothing."""
        return self.id.partition("_")[0] if "_" in self.id else ""

    @property
    def admin(self) -> AdminComment:
        return AdminComment.parse(self.admin_comment)

    @property
    def mark(self) -> Mark | None:
        if self.admin_comment and (mark := self.admin.mark):
            return mark
        found = self.comment and _MARK.match(self.comment)
        return Mark(found[1], found[2], found[3]) if found else None

    @property
    def is_marked(self) -> bool:
        """Return whether its owner submitted it held, for burstlane to release."""
        admin = self.admin
        if admin.plain or not (admin.mark or self.held):
            return False
        return admin.mark is not None or (self.keys is not None and OPT_OUT not in self.keys)

    @property
    def held_for_us(self) -> bool:
        """Return whether it is on a hold that burstlane may lift.

        That is the hold that it was submitted with, one of ours, or one that Slurm put on it
        because it could not be launched where we sent it.
        """
        if not self.held or self.reason == "JobHeldAdmin":
            return False
        return self.launch_failed or (self.is_marked and not self.admin.released)

    @property
    def launch_failed(self) -> bool:
        """Return whether Slurm has held it because it could not run where we sent it."""
        if not self.held or self.admin.mark is None:
            return False
        has_failed = self.requeued and self.reason.startswith("launch failed")
        return has_failed or self.reason == "BadConstraints"

    @property
    def runs_where_it_queued(self) -> bool:
        """Return whether Slurm has started a plain job at home, though nodes were rented for it."""
        admin = self.admin
        return admin.plain and bool(self.node_list) and set(admin.nodes).isdisjoint(self.nodes)

    @property
    def waits_since(self) -> float:
        """Return since when Slurm could have started it."""
        return float(max(_number(self.submit_time), _number(self.eligible_time)))

    @property
    def request(self) -> tuple[str, ...]:
        """Return all that bears on which nodes could run it."""
        resources = (self.tres, self.tres_per_node, self.tres_per_job, self.tres_per_task)
        size = (self.node_count, self.task_count, self.min_memory, self.oversubscribe)
        files = (self.stdin, self.stdout, self.stderr)
        folders = (self.work_dir, *(name.rpartition("/")[0] for name in files))
        ties = (self.features, self.reservation, self.origin.required_nodes, self.het_job)
        hardware = (self.min_disk, self.sockets_cores_threads, self.memory_per_gpu)
        return (self.user, self.batch_flag, *resources, *size, *folders, *ties, *hardware)

    @property
    def last_words(self) -> str:
        """Return what the batch script left after the mark, if its supervisor failed."""
        return self.comment.partition(" ")[2]

    @property
    def keys(self) -> dict[str, str] | None:
        """Return the workload keys in its comment, or None if it is not marked for adoption."""
        return keys_in_comment(self.comment)

    @property
    def origin(self) -> OriginalSettings:
        """Return where its owner meant it to run, and how often it has been requeued until now."""
        restarts, mark = _number(self.restart_count), self.mark
        if mark and mark.origin:
            return mark.origin._replace(restarts=restarts)
        return OriginalSettings(restarts, self.partition, self.required_nodes)

    @property
    def requeued(self) -> bool:
        """Return whether Slurm has taken an adopted job off its nodes since we released it."""
        mark = self.mark
        return bool(mark and mark.origin and mark.origin.restarts < _number(self.restart_count))

    @property
    def ending(self) -> Ending:
        code, colon, signal = self.wait_status.partition(":")
        times = (_number(self.start_time) or None, _number(self.end_time) or None)
        if colon:  # From 23.02 on, squeue gives the code and the signal apart.
            return Ending(self.state, _code(_number(code), _number(signal)), *times)
        status = _number(code)
        return Ending(self.state, _code(status >> 8 & 0xFF, status & 0x7F), *times)

    @property
    def time_limit_s(self) -> float | None:
        with suppress(InputError):  # NOT_SET, INVALID, Partition_Limit
            return parse_time_limit(self.time_limit)
        return None

    @property
    def gpu_type(self) -> str | None:
        asked = gpus_by_type(f"{self.tres_per_node},{self.tres_per_job},{self.tres_per_task}")
        return next(iter(asked), None)

    @property
    def is_exclusive(self) -> bool:
        return self.oversubscribe == "NO"

    @property
    def own_cpus_per_gpu(self) -> int:
        return _asked(self.cpus_per_gpu)

    @property
    def own_memory_per_gpu(self) -> int:
        """Return the MiB of its `--mem-per-gpu`, or 0."""
        return _asked(self.memory_per_gpu)

    @property
    def total_cpus(self) -> int:
        return _number(_total(self.tres, "cpu") or "1")

    @property
    def total_gpus(self) -> int:
        """Return its GPUs on all its nodes. Slurm's totals have them only if its accounts do."""
        return max(
            _gpus(self.tres_per_node) * self.size,
            _gpus(self.tres_per_job),
            _gpus(self.tres_per_task) * _number(self.task_count),
            _number(_total(self.tres, "gres/gpu")),
        )

    @property
    def each_node(self) -> Held:
        """Return what the job holds on each of its nodes."""
        cpus, gpus = (math.ceil(total / self.size) for total in (self.total_cpus, self.total_gpus))
        if self.waiting:  # Until it starts, its total leaves out `--mincpus` and `--cpus-per-gpu`.
            cpus = max(cpus, _number(self.min_cpus), self.own_cpus_per_gpu * gpus)
        memory = parse_memory(_total(self.tres, "mem") or "0") // self.size
        return Held(gpus, cpus * 1000, memory)


# These are in the order of SlurmJob's fields.
_FIELDS = (
    *("JobArrayID", "State", "Reason", "PriorityLong", "UserName", "Account", "Partition"),
    *("NodeList", "ReqNodes", "NumNodes", "NumTasks", "tres-alloc", "tres-per-node"),
    *("tres-per-job", "tres-per-task", "exit_code", "RestartCnt", "SubmitTime", "TimeLimit"),
    *("Dependency", "Name", "Comment", "admin_comment", "QOS", "Feature", "Licenses"),
    *("Reservation", "WorkDir", "STDIN", "STDOUT", "STDERR", "BatchFlag", "HetJobID", "Requeue"),
    *("OverSubscribe", "MinMemory", "EligibleTime", "StartTime", "EndTime"),
    *("MinCpus", "cpus-per-tres", "MinTmpDisk", "SCT", "cpus-per-task", "mem-per-tres"),
)


def list_jobs(commands: SlurmCommands, *filters: str) -> list[SlurmJob]:
    return list(map(_job, commands.squeue(_FIELDS, *filters)))


class JobLister:
    """This lists all the jobs again and again, and reads only the rows that have changed."""

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._by_row: dict[str, SlurmJob] = {}

    def list(self) -> list[SlurmJob]:
        known = self._by_row
        self._by_row = {row: known.get(row) or _job(row) for row in self._commands.squeue(_FIELDS)}
        return list(self._by_row.values())


def _job(row: str) -> SlurmJob:
    cells = ["" if cell in _EMPTY else cell for cell in map(str.strip, row.split("\0"))]
    if len(cells) != len(_FIELDS):
        raise SlurmError(UNREADABLE)
    return SlurmJob(*cells)


def find_job(commands: SlurmCommands, job: str) -> SlurmJob | None:
    return next((found for found in list_jobs(commands, f"--jobs={job}") if found.id == job), None)


def change_job(commands: SlurmCommands, *words: str, unless: Collection[str] = ()) -> None:
    """Change a job with scontrol.

    Slurm makes the change and then complains if the job could not start now, which is ignored.
    """
    ignored = ["partition configuration not available now", *unless]
    for tries_left in reversed(range(_TRIES_WHILE_BUSY)):
        try:
            commands.run("scontrol", *words, unless=ignored)
            return
        except SlurmError as error:
            # Slurm 24.11 now and then puts off a change of partition, and takes it a moment later.
            if not tries_left or "Resource temporarily unavailable" not in str(error):
                raise
        time.sleep(_BUSY_PAUSE_S)


def update_waiting_job(commands: SlurmCommands, job: SlurmJob, **changes: str) -> None:
    """Change a job's settings, unless Slurm has begun it meanwhile, which the next survey shows."""
    words = [f"{name}={value}" for name, value in changes.items()]
    begun = ("already finished", "no longer pending")
    change_job(commands, "update", f"JobId={job.id}", *words, unless=begun)


def past_endings(commands: SlurmCommands, jobs: Collection[str]) -> dict[str, Ending]:
    """Return from sacct how jobs ended that squeue has forgotten.

    A cluster without accounting has forgotten them too.
    """
    options = ("--allusers", "--allocations", "--noheader", "--parsable2")
    asked = ("--format=JobID,State,ExitCode,Start,End", f"--jobs={','.join(jobs)}")
    listing = commands.run("sacct", *options, *asked, unless=["storage is disabled"])
    row = r"^([^|\s]+)\|([A-Z_]+)[^|\n]*\|(\d{1,9}):(\d{1,9})\|(\w*)\|(\w*)$"
    return {
        job: Ending(
            state, _code(int(code), int(signal)), _number(start) or None, _number(end) or None
        )
        for job, state, code, signal, start, end in re.findall(row, listing, re.MULTILINE)
        if state in _ENDED
    }


def _code(code: int, signal: int) -> int:
    return 128 + signal if 0 < signal < 128 else code


def _total(tres: str, name: str) -> str:
    """Return one amount from a list such as `cpu=4,mem=8G`, or nothing."""
    return f",{tres}".partition(f",{name}=")[2].partition(",")[0]


def _gpus(tres: str) -> int:
    return sum(gpus_by_type(tres).values())


def _asked(per_gpu: str) -> int:
    """Return the amount for each GPU that the job itself asks for, or 0.

    A default is shown there too, without `gres`, but only of the partition that Slurm last tried.
    """
    return _gpus(per_gpu) if per_gpu.startswith("gres") else 0


def _number(text: str) -> int:
    """Return the number with which a cell begins, since a range of nodes is written `2-4`."""
    found = re.match(r"\d{1,18}", text)
    return int(found[0]) if found else 0
