"""This module works out the CPUs and memory that Slurm gives a job which names none.

It also makes them the job's own before it bursts, since the burst partition has other defaults.
Copying home's to that partition would not do. Slurm reads a partition's defaults for each GPU again
only after it has tried a job in another, and all the jobs that wait there would share them.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.jobs import SlurmJob, update_waiting_job
from burstlane.formats.sbatch.options import options_on_command_line, read_options
from burstlane.formats.sbatch.slurm_syntax import MIB, gpus_by_type, parse_memory
from burstlane.model.errors import InputError
from burstlane.model.fleet import Held


class Defaults(NamedTuple):
    """These are the defaults that hold in one partition. Memory is in MiB, and 0 means none."""

    cpus_per_gpu: int = 0
    memory_per_gpu: int = 0
    memory_per_cpu: int = 0
    memory_per_node: int = 0
    # A job with no memory at all is shown with a whole node's. These are the nodes' sizes in bytes.
    node_sizes: frozenset[int] = frozenset()

    @staticmethod
    def parse(text: str, node_sizes: frozenset[int]) -> "Defaults":
        """Read a list such as `DefCpuPerGPU=8,DefMemPerGPU=64000`, whose last values win."""
        values: dict[str, int] = {}
        for key, number in re.findall(r"Def(\w+)=(\d{1,15})", text):
            if key in ("MemPerCPU", "MemPerNode"):  # Slurm keeps these two as one setting.
                values |= {"MemPerCPU": 0, "MemPerNode": 0}
            values[key] = int(number)
        keys = ("CpuPerGPU", "MemPerGPU", "MemPerCPU", "MemPerNode")
        cpus, by_gpu, by_cpu, by_node = (values.get(key, 0) for key in keys)
        return Defaults(cpus, by_gpu, by_cpu, by_node, node_sizes)

    @property
    def plain_memory(self) -> int:
        """Return the default for each CPU or for each node, whichever there is."""
        return self.memory_per_cpu or self.memory_per_node


def held_on_each_node(job: SlurmJob, defaults: Defaults) -> Held:
    """Return what the job holds on each node, or will once Slurm has applied these defaults.

    squeue does not tell `-c1` or `--mem` from their absence, so the larger figure is taken.
    """
    each = job.each_node
    if not job.waiting:
        return each
    millicpus = each.millicpus
    if not _shows_own_cpus(job):
        millicpus = max(millicpus, defaults.cpus_per_gpu * each.gpus * 1000)
    by_gpu = _memory_per_gpu(job, defaults) * each.gpus * MIB
    if by_gpu and _shows_a_whole_nodes_memory(job, defaults) and not job.is_exclusive:
        return Held(each.gpus, millicpus, by_gpu)
    by_cpu = defaults.memory_per_cpu * millicpus // 1000 if _has_plain_memory(job, defaults) else 0
    return Held(each.gpus, millicpus, max(each.memory, by_gpu, by_cpu * MIB))


def takes_whole_nodes(job: SlurmJob, defaults: Defaults) -> bool:
    """Return whether the job is exclusive, or takes all of a node's memory."""
    # Slurm also shows no memory for a job whose memory goes by its GPUs.
    return job.is_exclusive or (job.min_memory == "0" and not _memory_per_gpu(job, defaults))


def keep_defaults(
    commands: SlurmCommands, job: SlurmJob, at_home: Defaults, when_rented: Defaults
) -> None:
    """Make what the job would get at home by default its own request. Repeating it is harmless."""
    if job.total_gpus and at_home.memory_per_gpu and not job.own_memory_per_gpu:
        # As with the default, Slurm passes this over if the job names its memory in another way.
        memory = f"gres:gpu:{at_home.memory_per_gpu}"
        update_waiting_job(commands, job, MemPerTres=memory, **_gpu_request(job))
    # A job with more tasks than that has a CPU for each wherever it runs.
    needs_default = job.total_cpus <= at_home.cpus_per_gpu * job.total_gpus
    if needs_default and not _has_own_cpus(commands, job):
        _keep_cpus(commands, job, at_home.cpus_per_gpu)
    if _has_plain_memory(job, at_home) and not _same_plain_memory(at_home, when_rented):
        key = "MinMemoryCPU" if at_home.memory_per_cpu else "MinMemoryNode"
        # Slurm takes a figure as the job's own only if it differs from the one that the job has.
        for mebibytes in (max(at_home.plain_memory - 1, 1), at_home.plain_memory):
            update_waiting_job(commands, job, **{key: str(mebibytes)})


