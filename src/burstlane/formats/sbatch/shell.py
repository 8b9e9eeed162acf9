"""Wraps a batch script so that it finds Slurm's variables, and an `srun`, on any engine.

Every node runs the script, under its own supervisor, and there `srun` starts that node's tasks.
Slurm's own srun would start them out of the supervisors' reach, and exists only on Slurm.
"""

import re
import shlex
from pathlib import PurePosixPath

_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}

_SRUN = r"""#!/bin/sh
nodes=$SLURM_JOB_NUM_NODES tasks= each= where=
while [ $# -gt 0 ]; do
    case $1 in
        --) shift; break ;;
        --*=*) option=${1%%=*} value=${1#*=} ;;
        -[AcCDeGiJmnNopqrtwx] | --nodes | --ntasks | --ntasks-per-* | --cpus-per-* | --gres | \
        --gpus | --gpus-per-* | --mem | --mem-per-* | --*-bind | --mpi | --output | --error | \
        --nodelist | --job-name | --export | --time | --distribution | --hint | --chdir | \
        --partition | --account | --wait)
            option=$1 value=$2; shift ;;
        -[nNw]?*) value=${1#-?} option=${1%"$value"} ;;
        -*) option=$1 ;;
        *) break ;;
    esac
    shift
    case $option in
        -n | --ntasks) tasks=$value ;;
        -N | --nodes) nodes=${value%-*} ;;
        --ntasks-per-node) each=$value ;;
        -w | --nodelist) where=$value ;;
        --container*) echo "srun: move $option to an #SBATCH line." >&2; exit 2 ;;
    esac
done
# The usual way to ask for the first node's address.
if [ -n "$where" ] && [ "$1" = hostname ]; then echo "$MASTER_ADDR"; exit; fi
: "${tasks:=$((nodes * ${each:-$BURSTLANE_TASKS_PER_NODE}))}"
[ "$tasks" -ge "$nodes" ] || nodes=$tasks
[ "$SLURM_NODEID" -lt "$nodes" ] || exit 0
each=$((tasks / nodes)) extra=$((tasks % nodes))
first=$((SLURM_NODEID * each + (SLURM_NODEID < extra ? SLURM_NODEID : extra)))
each=$((each + (SLURM_NODEID < extra)))
export SLURM_NTASKS=$tasks SLURM_NPROCS=$tasks SLURM_LOCALID=0 SLURM_PROCID=$first
[ "$tasks" -gt "$nodes" ] || exec "$@"
pids= code=0
while [ "$SLURM_LOCALID" -lt "$each" ]; do
    RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$tasks LOCAL_WORLD_SIZE=$each "$@" &
    pids="$pids $!" SLURM_LOCALID=$((SLURM_LOCALID + 1)) SLURM_PROCID=$((SLURM_PROCID + 1))
done
for pid in $pids; do
    wait "$pid"
    last=$?
    [ "$last" -le "$code" ] || code=$last
done
exit "$code"
"""

_SCONTROL = r"""#!/bin/sh
case "$1 $2" in "show hostname"*) echo "$MASTER_ADDR"; exit ;; esac
PATH=$(echo "$PATH" | tr : '\n' | grep -vxF "${0%/*}" | paste -sd:) exec scontrol "$@"
"""

_VARIABLES = """\
: "${SLURM_JOB_ID:=$(echo "$BURSTLANE_ID.$BURSTLANE_TASK" | cksum | cut -d' ' -f1)}"
export SLURM_JOB_ID SLURM_JOBID="$SLURM_JOB_ID"
export SLURM_JOB_NAME="$BURSTLANE_NAME" SLURM_SUBMIT_DIR="$PWD"
export SLURM_JOB_NUM_NODES="$BURSTLANE_NODES" SLURM_NNODES="$BURSTLANE_NODES"
export SLURM_JOB_NODELIST="$MASTER_ADDR" SLURM_NODELIST="$MASTER_ADDR"
export SLURM_NODEID="$NODE_RANK" SLURM_RESTART_COUNT="$((BURSTLANE_ATTEMPT - 1))"
"""


def command_for(lines: list[str], tasks_per_node: int) -> str:
    """Return a workload's `run`, which writes out the script and its helpers and starts it."""
    interpreter = ["bash"]
    if lines[0].startswith("#!"):
        interpreter = lines[0][2:].split() or interpreter
    helpers = {"srun": _SRUN, "scontrol": _SCONTROL}
    text = "\n".join(lines)
    files = {name: helper for name, helper in helpers.items() if re.search(rf"\b{name}\b", text)}
    on_path = 'export PATH="$PWD/.sbatch:$PATH"'
    is_shell = any(PurePosixPath(word).name in _SHELLS for word in interpreter)
    if is_shell and lines[0].startswith("#"):
        # A login shell sets PATH afresh. In place of the first line, the others keep their numbers.
        text = "\n".join([on_path.replace("$PWD", "$SLURM_SUBMIT_DIR"), *lines[1:]])
    files["script"] = text
    return "\n".join(
        [
            f"{_VARIABLES}export BURSTLANE_TASKS_PER_NODE={tasks_per_node}",
            "mkdir -p .sbatch",
            *(
                f"printf %s {shlex.quote(content)} >.sbatch/{name}"
                for name, content in files.items()
            ),
            "chmod +x .sbatch/*",
            on_path,
            f'exec {shlex.join(interpreter)} "$PWD/.sbatch/script"',
        ]
    )
