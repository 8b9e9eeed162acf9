"""Converts SkyPilot's task files."""

import re
import shlex
from collections.abc import Mapping
from string import Template
from typing import Any

from burstlane.formats.importers import source as common
from burstlane.formats.importers.source import ImportedFile
from burstlane.model.errors import InputError
from burstlane.model.gpus import parse_gpus
from burstlane.model.workload.shell import PLAIN_SHELL

_VARIABLES = {
    "SKYPILOT_NODE_RANK": "$NODE_RANK",
    "SKYPILOT_NUM_NODES": "$NNODES",
    "SKYPILOT_NUM_GPUS_PER_NODE": "$PET_NPROC_PER_NODE",
    "SKYPILOT_NODE_IPS": common.ADDRESS_LINES,
    "SKYPILOT_TASK_ID": "$BURSTLANE_ID",
    "SKYPILOT_USER": "${USER:-$BURSTLANE_TEAM}",
    "SKYPILOT_SETUP_NODE_RANK": "$NODE_RANK",
    "SKYPILOT_SETUP_NODE_IPS": "$SKYPILOT_NODE_IPS",
    "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": "$SKYPILOT_NUM_GPUS_PER_NODE",
}
_NOT_AS_THERE = {
    "sky_workdir": "there is no ~/sky_workdir: the command starts in a copy of this file's folder",
    "conda activate": "nodes come with no conda. Name the environment as `environment` instead",
}
_RESOURCES_DROPPED = {
    "infra cloud region zone": common.PLACEMENT,
    "instance_type": "ask for `gpus`, `cpus` and `memory` instead",
    "max_hourly_cost": common.PRICE,
    "autostop": "the pool's `idle_timeout` returns idle nodes",
    "disk_tier network_tier labels": "these belong to the pool",
}
# A bucket that is mounted under such a name is written to, and an input would lose that.
_WRITTEN = re.compile(r"(?i)checkpoint|ckpt|output|result|artifact|\b(out|logs?|runs|saved?)\b")
_ONLY_ONCE = {"cpus memory disk_size image_id": "only GPUs may differ between alternatives"}


def convert(source: ImportedFile) -> dict[str, Any]:
    """Return the workload keys for a SkyPilot task or service."""
    if not (run := source.text("run")):
        raise source.refuse(("run",), "there is no command to import. Add `run`.")
    spec: dict[str, Any] = {"name": source.name(), "nodes": source.text("num_nodes", read=int)}
    spec |= _environment(source)
    spec |= _resources(source, spec["env"])
    if source.peek("service") is not None:
        spec |= _service(source)
        ports = [(at, source.texts(*at)) for at in (("service", "ports"), ("resources", "ports"))]
        if found := next(((at, values[0]) for at, values in ports if values), None):
            run = common.listening_on_our_port(source, *found, run)
    if re.search(r"(?m)^\s*[^\s#]", setup := source.text("setup") or ""):
        # Ours is cached for each node, and would not run again for a fresh copy of the folder.
        # Before a `||`, its own `set -e` would have no effect.
        run = f"(\n{setup.rstrip()}\n)\n(exit $?) || exit\n{run}"
        source.note(("setup",), "it runs before each attempt. `environment` or `image` is quicker")
    for words, remark in _NOT_AS_THERE.items():
        if words in run:
            source.note(("run",), remark)
    if (workdir := source.text("workdir")) not in (None, ".", "./"):
        spec["workdir"] = workdir
        if not workdir.startswith(("/", "~")):
            source.note(("workdir",), "it starts at the new file, and not where you submit")
    if "kind" not in spec:
        common.note_ports(source, "resources", "ports")
    run = _with_mounts(source, spec, run)
    source.drop_each(
        {
            "workdir": "only a folder on your machine can be sent, so clone it there",
            "volumes": f"{common.DATA}. Save checkpoints in $BURSTLANE_CHECKPOINT_DIR",
        }
    )
    if (spec["nodes"] or 1) > 1:
        common.check_use_of_addresses(source, ("run",), run, "SKYPILOT_NODE_IPS")
    variables = _VARIABLES | ({} if spec["gpus"] else {"SKYPILOT_NUM_GPUS_PER_NODE": "0"})
    run = common.with_variables(source, run, "SKYPILOT_", variables, spec["env"])
    # SkyPilot goes on after a line that fails.
    return spec | {"run": f"{PLAIN_SHELL}\n{run}"}