def _keep_cpus(commands: SlurmCommands, job: SlurmJob, per_gpu: int) -> None:
    """Ask for the CPUs by the GPU, by the node and in all.

    Slurm 22.05 counts a job's CPUs by the figure for each GPU that held when it first tried the
    job, whatever it shows later. The other two figures overrule that count.
    """
    fewest_gpus = sum(gpus_by_type(job.tres_per_node).values()) or 1
    try:
        update_waiting_job(
            commands,
            job,
            CpusPerTres=f"gres:gpu:{per_gpu}",
            MinCPUsNode=str(max(per_gpu * fewest_gpus, int(job.min_cpus or 1))),
            NumCPUs=str(per_gpu * job.total_gpus),
            **_gpu_request(job),
        )
    except SlurmError as error:
        # So Slurm answers if the job has `-c1` beside `--gpus-per-task`, and thus takes no default.
        if not (job.tres_per_task and "Invalid generic resource" in str(error)):
            raise


def _gpu_request(job: SlurmJob) -> dict[str, str]:
    """Return the job's GPUs in scontrol's words, which any change by the GPU has to repeat."""
    ways = {
        "TresPerNode": job.tres_per_node,
        "TresPerJob": job.tres_per_job,
        "TresPerTask": job.tres_per_task,
    }
    used = {key: text for key, text in ways.items() if gpus_by_type(text)}
    return used or {"TresPerJob": f"gres:gpu:{job.total_gpus}"}


def _memory_per_gpu(job: SlurmJob, defaults: Defaults) -> int:
    return job.own_memory_per_gpu or (defaults.memory_per_gpu if job.total_gpus else 0)


def _shows_a_whole_nodes_memory(job: SlurmJob, defaults: Defaults) -> bool:
    """Return whether Slurm's total stands in for a figure that neither job nor cluster gives."""
    # Slurm 24.11 shows the memory for each GPU in place of what the job asks for on each node.
    unstated = (0, _memory_per_gpu(job, defaults) * MIB)
    if defaults.plain_memory or parse_memory(job.min_memory or "0") not in unstated:
        return False
    return job.each_node.memory in defaults.node_sizes


def _same_plain_memory(one: Defaults, other: Defaults) -> bool:
    return (one.memory_per_cpu, one.memory_per_node) == (
        other.memory_per_cpu,
        other.memory_per_node,
    )


def _has_plain_memory(job: SlurmJob, defaults: Defaults) -> bool:
    """Return whether the job's memory is the default for each CPU or node, and not by the GPU."""
    if not defaults.plain_memory or _memory_per_gpu(job, defaults):
        return False
    return parse_memory(job.min_memory or "0") == defaults.plain_memory * MIB


def _shows_own_cpus(job: SlurmJob) -> bool:
    """Return whether squeue shows that the job asks for CPUs in a way that outranks the default."""
    # Where Slurm has applied a default, that may be what raised the CPUs of each task.
    by_task = job.cpus_per_task not in ("", "0", "1") and not job.cpus_per_gpu
    return by_task or bool(job.own_cpus_per_gpu)


def _has_own_cpus(commands: SlurmCommands, job: SlurmJob) -> bool:
    """Return whether the job takes no `DefCpuPerGPU`.

    That Slurm shows no default proves nothing, since it may not have tried the job with this one.
    So `-c1` is looked for in the script and, where there are accounts, on the command line.
    """
    if _shows_own_cpus(job) or job.cpus_per_gpu:
        return _shows_own_cpus(job)
    options: set[str] = set()
    name = job.array or job.id
    with suppress(SlurmError, InputError):
        script = commands.run("scontrol", "write", "batch_script", name, "-")
        options.update(read_options(script.splitlines(), name)[0])
    with suppress(SlurmError):
        asked = ("--allocations", "--noheader", "--parsable2", "--format=SubmitLine")
        options.update(options_on_command_line(commands.run("sacct", f"--jobs={name}", *asked)))
    return "cpus-per-task" in options
