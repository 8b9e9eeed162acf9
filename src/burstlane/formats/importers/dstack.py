"""Converts dstack's task and service files."""

import re
import shlex
from typing import Any

from burstlane.formats.importers import source as common
from burstlane.formats.importers.source import ImportedFile
from burstlane.model.errors import InputError
from burstlane.model.gpus import parse_gpus
from burstlane.model.units import format_duration, parse_duration
from burstlane.model.workload.shell import PLAIN_SHELL

_VARIABLES = {
    "DSTACK_NODE_RANK": "$NODE_RANK",
    "DSTACK_NODES_NUM": "$NNODES",
    "DSTACK_GPUS_PER_NODE": "$PET_NPROC_PER_NODE",
    "DSTACK_GPUS_NUM": "$((NNODES * PET_NPROC_PER_NODE))",
    "DSTACK_MASTER_NODE_IP": "$MASTER_ADDR",
    "DSTACK_NODES_IPS": common.ADDRESS_LINES,
    "DSTACK_WORKING_DIR": "$PWD",
    "DSTACK_REPO_DIR": "$PWD",
    "DSTACK_RUN_NAME": "$BURSTLANE_NAME",
    "DSTACK_RUN_ID": "$BURSTLANE_ID",
}
_DROPPED = {
    "backends regions availability_zones fleets": common.PLACEMENT,
    "instance_types": "ask for `gpus`, `cpus` and `memory` instead",
    "max_price": common.PRICE,
    "volumes": common.DATA,
    "files repos working_dir": "a workload runs in a copy of its file's folder, or of `workdir`",
    "schedule": "a job has one `cron`. Submit a copy of the file for each",
    "python nvcc": "name an `image` or an `environment` that has it",
    "idle_duration": "the pool's `idle_timeout` returns idle nodes",
    "retry": "waiting and interruptions need no setting; `retries` counts the job's own failures",
    "stop_criteria": "a job ends when all its nodes have, so none may sleep for ever",
    "scaling": "scaling follows the `slo` that you set",
}
_SECRET = re.compile(r"\$\{\{\s*secrets\.(\w+)\s*\}\}")
_EXPRESSION = re.compile(r"\$\{\{[\w. ]*\}\}")
_COUNT = re.compile(r"\d*(\.\.\d*)?")


def convert(source: ImportedFile) -> dict[str, Any]:
    """Return the workload keys for a dstack task or service."""
    kind = source.text("type")
    if kind not in ("task", "service"):
        raise source.refuse(("type",), "only a `task` or a `service` can be imported.")
    for key in ("replicas", "groups"):
        if isinstance(source.peek(key), list):
            problem = "a workload has one command. Import each group as a file of its own."
            raise source.refuse((key,), problem)
    commands = source.texts("commands")
    if entrypoint := source.text("entrypoint"):
        commands = [" ".join([entrypoint, *map(shlex.quote, commands)])]
    if not commands:
        raise source.refuse(
            ("commands",), "an image's own command is not run here. Add `commands`."
        )
    run = "".join(f"{command.rstrip()}\n" for command in commands)
    spec: dict[str, Any] = {
        "name": source.name(),
        "image": source.text("image"),
        "nodes": source.text("nodes", read=int),
        "market": source.text("spot_policy") or "on-demand",
        "timeout": source.text("max_duration", read=_duration),
        "grace": source.text("stop_duration", read=_duration),
        "priority": source.text("priority", read=int),
        "cpus": source.text("resources", "cpu", read=_cpus),
        "memory": source.text("resources", "memory", read=common.least_gib),
        "disk": source.text("resources", "disk", read=common.least_gib)
        or source.text("resources", "disk", "size", read=common.least_gib),
        **_gpus(source),
        **_environment(source, run),
    }
    run = spec["run"]
    if spec["market"] != "on-demand":
        source.note(("spot_policy",), "add `checkpoint: auto` if the job can resume")
    if kind == "service":
        spec |= _service(source)
        if port := source.text("port"):
            run = common.listening_on_our_port(source, ("port",), port.rpartition(":")[2], run)
    else:
        common.note_ports(source, "ports")
        spec |= _schedule(source)
    if not spec["image"] and (python := source.text("python")):
        # dstack's Python has pip, which most of its files call.
        spec |= {"python": python, "requirements": ["pip"]}
    spec["paths"] = _paths(source)
    source.drop_each(_DROPPED)
    if (spec["nodes"] or 1) > 1:
        common.check_use_of_addresses(source, ("commands",), run, "DSTACK_NODES_IPS")
    no_gpus = {"DSTACK_GPUS_PER_NODE": "0", "DSTACK_GPUS_NUM": "0"}
    variables = _VARIABLES | ({} if spec.get("gpus") else no_gpus)
    run = common.with_variables(source, run, "DSTACK_", variables, spec["env"])
    # dstack stops at a command that fails, but a pipeline fails only with its last part.
    return spec | {"run": f"{'set +o pipefail' if len(commands) > 1 else PLAIN_SHELL}\n{run}"}


