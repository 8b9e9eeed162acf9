"""This module reads nodes and partitions from `scontrol show`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.formats.sbatch.slurm_syntax import MIB, gpus_by_type, parse_time_limit
from burstlane.model.fleet import Held
from burstlane.model.gpus import Gpus, named_gpus

# A rented node is drained with this reason when it registers. Slurm 22.05 drops the words.
JOINING = "burstlane-joining"
# It is drained with this one whenever no job that was placed on it waits to start.
RESTING = "burstlane-resting"

_UNUSABLE = {"DOWN", "UNKNOWN", "FUTURE", "ERROR", "FAIL", "INVAL", "INVALID_REG"}
_UNUSABLE |= {"NOT_RESPONDING", "MAINTENANCE", "RESERVED", "REBOOT_ISSUED"}


@dataclass(frozen=True, slots=True)
class Partition:
    """This holds what burstlane needs to know of a Slurm partition."""

    name: str
    default: bool
    state: str
    max_time_s: float | None
    qos: str = ""
    # These are its own defaults, such as `DefCpuPerGPU=8,DefMemPerCPU=4000`.
    job_defaults: str = ""


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """This describes a node, less what Slurm keeps for its own daemons. Sizes are in bytes."""

    name: str
    partitions: frozenset[str]
    features: tuple[str, ...]
    states: frozenset[str]
    reason: str
    cpus: int
    memory: int
    disk: int
    # Where a node has several types of GPU, only the most numerous counts.
    gpu_type: str | None
    gpus: int
    allocated: Held
    gpu_types: tuple[str, ...] = ()
    address: str = ""

    @property
    def up(self) -> bool:
        return not self.states & _UNUSABLE and "DRAIN" not in self.states

    @property
    def drained(self) -> bool:
        return "DRAIN" in self.states

    @property
    def resting(self) -> bool:
        """Return whether the node is drained only because it has just registered, or by us.

        Slurm has then found the GPUs that it claimed, or it would be INVALID_REG.
        """
        is_our_drain = self.drained and self.reason in ("", JOINING, RESTING)
        return is_our_drain and not self.states & _UNUSABLE

    def gpu_kind(self, aliases: Mapping[str, str]) -> Gpus:
        """Return its GPUs, named by the GRES type or, where GRES is untyped, by a feature."""
        if not self.gpus:
            return Gpus(0)
        names = [name for name in (self.gpu_type, *self.features) if name]
        if alias := next((aliases[name] for name in names if name in aliases), None):
            return named_gpus(alias, self.gpus)
        kinds = [named_gpus(name, self.gpus) for name in names]
        known = (kind for kind in kinds if kind.is_slice or Gpus(1, kind.model).memory)
        return next(known, kinds[0] if self.gpu_type else Gpus(self.gpus))


def list_partitions(commands: SlurmCommands) -> dict[str, Partition]:
    records = _records(commands, "partitions", "PartitionName", "Default", "State", "MaxTime")
    return {
        name: Partition(
            name,
            values["Default"] == "YES",
            values["State"],
            parse_time_limit(values["MaxTime"]),
            values.get("QoS", "").removeprefix("N/A"),
            job_defaults_in(values),
        )
        for name, values in records
    }


def job_defaults_in(settings: Mapping[str, str]) -> str:
    """Return the defaults for CPUs and memory among a partition's or the cluster's settings."""
    memory = (f"{key}={value}" for key, value in settings.items() if key.startswith("DefMemPer"))
    return ",".join((settings.get("JobDefaults", ""), *memory))


def list_nodes(commands: SlurmCommands) -> dict[str, SlurmNode]:
    return {
        name: _node(name, values)
        for name, values in _records(commands, "nodes", "NodeName", "State")
    }


def _node(name: str, values: dict[str, str]) -> SlurmNode:
    """Return the node that one record of `scontrol show nodes` describes."""

    def number(key: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text := values.get(key) or "0"):
            raise _unreadable(name, key)
        return int(text)

    gpus = gpus_by_type(values.get("Gres", ""))
    gpu_type = max(gpus, key=gpus.__getitem__, default=None)
    used = gpus_by_type(values.get("GresUsed", ""))
    used_gpus = used.get(gpu_type, 0) if len(gpus) > 1 else sum(used.values())
    return SlurmNode(
        name=name,
        partitions=frozenset(filter(None, values.get("Partitions", "").split(","))),
        features=tuple(filter(None, values.get("AvailableFeatures", "").split(","))),
        states=frozenset(values["State"].replace("*", "+NOT_RESPONDING").split("+")),
        reason=values.get("Reason", ""),
        cpus=number("CPUEfctv") or number("CPUTot"),
        memory=(number("RealMemory") - number("MemSpecLimit")) * MIB,
        disk=number("TmpDisk") * MIB,
        gpu_type=gpu_type,
        gpus=gpus.get(gpu_type, 0),
        allocated=Held(used_gpus, number("CPUAlloc") * 1000, number("AllocMem") * MIB),
        gpu_types=tuple(name for name in gpus if name),
        address=values.get("NodeAddr", ""),
    )


def _records(
    commands: SlurmCommands, what: str, key: str, *needed: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the name and the values of each record that `scontrol show` prints.

    Only the first word of a value is kept. Free text comes last, so the first of two equal keys
    wins.
    """
    listing = commands.run("scontrol", "--all", "--details", "--oneliner", "show", what)
    for line in listing.splitlines():
        if line.startswith(f"{key}="):
            pairs = reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))
            values = {name: "" if value == "(null)" else value for name, value in pairs}
            if absent := set(needed) - values.keys():
                raise _unreadable(values[key], min(absent))
            yield values[key], values


def _unreadable(name: str, key: str) -> SlurmError:
    return SlurmError(
        f"scontrol's answer has no readable {key} for {name[:100]}. "
        "burstlane needs Slurm 22.05 or newer."
    )
