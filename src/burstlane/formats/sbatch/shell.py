"""Wraps a batch script so that it finds Slurm's variables, and an `srun`, on any engine.

Every node runs the script, under its own supervisor, and there `srun` starts that node's tasks.
Slurm's own srun would start them out of the supervisors' reach, and exists only on Slurm.
"""

import shlex
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from burstlane.formats.sbatch.steps import HARMLESS_OPTIONS, VALUED_OPTIONS

_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}

# This variable of a workload holds the script's arguments, quoted as for a shell.
ARGUMENTS_VARIABLE = "SBATCH_ARGUMENTS"

_REAL_ONE = """\
PATH=$(echo "$PATH" | tr : '\\n' | grep -vxF "${0%/*}" | paste -sd:) exec "${0##*/}" "$@"
"""
_SCONTROL = r"""#!/bin/sh
case "$1 $2" in "show hostname"*) echo "${3:-$SLURM_JOB_NODELIST}" | tr , '\n'; exit ;; esac
"""
# Slurm runs the script on the first node, so outside a step every node answers as that one would.
_HOSTNAME = """#!/bin/sh
if [ -z "${BURSTLANE_IN_STEP:-}" ] && [ "$BURSTLANE_NODES" -gt 1 ]; then
    echo "$BURSTLANE_FIRST_ADDRESS"; exit
fi
"""

# Only the first node's address is known on every engine, so the others get made-up names.
_VARIABLES = """\
number() { echo "$1" | cksum | cut -d' ' -f1; }
each_node() { [ "$BURSTLANE_NODES" -gt 1 ] && echo "$1(x$BURSTLANE_NODES)" || echo "$1"; }
: "${SLURM_JOB_ID:=$(number "$BURSTLANE_ID.$BURSTLANE_TASK")}"
: "${SLURM_CPUS_ON_NODE:=$(getconf _NPROCESSORS_ONLN)}"
[ -z "${SLURM_ARRAY_TASK_ID:-}" ] || export SLURM_ARRAY_JOB_ID="$(number "$BURSTLANE_ID")"
export SLURM_JOB_ID SLURM_JOBID="$SLURM_JOB_ID" SLURM_JOB_NAME="$BURSTLANE_NAME"
export SLURM_SUBMIT_DIR="$PWD" SLURM_SUBMIT_HOST="$MASTER_ADDR" SLURM_JOB_START_TIME="$(date +%s)"
export SLURM_JOB_PARTITION="${BURSTLANE_POOL:-}" SLURM_JOB_ACCOUNT="${BURSTLANE_TEAM:-}"
export SLURM_JOB_QOS=normal SLURM_CLUSTER_NAME="${SLURM_CLUSTER_NAME:-burstlane}"
export SLURM_JOB_UID="$(id -u)" SLURM_JOB_USER="$(id -un 2>/dev/null || id -u)"
export SLURM_JOB_NUM_NODES="$BURSTLANE_NODES" SLURM_NNODES="$BURSTLANE_NODES"
export BURSTLANE_FIRST_ADDRESS="$MASTER_ADDR"
others=$(seq 0 $((BURSTLANE_NODES - 1)) | sed '1d; s/^/,node-/' | tr -d '\\n')
export SLURM_JOB_NODELIST="$MASTER_ADDR$others"
export BURSTLANE_THIS_NODE="$(echo "$SLURM_JOB_NODELIST" | cut -d, -f$((NODE_RANK + 1)))"
export SLURM_NODELIST="$SLURM_JOB_NODELIST" SLURMD_NODENAME="$MASTER_ADDR"
export SLURM_NODEID="$NODE_RANK" SLURM_RESTART_COUNT="$((BURSTLANE_ATTEMPT - 1))"
export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0
export SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE="$(each_node "$SLURM_CPUS_ON_NODE")"
export SLURM_TASKS_PER_NODE="$(each_node "$tasks_per_node")"
[ -z "${CUDA_VISIBLE_DEVICES:-}" ] || export SLURM_JOB_GPUS="$CUDA_VISIBLE_DEVICES"
"""


class TaskLayout(NamedTuple):
    """This says how many tasks `srun` starts on a node, and which of its GPUs each one sees."""

    tasks_per_node: int
    # Without this, every task sees them all.
    gpus_per_task: int | None = None
    tasks_per_gpu: int = 1


def command_for(lines: list[str], layout: TaskLayout, folder: str | None) -> str:
    """Return a workload's `run`, which writes out the script and its helpers and starts it.

    It starts in `folder`, if that is given.
    """
    interpreter = ["bash"]
    if lines[0].startswith("#!"):
        interpreter = lines[0][2:].split() or interpreter
    on_path = 'export PATH="$SLURM_SUBMIT_DIR/.sbatch:$PATH"'
    is_shell = any(PurePosixPath(word).name in _SHELLS for word in interpreter)
    if is_shell and lines[0].startswith("#"):
        # A login shell sets PATH afresh, and the nodes have to draw the same port from $RANDOM.
        # In place of the first line, the others keep their numbers.
        lines = [f"{on_path}; RANDOM=$SLURM_JOB_ID", *lines[1:]]
    files = {
        "srun": _srun(),
        "scontrol": _SCONTROL + _REAL_ONE,
        "hostname": _HOSTNAME + _REAL_ONE,
        "script": "\n".join(lines),
    }
    return "\n".join(
        [
            f"tasks_per_node={layout.tasks_per_node}",
            f"{_VARIABLES}export BURSTLANE_GPUS_PER_TASK={layout.gpus_per_task or ''}",
            f"export BURSTLANE_TASKS_PER_GPU={layout.tasks_per_gpu}",
            "mkdir -p .sbatch",
            *(f"printf %s {shlex.quote(text)} >.sbatch/{name}" for name, text in files.items()),
            "chmod +x .sbatch/*",
            on_path,
            f'eval "set -- ${{{ARGUMENTS_VARIABLE}:-}}"',
            *([f"cd {shlex.quote(f'./{folder}')} || exit"] if folder else []),
            f'exec {shlex.join(interpreter)} "$SLURM_SUBMIT_DIR/.sbatch/script" "$@" </dev/null',
        ]
    )


@cache
def _srun() -> str:
    first, *lines = Path(__file__).with_name("srun.sh").read_text().splitlines()
    text = "\n".join([first, *(line.strip() for line in lines if not line.startswith("#"))])
    text = text.replace("@VALUED@", "|".join(VALUED_OPTIONS))
    return text.replace("@HARMLESS@", "|".join(HARMLESS_OPTIONS))