def _schedule(source: ImportedFile) -> dict[str, Any]:
    at = ("schedule", "cron")
    given = source.peek(*at)
    if given is None or (isinstance(given, list) and len(given) != 1):
        return {}
    crons = source.texts(*at)
    source.take("schedule")
    source.note(at, "dstack reads it in UTC, and burstlane in the config's `time_zone`")
    if any(re.search(r"(?<!/)\d", cron.split()[-1]) for cron in crons if cron.split()):
        source.note(at, "here 0 is Sunday and 1 is Monday. To be sure, write the days' names")
    return {"cron": crons[0]} if crons else {}


def _paths(source: ImportedFile) -> list[str]:
    """Return the machine's own folders that `volumes` mounts at the same path."""
    given, paths = source.peek("volumes"), []
    for index, volume in enumerate(given if isinstance(given, list) else ()):
        if isinstance(volume, dict):
            outside, inside = volume.get("instance_path"), volume.get("path")
        else:
            outside, _, inside = str(volume).partition(":")
        if isinstance(outside, str) and outside.startswith("/") and outside == inside:
            source.take("volumes", index)
            paths.append(outside)
    if paths:
        for index in range(len(given)):
            source.drop(("volumes", index), common.DATA)
        source.take("volumes")
    return paths


def _cpus(value: str) -> int:
    return int(common.least(value.removeprefix("x86:")))


def _duration(value: str) -> str | None:
    return None if value.lower() in ("off", "false") else format_duration(parse_duration(value))


def _gpus(source: ImportedFile) -> dict[str, Any]:
    """Return `gpus` and `gpu_memory` from `A100,H100:40GB..:2`, in any order or as a mapping."""
    at = ("resources", "gpu")
    if source.peek(*at) is None:
        return {}
    if isinstance(source.peek(*at), dict):
        memory = source.text(*at, "memory", read=common.least_gib)
        count, vendor = source.text(*at, "count"), source.text(*at, "vendor")
        parts = [vendor, ",".join(source.texts(*at, "name")), memory, count]
    else:
        parts = (source.text(*at) or "").split(":")
    words = [word.strip() for part in parts if part for word in part.split(",")]
    common.refuse_other_devices(source, at, words)
    names, count, memory, open_ended = [""], "1", None, False
    try:
        for part in (piece.strip() for piece in parts if piece):
            if _COUNT.fullmatch(part):
                count, open_ended = part.partition("..")[0] or "1", ".." in part
            elif re.fullmatch(r"(?i)[\d.]*([GMT]i?B)?[\d.]*([GMT]i?B)?", part):
                memory = common.least_gib(part)
            elif part.lower() == "amd":
                source.note(at, "not carried over: a maker. Name the model, such as MI300X")
            elif part.lower() != "nvidia":
                names = part.split(",")
        if count == "0" and open_ended and (memory or names != [""]):
            count = "1"
        gpus = [str(parse_gpus(f"{name}:{count}")) for name in names]
    except InputError as error:
        raise source.refuse(at, str(error)) from None
    return {"gpus": gpus, "gpu_memory": memory} if int(count) else {}


def _environment(source: ImportedFile, run: str) -> dict[str, Any]:
    """Return `env`, `secrets` and `run`, with each secret made a variable of its own name.

    dstack writes its secrets into the text instead.
    """
    if isinstance(source.peek("env"), dict):
        given = dict(source.take("env"))
    else:
        pairs = (entry.partition("=") for entry in source.texts("env"))
        given = {name: value if equals else None for name, equals, value in pairs}
    exports, secrets = "", _SECRET.findall(run)
    for name, value in list(given.items()):
        parts = _SECRET.split(str(value))  # Text and secrets' names, in turn.
        if len(parts) > 1:
            secrets += parts[1::2]
            del given[name]
            if parts != ["", name, ""]:
                parts[0::2] = [text and shlex.quote(text) for text in parts[0::2]]
                parts[1::2] = [f'"${secret}"' for secret in parts[1::2]]
                exports += f"export {shlex.quote(name)}={''.join(parts)}\n"
    for unknown in dict.fromkeys(_EXPRESSION.findall(run := _SECRET.sub(r"${\1}", run))):
        source.note(("commands",), f"not carried over: {unknown}. Write its value in")
    found = common.environment(source, "env", given, secrets, source.peek("type") == "service")
    return found | {"run": exports + _EXPRESSION.sub("", run)}


def _service(source: ImportedFile) -> dict[str, Any]:
    source.take("probes", 0, "type")
    return {
        "kind": "service",
        "health": source.text("probes", 0, "url"),
        "public": source.text("auth", read=lambda value: not common.is_true(value)) or None,
        "replicas": source.text("replicas", read=_replicas),
    }


def _replicas(value: str) -> dict[str, int]:
    low, _, high = value.partition("..")
    return {"min": int(low or 0), "max": int(high or low)}
