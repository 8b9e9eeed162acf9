"""Reads a Slurm batch script as a workload.

An option that decides what runs, where or when is honoured or refused. Any other gets a warning.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from burstlane.formats.sbatch.options import (
    NATIVE_WAY,
    Remark,
    SbatchOption,
    is_known,
    read_options,
    suggestion,
)
from burstlane.formats.sbatch.shell import TaskLayout, command_for
from burstlane.formats.sbatch.slurm_syntax import (
    MIB,
    gpus_by_type,
    keys_in_comment,
    parse_memory,
    parse_time_limit,
)
from burstlane.formats.sbatch.steps import check_steps, steering_variable
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool, SlurmSettings
from burstlane.model.errors import InputError
from burstlane.model.gpus import Gpus, named_gpus
from burstlane.model.limits import MAX_TASKS
from burstlane.model.yaml.tree import KeyPath, Tree

# The script travels inside `run`, which has to fit in one argument.
MAX_SCRIPT_BYTES = 64_000

_LIST_KEYS = {"datasets", "secrets", "paths", "after", "gpus"}
# Slurm repeats each of these options in a variable.
_REPEATED_IN = {
    "gpus": "SLURM_GPUS",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}
# What burstlane does anyway, or what only concerns the sbatch command.
_NO_MATTER = {"requeue", "parsable", "quiet", "verbose", "wait-all-nodes", "ignore-pbs"}
# Another option may outrank these.
_NO_MATTER |= {"cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"}
_GPU_OPTIONS = ("gres", "gpus-per-node", "gpus-per-task", "gpus")
# The job does the same without these, so each gets only a warning.
_WHY_NOT = {
    name: why
    for names, why in {
        "qos": "the pool's config gives each team its QoS",
        "output error open-mode": "read its output with `burstlane logs`",
        "signal": "before a stop it gets SIGTERM",
        "mail-type mail-user": "burstlane sends no mail",
        "wait": "use `burstlane run` to wait for it",
        "acctg-freq cpu-freq gpu-freq extra get-user-env gres-flags hint kill-on-invalid-dep "
        "mcs-label mem-bind no-kill overcommit oversubscribe power prefer priority profile "
        "propagate threads-per-core time-min use-min-nodes wckey": "a workload has no such setting",
    }.items()
    for name in names.split()
}
# Every other option is refused. For these there is a way round.
_WAY_ROUND = {
    name: way
    for names, way in {
        "nodelist nodefile exclude clusters reservation": "Remove it, and lanes choose the place",
        "constraint": "Name only GPU models in it, like a100|h100",
        "container-mounts": 'List the folders in --comment="burstlane paths=/a,/b"',
        "dependency": 'Name workloads in --comment="burstlane after=NAME"',
        "begin hold": "Submit it when it may start",
        "deadline": 'Give one in --comment="burstlane deadline=24h"',
        "no-requeue": "Remove it if the script may start again after its node is lost",
        "exclusive": "Ask for all of a node's GPUs or CPUs",
    }.items()
    for name in names.split()
}

Value = TypeVar("Value")


class BatchScript(NamedTuple):
    """The workload's keys, with the lines that they came from."""

    tree: Tree
    warnings: tuple[str, ...]


def read_batch_script(text: str, filename: str, config: Config | None) -> BatchScript:
    """Translate a script into a workload's keys. `config` maps Slurm's accounts to teams."""
    if len(text.encode(errors="replace")) > MAX_SCRIPT_BYTES:
        raise InputError(
            f"{filename}:1: a batch script has at most {MAX_SCRIPT_BYTES:,} bytes. "
            "Move the rest into a file beside it, and call that."
        )
    lines = re.split(r"\r\n|\r|\n", text)
    if all(not line.strip() or line.lstrip().startswith("#") for line in lines):
        raise InputError(f"{filename}:1: the script has no command. Add one below its options.")
    reader = _ScriptReader(filename, *read_options(lines, filename))
    reader.read(lines, config)
    warnings = tuple(f"{filename}:{line}: {words}" for line, words in sorted(reader.remarks))
    return BatchScript(Tree(filename, reader.keys, reader.lines), warnings)


