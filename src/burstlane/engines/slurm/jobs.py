"""This module reads jobs from squeue and sacct, with the marks that tell ours from others'."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from burstlane.engines.slurm.commands import SlurmCommands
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


class Ending(NamedTuple):
    """An ending is a job's last Slurm state and its exit code."""

    state: str
    code: int  # as a shell gives it: 128 and the number, for a signal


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
    def mark(self) -> Mark | None:
        if (found := _MARK.match(self.admin_comment)) and found[4]:
            return Mark(
                found[1], found[2], found[3], OriginalSettings(int(found[4]), found[5], found[6])
            )
        found = _MARK.match(self.comment)
        return Mark(found[1], found[2], found[3]) if found else None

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
        status = _number(self.wait_status)
        return Ending(self.state, _code(status >> 8 & 0xFF, status & 0x7F))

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
    def each_node(self) -> Held:
        """Return what the job holds on each of its nodes.

        Slurm gives totals, and counts GPUs among them only where it accounts for GPUs.
        """
        totals = dict(item.partition("=")[::2] for item in self.tres.split(","))
        gpus = max(
            _gpus(self.tres_per_node) * self.size,
            _gpus(self.tres_per_job),
            _gpus(self.tres_per_task) * _number(self.task_count),
            _number(totals.get("gres/gpu", "")),
        )
        cpus = math.ceil(_number(totals.get("cpu", "1")) / self.size)
        memory = parse_memory(totals.get("mem", "0")) // self.size
        return Held(math.ceil(gpus / self.size), cpus * 1000, memory)


# These are in the order of SlurmJob's fields.
_FIELDS = (
    *("JobArrayID", "State", "Reason", "PriorityLong", "UserName", "Account", "Partition"),
    *("NodeList", "ReqNodes", "NumNodes", "NumTasks", "tres-alloc", "tres-per-node"),
    *("tres-per-job", "tres-per-task", "exit_code", "RestartCnt", "SubmitTime", "TimeLimit"),
    *("Dependency", "Name", "Comment", "admin_comment"),
)


def list_jobs(commands: SlurmCommands, *filters: str) -> list[SlurmJob]:
    return [SlurmJob(*cells) for cells in commands.squeue(_FIELDS, *filters)]


def find_job(commands: SlurmCommands, job: str) -> SlurmJob | None:
    return next((found for found in list_jobs(commands, f"--jobs={job}") if found.id == job), None)


def change_job(commands: SlurmCommands, *words: str) -> None:
    """Change a job with scontrol.

    Slurm makes the change and then complains if the job could not start now, which is ignored.
    """
    commands.run("scontrol", *words, unless=["partition configuration not available now"])


def past_endings(commands: SlurmCommands, jobs: Collection[str]) -> dict[str, Ending]:
    """Return from sacct how jobs ended that squeue has forgotten.

    A cluster without accounting has forgotten them too.
    """
    options = ("--allusers", "--allocations", "--noheader", "--parsable2")
    asked = ("--format=JobID,State,ExitCode", f"--jobs={','.join(jobs)}")
    listing = commands.run("sacct", *options, *asked, unless=["storage is disabled"])
    rows = re.findall(r"^(\S+)\|([A-Z_]+)[^|]*\|(\d{1,9}):(\d{1,9})$", listing, re.MULTILINE)
    return {
        job: Ending(state, _code(int(code), int(signal)))
        for job, state, code, signal in rows
        if state in _ENDED
    }


def _code(code: int, signal: int) -> int:
    return 128 + signal if 0 < signal < 128 else code


def _gpus(tres: str) -> int:
    return sum(gpus_by_type(tres).values())


def _number(text: str) -> int:
    """Return the number with which a cell begins, since a range of nodes is written `2-4`."""
    found = re.match(r"\d{1,18}", text)
    return int(found[0]) if found else 0