def _with_mounts(source: ImportedFile, spec: dict[str, Any], run: str) -> str:
    """Add `inputs` for the buckets in `file_mounts`, and return `run` with their new paths."""
    given, mounts, moved = source.peek("file_mounts"), [], dict[str, str]()
    for place, mount in given.items() if isinstance(given, dict) else ():
        at = ("file_mounts", place)
        url = mount.get("source") if isinstance(mount, dict) else mount
        is_copied = not isinstance(mount, dict) or str(mount.get("mode")).upper() == "COPY"
        if url and not is_copied and _WRITTEN.search(place):
            source.drop(at, "write in the working folder, and name the bucket in `outputs`")
        elif isinstance(url, str) and "://" in url:
            mounts.append((at, place, Template(url).safe_substitute(spec["env"])))
        elif url is None and place.startswith(("/", "~")) and "kind" not in spec and not moved:
            # A bucket with no source is one that the task fills, most often to resume from.
            source.take(*at)
            moved[place], spec["checkpoint"] = "${BURSTLANE_CHECKPOINT_DIR}", "auto"
            source.note(at, "it comes back after an interruption, and is kept with the outputs")
        else:
            source.drop(at, "put these files in the `workdir`, or in a bucket under `inputs`")
    spec["inputs"], links, fetched = common.mounts_as_inputs(source, mounts)
    places, exports = moved | fetched, ""
    # `env` expands no variable, so one that holds such a path is set in `run`.
    for name, value in list(spec["env"].items()):
        for place in sorted(places, key=len, reverse=True):
            if f"{value}/".startswith(f"{place.rstrip('/')}/"):
                rest = str(spec["env"].pop(name)).removeprefix(place.rstrip("/"))
                exports += (
                    f"export {shlex.quote(name)}={place.rstrip('/')}{rest and shlex.quote(rest)}\n"
                )
                break
    return links + common.with_mounts_moved(source, exports + run, places, ("file_mounts",))


def _resources(source: ImportedFile, env: Mapping[str, Any]) -> dict[str, Any]:
    """Return the workload keys for `resources`. Alternatives become a list of GPUs."""
    at = "resources"
    gpus, spot = _gpus(source, at), source.text(at, "use_spot", read=common.is_true)
    on_spot = set()
    for key in ("any_of", "ordered"):
        options = source.peek(at, key)
        for index in range(len(options) if isinstance(options, list) else 0):
            gpus += _gpus(source, at, key, index)
            own = source.text(at, key, index, "use_spot", read=common.is_true)
            on_spot.add(bool(spot if own is None else own))
            source.drop_each(_RESOURCES_DROPPED | _ONLY_ONCE, (at, key, index))
    if source.peek(at, "ordered"):
        source.note((at, "ordered"), "the order is not kept: the least expected cost wins")
    source.drop_each(_RESOURCES_DROPPED, (at,))
    on_spot = on_spot or {bool(spot)}
    if any(on_spot):
        source.note((at, "use_spot"), "add `checkpoint: auto` if the job can resume")
    return {
        "gpus": list(dict.fromkeys(gpus)),
        "cpus": source.text(at, "cpus", read=lambda value: f"{float(common.least(value)):g}"),
        "memory": source.text(at, "memory", read=common.least_gib),
        "disk": source.text(at, "disk_size", read=common.least_gib),
        "image": source.text(at, "image_id", read=lambda value: _image(value, env)),
        "market": "spot" if all(on_spot) else "auto" if any(on_spot) else "on-demand",
        "retries": source.text(at, "job_recovery", "max_restarts_on_errors", read=int),
    }


def _gpus(source: ImportedFile, *below: str | int) -> list[str]:
    """Return the choices of GPU that `accelerators` lists under the given keys."""
    path = (*below, "accelerators")
    given = source.peek(*path)
    if isinstance(given, dict):  # It is either {H100: 8} or the set {H100:8, A100:8}.
        names = [f"{name}:{count}" if count else name for name, count in source.take(*path).items()]
    else:
        names = source.texts(*path)
    common.refuse_other_devices(source, path, names)
    if any(re.match(r"(?i)([a-z]+:)?[\d.]+[GM]B\+?(:|$)", name) for name in names):
        raise source.refuse(path, "name a model here, and set `gpu_memory` after importing.")
    try:
        return [str(parse_gpus(name)) for name in names]
    except InputError as error:
        raise source.refuse(path, str(error)) from None


def _image(value: str, env: Mapping[str, Any]) -> str:
    if not value.startswith("docker:"):
        raise InputError("a machine image belongs to the pool, as its `image`")
    image = Template(value.removeprefix("docker:")).safe_substitute(env)
    if "$" in image:
        raise InputError("it has a variable with no value. Add `image` yourself")
    return image


def _environment(source: ImportedFile) -> dict[str, Any]:
    given = source.take("envs") if isinstance(source.peek("envs"), dict) else {}
    if isinstance(source.peek("secrets"), dict):
        secrets = list(source.take("secrets"))
    else:
        secrets = [secret.removeprefix("secrets:") for secret in source.texts("secrets")]
    return common.environment(source, "envs", given, secrets, source.peek("service") is not None)


def _service(source: ImportedFile) -> dict[str, Any]:
    """Return the workload keys for the `service` section."""
    probe, policy = ("service", "readiness_probe"), ("service", "replica_policy")
    fixed = source.text("service", "replicas", read=int)
    low = source.text(*policy, "min_replicas", read=int)
    low = next(count for count in (low, fixed, 1) if count is not None)
    source.drop((*policy, "target_qps_per_replica"), "scaling follows the `slo` that you set")
    if source.peek(*probe, "post_data") is not None:
        source.drop(probe, "`health` is asked with GET. Give it a path such as /health")
        health = None
    else:
        health = source.text(*probe) or source.text(*probe, "path")
        source.drop((*probe, "initial_delay_seconds"), "`start_timeout` allows 30m unless set")
    source.note(("service",), "callers need a token, unless you add `public: true`")
    return {
        "kind": "service",
        "health": health,
        "replicas": {"min": low, "max": source.text(*policy, "max_replicas", read=int) or low},
    }