class _ScriptReader:
    """Builds a workload's keys from a script's options, and remarks on those it can't honour."""

    def __init__(
        self, filename: str, options: dict[str, SbatchOption], remarks: list[Remark]
    ) -> None:
        self._filename, self._options, self._unread = filename, options, dict(options)
        self.remarks = remarks
        self.keys: dict[str, Any] = {}
        self.lines: dict[KeyPath, int] = {(): 1}

    def read(self, lines: list[str], config: Config | None) -> None:
        """Translate every option that has a workload key, and remark on the rest."""
        self.keys["env"] = {}
        layout, folder = self._resources(), self._take("chdir", _inner_folder)
        self.keys["run"] = command_for(lines, layout, folder)
        self._partition(config)
        self._take("distribution", _in_blocks)
        self._set("name", "job-name", self._take("job-name", _name))
        self._set("timeout", "time", self._take("time", parse_time_limit))
        self._set("image", "container-image", self._take("container-image", _image))
        self._set("priority", "nice", self._take("nice", _priority))
        if disk := self._take("tmp", parse_memory):
            self._set("disk", "tmp", f"{disk}B")
        self._array()
        self._export()
        self._team(config)
        for key, value in (self._take("comment", keys_in_comment) or {}).items():
            listed = [item for item in value.split(",") if item and item != "none"]
            self._set(key, "comment", listed if key in _LIST_KEYS else value)
        for name in sorted(self._unread.keys() - _NO_MATTER):
            if name in _WHY_NOT:
                self._decline(name, _WHY_NOT[name])
            elif is_known(name):
                raise self._refusal(name, _WAY_ROUND.get(name, "Remove it"))
            else:
                problem = f"burstlane does not know it. {suggestion(name) or NATIVE_WAY}"
                raise self._error(name, problem)
        nodes = int(self.keys["nodes"]) if str(self.keys["nodes"]).isdecimal() else 1
        has_gpus = bool(self.keys.get("gpus"))
        self.remarks += check_steps(lines, nodes, self._filename, has_gpus=has_gpus)
        if nodes > 1:
            self._remark(
                "nodes" if "nodes" in self._options else "ntasks",
                "every node has its own copy of the folder, and runs the lines outside `srun`. "
                "For Slurm's own ways, such as MPI, submit it with sbatch.",
            )

    def _resources(self) -> TaskLayout:
        """Set the nodes, GPUs, CPUs and memory, and return how tasks share a node.

        Slurm counts by the job, the node or the task, but a workload always counts by the node.
        """
        requested = self._gpus_requested()
        nodes, tasks, each = self._layout(
            {name: sum(by.values()) for name, by in requested.items()}
        )
        self._set("nodes", "nodes" if "nodes" in self._options else "ntasks", nodes)
        gpus, cpus = self._gpus(requested, nodes, each), None
        if tasks_per_gpu := gpus and self._take("ntasks-per-gpu", _count):
            each = tasks_per_gpu * gpus
        if per_task := self._take("cpus-per-task", _count):
            self._set("cpus", "cpus-per-task", cpus := per_task * each)
        elif per_gpu := gpus and self._take("cpus-per-gpu", _count):
            self._set("cpus", "cpus-per-gpu", cpus := per_gpu * gpus)
        elif not gpus:
            self._set("cpus", "ntasks", cpus := each)
        for name, times in (("mem", 1), ("mem-per-cpu", cpus or each), ("mem-per-gpu", gpus)):
            memory = self._take(name, parse_memory) if times and "memory" not in self.keys else None
            if memory == 0:
                raise self._refusal(name, "In place of all of a node's memory, give a size")
            if memory:
                self._set("memory", name, f"{memory * times}B")
        counts_tasks = each > 1 or "ntasks-per-node" in self._options
        told = {
            "SLURM_NTASKS": (total := tasks or (nodes * each if counts_tasks else None)),
            "SLURM_NPROCS": total,
            "SLURM_NTASKS_PER_GPU": tasks_per_gpu,
            "SLURM_NTASKS_PER_NODE": each if "ntasks-per-node" in self._options else None,
            "SLURM_CPUS_PER_TASK": per_task,
            "SLURM_CPUS_ON_NODE": cpus,
            "SLURM_GPUS_ON_NODE": gpus,
            "SLURM_GPUS_PER_NODE": gpus,
        }
        self.keys["env"] |= {name: str(value) for name, value in told.items() if value}
        for name, variable in _REPEATED_IN.items():
            if option := self._options.get(name):
                in_mib = name.startswith("mem") and self._parse(option, parse_memory) // MIB
                self.keys["env"][variable] = str(in_mib or option.value)
        return self._gpu_binding(each, tasks_per_gpu or 0)

    def _layout(self, gpus: dict[str, int]) -> tuple[int, int | None, int]:
        """Return the nodes, the tasks if their number is settled, and the tasks on each node.

        `gpus` has the count in each option that asks for any. As in Slurm, a total of GPUs together
        with a number for each task or node says how many of those there are.
        """
        tasks, each = self._take("ntasks", _count), self._take("ntasks-per-node", _count)
        fewest, most = self._take("nodes", _node_range) or (1, math.inf)
        total, on_each_node = gpus.get("gpus", 0), gpus.get("gres") or gpus.get("gpus-per-node")
        if total and not tasks and "gpus-per-task" in gpus:
            tasks = math.ceil(total / gpus["gpus-per-task"])
        for_tasks = math.ceil(tasks / each) if tasks and each else 1
        for_gpus = math.ceil(total / on_each_node) if on_each_node else 1
        nodes = max(min(fewest, tasks or fewest), for_tasks, for_gpus)
        if nodes > most:
            raise self._error("nodes", f"its tasks and GPUs need {nodes} nodes. Raise it.")
        return nodes, tasks, math.ceil(tasks / nodes) if tasks else each or 1

    def _gpu_binding(self, tasks: int, tasks_per_gpu: int) -> TaskLayout:
        """Return which GPUs each task sees. As in Slurm, asking by the task binds them to it."""
        binding = self._take("gpu-bind", str) or "closest"
        if binding.startswith("per_task:") and binding[9:].isdecimal():
            return TaskLayout(tasks, int(binding[9:15]))
        if binding not in ("none", "closest"):
            raise self._refusal("gpu-bind", "Write none, or per_task:N")
        if binding == "closest" and tasks_per_gpu:
            return TaskLayout(tasks, 1, tasks_per_gpu)
        if binding == "closest" and (option := self._options.get("gpus-per-task")):
            return TaskLayout(tasks, sum(self._parse(option, _typed_count).values()))
        return TaskLayout(tasks)

    def _partition(self, config: Config | None) -> None:
        """Accept partitions that leave the choice to lanes, which may use any pool's."""
        names = set(self._take("partition", lambda text: text.split(",")) or ())
        pools = [pool.slurm for pool in config.pools_of(SlurmPool).values()] if config else []
        own = {name for pool in pools for name in pool.partitions}
        if names and not pools:
            self._decline("partition", "no pool is a Slurm cluster, and lanes choose where it runs")
        elif names and not (own and own <= names):
            where = f"in any of {', '.join(sorted(own))}" if own else "in the default partition"
            raise self._refusal("partition", f"Remove it if the job may run {where}")

    def _gpus_requested(self) -> dict[str, dict[str | None, int]]:
        """Return the GPUs by type in each option that asks for any."""
        requested = {
            name: self._take(name, self._gres if name == "gres" else _typed_count) or {}
            for name in _GPU_OPTIONS
        }
        return {name: by_type for name, by_type in requested.items() if any(by_type.values())}

    def _gpus(self, requested: dict[str, dict[str | None, int]], nodes: int, tasks: int) -> int:
        """Set `gpus` so that it meets every option, and return each node's count."""
        if not requested:
            return 0
        shares = dict(zip(_GPU_OPTIONS, (1, 1, tasks, 1 / nodes), strict=True))
        counts = {
            name: math.ceil(round(sum(by_type.values()) * shares[name], 6))
            for name, by_type in requested.items()
        }
        name, count = max(counts.items(), key=lambda pair: pair[1])
        kinds = {kind.lower() for by_type in requested.values() for kind in by_type if kind}
        if len(kinds) > 1:
            raise self._refusal(name, "A node has one model of GPU, so ask for one")
        models = self._models_requested(count)
        if kinds:
            typed = named_gpus(kinds.pop(), count)
            if models and typed.model not in {model.model for model in models}:
                raise self._error(name, "the constraint or partition names another model.")
            models = [typed]
        self._set("gpus", name, [str(model) for model in models or [Gpus(count)]])
        return count

    def _gres(self, text: str) -> dict[str | None, int]:
        for item in text.lower().split(","):
            if gpus_by_type(item) or item == "none":
                continue
            if item.startswith("gpu"):
                raise InputError(f"{item[:60]!r} is not a number of GPUs. Write it like gpu:2.")
            raise self._refusal("gres", f"Only GPUs are counted, so remove {item[:40]}")
        return gpus_by_type(text.lower())

    def _models_requested(self, count: int) -> list[Gpus]:
        """Return the models in `--constraint=a100|h100` or `-p a100`, if each choice is one."""
        for name in ("constraint", "partition"):
            option = self._options.get(name)
            words = re.split("[|,]", option.value.strip("[]")) if option else []
            models = [named_gpus(word, count) for word in words]
            if models and all(model.model and Gpus(1, model.model).memory for model in models):
                del self._unread[name]
                return models
        return []

    def _array(self) -> None:
        """Turn a job array into a sweep over SLURM_ARRAY_TASK_ID."""
        if not (indexes := self._take("array", _indexes)):
            return
        if (most := self._options["array"].value.partition("%")[2]).strip("0"):
            limit = self._parse(self._options["array"]._replace(value=most), _count)
            self._set("max_parallel", "array", min(limit, len(indexes)))
        self._set("sweep", "array", {"SLURM_ARRAY_TASK_ID": [str(index) for index in indexes]})
        told = {"COUNT": len(indexes), "MIN": min(indexes), "MAX": max(indexes)}
        told["STEP"] = indexes[1] - indexes[0] if len(indexes) > 1 else 1
        self.keys["env"] |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in told.items()}

    def _export(self) -> None:
        items = self._take("export", lambda text: text.split(",")) or []
        if name := steering_variable(" ".join(items)):
            raise self._refusal("export", f"Remove {name}")
        self.keys["env"] |= dict(item.split("=", 1) for item in items if "=" in item)
        if items:
            self.lines[("env",)] = self._options["export"].line
        if any("=" not in item and item.upper() not in ("NONE", "NIL") for item in items):
            self._remark(
                "export", "your shell's variables do not travel. Write each as NAME=value."
            )

    def _team(self, config: Config | None) -> None:
        account = self._take("account", str)
        if account is None or config is None:
            return
        pools = [pool.slurm for pool in config.pools_of(SlurmPool).values()]
        teams = config.team_names
        mapped = (pool.team_of(account, teams) for pool in (*pools, SlurmSettings()))
        team = next((team for team in mapped if team in teams), None)
        if team is None and len(teams) == 1:
            self._decline("account", f"all work belongs to team {next(iter(teams))}")
        else:
            self._set("team", "account", team or account)

    def _take(self, name: str, parse: Callable[[str], Value]) -> Value | None:
        """Mark an option as read and return its parsed value, or None if it is absent."""
        option = self._unread.pop(name, None)
        return None if option is None else self._parse(option, parse)

    def _parse(self, option: SbatchOption, parse: Callable[[str], Value]) -> Value:
        try:
            return parse(option.value)
        except InputError as error:
            raise self._error(option.name, str(error)) from None

    def _set(self, key: str, option: str, value: object) -> None:
        """Set a workload key, and remember the option's line for errors about that key."""
        if value is not None:
            self.keys[key] = value
            self.lines[(key,)] = self._options[option].line if option in self._options else 1

    def _remark(self, option: str, text: str) -> None:
        self.remarks.append(
            Remark(self._options[option].line if option in self._options else 1, text)
        )

    def _decline(self, option: str, why: str) -> None:
        """Warn that an option is not honoured, and say why."""
        why = why.strip()
        self._remark(option, f"--{option} is not honoured: {why}{'' if why[-1] in '.?' else '.'}")

    def _refusal(self, option: str, way_round: str) -> InputError:
        return self._error(option, f"this is not honoured. {way_round}. {NATIVE_WAY}")

    def _error(self, option: str, problem: str) -> InputError:
        return InputError(f"{self._filename}:{self._options[option].line}: --{option}: {problem}")


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
        hint = " sbatch does not expand variables here." if "$" in text else ""
        raise InputError(f"{text[:60]!r} is not a count. Write a whole number above zero.{hint}")
    return int(text)


