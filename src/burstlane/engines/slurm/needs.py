"""This module judges one native job: whether more nodes would start it, and which nodes."""

import math
import os
import pwd
import re
import time
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from burstlane.engines.slurm.defaults import Defaults, held_on_each_node, takes_whole_nodes
from burstlane.engines.slurm.jobs import SlurmJob
from burstlane.engines.slurm.labels import GpuNames
from burstlane.engines.slurm.scripts import USABLE_MEMORY
from burstlane.formats.sbatch.slurm_syntax import gpus_by_type, gpus_in_entry, gres_entries
from burstlane.model.gpus import Gpus
from burstlane.model.native import GpuChoice, RentedNeeds, gigabytes

# These are the reasons that mean only a lack of nodes. One that is not known is taken not to.
_LACKS_NODES = ("Resources", "Priority", "ReqNodeNotAvail", "Nodes required for job are DOWN")
_ON_EVERY_NODE = ("/", "/dev/null")


class StaysHomeError(Exception):
    """The job could not run on any rented node. The words continue "It stays at home because"."""


def what_it_waits_for(job: SlurmJob) -> str | None:
    """Return why more nodes would not start a waiting job, or None if they might."""
    if job.held and not job.held_for_us:
        return "an administrator holds it" if job.reason == "JobHeldAdmin" else "it is held"
    if job.dependency:
        return "it waits for another job"
    if job.held and job.waits_since > time.time():  # The hold hides Slurm's own reason.
        return "its begin time is yet to come"
    if not set(job.partitions) <= set(job.origin.partitions.split(",")):
        return None  # Its reason may be our own doing, and the handover has a deadline.
    if job.held or job.reason.startswith(_LACKS_NODES) or job.reason in ("None", ""):
        return None
    return f"more nodes would not start it: Slurm's reason is {job.reason[:60]}"


def rented_needs(
    job: SlurmJob,
    defaults: Defaults,
    names: GpuNames,
    home_gpus: Collection[Gpus],
    *,
    marked: bool,
) -> RentedNeeds:
    """Return what the job needs of a rented node, or raise StaysHomeError.

    `home_gpus` are the kinds of GPU in the partitions that it was submitted to.
    """
    if problem := next(_ties_to_home(job), None):
        raise StaysHomeError(problem)
    each = held_on_each_node(job, defaults)
    choices = names.choices(job.gpu_type, job.features)
    if choices is None:
        asked = [job.gpu_type and f"GPU type {job.gpu_type}", job.features[:100]]
        raise StaysHomeError(f"no rented node would have {' and '.join(filter(None, asked))}")
    if each.gpus and not choices:
        choices = _as_good_as(home_gpus, required=not marked)
    elif job.gpu_type is None or "MIG" not in choices[0].model:
        choices = tuple(_with_homes_memory(choice, home_gpus) for choice in choices)
    memory = math.ceil(each.memory / USABLE_MEMORY)
    return RentedNeeds(choices, memory, takes_whole_nodes(job, defaults), _paths(job))


def _ties_to_home(job: SlurmJob) -> Iterator[str]:
    """Yield what the job asks for that only the cluster's own nodes can give."""
    if job.batch_flag == "0":
        yield "it is interactive"
    if "+" in job.id or job.het_job not in ("", "0"):
        yield "it is part of a heterogeneous job"
    if job.origin.required_nodes:
        yield "it names its nodes"
    if job.reservation:
        yield f"it asks for reservation {job.reservation}"
    asked = gres_entries(f"{job.tres_per_node},{job.tres_per_job},{job.tres_per_task}")
    if len(gpus_by_type(",".join(asked)).keys() - {None}) > 1:
        yield "it asks for several types of GPU, and a rented node has only one"
    # A rented node registers with no TmpDisk, and with each CPU as a socket of its own.
    if re.match("[1-9]", job.min_disk):
        yield "it asks for `--tmp`, and rented nodes state no such disk"
    if not set(job.sockets_cores_threads.split(":")[1:]) <= {"*", "0", "1"}:
        yield "it asks for a layout of cores or threads that rented nodes do not state"
    for entry in filter(None, asked):
        if entry.startswith("gres") and not gpus_in_entry(entry):
            yield f"rented nodes have no {entry[5:65]}"
    try:
        if pwd.getpwnam(job.user).pw_uid == 0:
            yield "burstlane runs nothing as root on a rented node"
    except KeyError:
        yield f"the server's host does not know user {job.user}, so a rented node would not"


def _as_good_as(home_gpus: Collection[Gpus], *, required: bool) -> tuple[GpuChoice, ...]:
    """Return the GPUs that are at least as good as one that the job might get at home."""
    known = sorted({(kind.model, gigabytes(kind.memory)) for kind in home_gpus if kind.model})
    if required and not known:
        raise StaysHomeError(
            "the model of its partition's GPUs is unknown; an operator can name it in "
            "`slurm.gpu_types`"
        )
    return tuple(GpuChoice(model, size, or_better=True) for model, size in known)


def _with_homes_memory(choice: GpuChoice, home_gpus: Collection[Gpus]) -> GpuChoice:
    """Raise a choice to the memory that its model has at home, since `a100` may mean 80 GB."""
    sizes = [gigabytes(kind.memory) for kind in home_gpus if kind.model == choice.model]
    least = min((size for size in sizes if size >= choice.least_gb), default=choice.least_gb)
    fits = choice.below_gb is None or least < choice.below_gb
    return choice._replace(least_gb=least) if fits else choice


def _paths(job: SlurmJob) -> tuple[str, ...]:
    """Return the job's working folder, and the folders of its input, output and errors."""
    files = (name for name in (job.stdin, job.stdout, job.stderr) if name)
    wholes = (PurePosixPath(job.work_dir, name) for name in files if name not in _ON_EVERY_NODE)
    folders = [job.work_dir, *(str(whole.parent) for whole in wholes)]
    if job.work_dir in _ON_EVERY_NODE:
        folders.pop(0)
    # A link in a folder that is mounted may lead to one that is not.
    found = (form(path) for path in folders for form in (os.path.normpath, os.path.realpath))
    return tuple(dict.fromkeys(map(str, found)))