def _inner_folder(text: str) -> str:
    if text.startswith(("/", "~")) or ".." in text.split("/"):
        raise InputError(f"it runs in a copy of this folder, so name one inside it. {NATIVE_WAY}")
    return text


def _in_blocks(text: str) -> None:
    if not text.startswith("block"):
        raise InputError(f"tasks are given to nodes only in blocks. {NATIVE_WAY}")


def _node_range(text: str) -> tuple[int, int]:
    """Return both ends of a range of nodes, such as `2-4` or `2`."""
    fewest, _, most = text.partition("-")
    return _count(fewest), _count(most or fewest)


def _typed_count(text: str) -> dict[str | None, int]:
    if not re.fullmatch(r"(?:[\w.-]+:)?\d{1,6}(?:,(?:[\w.-]+:)?\d{1,6})*", text, re.ASCII):
        raise InputError(f"{text[:60]!r} is not a number of GPUs. Write it like 2 or a100:2.")
    return gpus_by_type(",".join(f"gpu:{item}" for item in text.split(",")))


def _indexes(text: str) -> list[int]:
    """Return the task numbers in an `--array` value, each once and in order."""
    indexes: dict[int, None] = {}
    for span in text.partition("%")[0].strip("[]").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", span, re.ASCII)
        steps = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not steps:
            raise InputError(f"{span[:60]!r} is not a range. Write it like 0-9, 1,3,5 or 0-15:4.")
        if len(indexes) + len(steps) > MAX_TASKS:
            raise InputError(f"the limit is {MAX_TASKS:,} tasks. Split it.")
        indexes |= dict.fromkeys(steps)
    return list(indexes)


def _name(text: str) -> str | None:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:63] or None


def _image(text: str) -> str:
    """Return an image's usual name, given Enroot's `registry#name`."""
    return text.replace("#", "/", 1)


def _priority(nice: str) -> int:
    if not re.fullmatch(r"([-+]?[0-9]{1,6})?", nice):
        raise InputError(f"{nice[:60]!r} is not a whole number of up to six digits.")
    return -int(nice or 100)
