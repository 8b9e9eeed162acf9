"""This module writes the shell scripts that Slurm's nodes run for an attempt."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from burstlane.engines.engine import Order, OrderRefusedError
from burstlane.engines.slurm.jobs import Mark
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.fleet import Shape

# Slurm can only signal all of a step's processes. This is a signal that programs ignore, and that
# the supervisor takes for SIGTERM and passes on in good order.
STOP_SIGNAL = "URG"

# The system keeps part of what a cloud advertises, and Slurm refuses a node that claims too much.
USABLE_MEMORY = 0.9

# A rented machine's boot script installs this, since its image need not have burstlane. It is
# named only for rented nodes, whose names nothing at home can look up.
_BROUGHT_PYTHON = "/opt/burstlane/python"

# Where home's folder is not mounted, the node's Prolog has made one, perhaps in another place.
_HOME_ON_A_RENTED_NODE = '[ -d "$HOME" ] || HOME=$(getent passwd "$UID" | cut -d: -f6)'

# Each node runs this. Lightning and others behave differently under Slurm's task variables, so
# those go: a workload does the same on every engine. There may be no folder that the server reads
# too, so a supervisor that fails leaves its last line in the job's comment.
_MEMBER = """\
trap : TERM
rank=${SLURM_NODEID:-0}
export BURSTLANE_NODE=$SLURMD_NODENAME
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ] || [ -n "$4" ] || [ -n "$5" ]; then
    [[ $(scontrol --all show node "$BURSTLANE_NODE") =~ NodeAddr=([^ ]+) ]] &&
        export BURSTLANE_ADDRESS=${BASH_REMATCH[1]}
fi
for name in ${!SLURM_@}; do
    case $name in SLURM_CONF* | SLURM_JOB_ID | SLURM_CLUSTER_NAME) ;; *) unset "$name" ;; esac
done
python=$1
[ -x "$4" ] && python=$4
said=$("$python" -P -m burstlane.supervisor member - "$rank" 2>&1)
code=$?
if [ "$code" -eq 137 ]; then
    scancel --signal="$3" "$SLURM_JOB_ID"
elif [ "$code" -ne 0 ] && [ -n "$said" ]; then
    said=${said##*$'\\n'}
    scontrol update JobId="$SLURM_JOB_ID" Comment="$2 ${said:0:300}"
fi
exit "$code"
"""

# A container ends with its first process, and SIGTERM ends a shell at once, while the program under
# it is still saving. So after a SIGTERM this waits until nothing holds the pipe on descriptor 9.
_OUTLIVE = """\
trap : TERM
exec 3>&1
{ trap : TERM; "$@" 9>&1 >&3; echo $?; } | {
    trap told=yes TERM
    read -r code || read -r code
    trap '' TERM
    [ -z "$told" ] || read -r rest
    exit "${code:-137}"
}
"""
_FIRST_PROCESS = ("/bin/sh", "-c", _OUTLIVE, "burstlane")


def whole_cpus(shape: Shape) -> int:
    """Return the CPUs rounded down, so that the shares of a node's GPUs fit on it together."""
    return max(shape.millicpus // 1000, 1)


def batch_script(order: Order, mark: Mark, settings: SlurmSettings, exclude: Sequence[str]) -> str:
    """Return the script that starts a supervisor on each of the job's nodes.

    It holds no secret, as Slurm may keep scripts in its accounts. The supervisor fetches them.
    """
    python = settings.python or sys.executable
    programs = filter(None, (python, shutil.which("srun"), shutil.which("apptainer")))
    folders = ":".join(dict.fromkeys(str(Path(program).parent) for program in programs))
    command = ["/bin/bash", "-c", _MEMBER, "burstlane", python, str(mark), STOP_SIGNAL]
    command.append(_BROUGHT_PYTHON if order.run.nodes else "")
    command.append("serves" if any("serving" in member for member in order.members) else "")
    if order.run.size > 1:
        # A member that fails must not cost the others their grace period.
        step = ["--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--export=ALL"]
        command = ["srun", *step, f"--cpus-per-task={whole_cpus(order.needs)}", *command]
    lines = [
        "#!/bin/bash -l",
        # On a large cluster this list is too long for a command line.
        f"#SBATCH --exclude={','.join(exclude)}" if exclude else "",
        f'export PATH="$PATH":{shlex.quote(folders)}',
        _HOME_ON_A_RENTED_NODE if order.run.nodes else "",
        f"export BURSTLANE_SCRATCH={shlex.quote(settings.scratch)}" if settings.scratch else "",
        "" if order.needs.gpus else "export CUDA_VISIBLE_DEVICES=",
        f"exec {shlex.join(command)} <<'PAYLOAD'",
        order.payload(container_prefix(order, settings), with_secrets=False),
        "PAYLOAD\n",
    ]
    return "\n".join(filter(None, lines))


def container_prefix(order: Order, settings: SlurmSettings) -> list[str]:
    """Return the words that run a command in the order's image, with Pyxis or Apptainer."""
    if order.image is None:
        return []
    binds = ["{scratch}:{scratch}", "{cache}:{cache}"]
    for path, writable in order.mounts:
        if "," in path or ":" in path:
            raise OrderRefusedError(f"{path} can't be mounted in a container. Drop its `,` or `:`.")
        binds.append(f"{path}:{path}" + ("" if writable else ":ro"))
    image, gpus = order.image, order.needs.gpus
    if settings.container == "pyxis":
        return [
            *("/bin/sh", "-c", 'exec srun -w "$BURSTLANE_NODE" --container-workdir="$PWD" "$@"'),
            *("srun", "--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--export=ALL"),
            f"--cpus-per-task={whole_cpus(order.needs)}",
            f"--container-image={_for_enroot(image)}",
            f"--container-mounts={','.join(binds)}",
            *_FIRST_PROCESS,
        ]
    is_named_in_full = "://" in image or image.startswith(("/", "./")) or image.endswith(".sif")
    return [
        *("env", "APPTAINER_CACHEDIR={cache}/apptainer", "apptainer", "--silent", "exec"),
        *(["--nv"] if gpus else []),
        *("--no-eval", "--bind", ",".join(binds), "--"),
        image if is_named_in_full else f"docker://{image}",
        *_FIRST_PROCESS,
    ]


def _for_enroot(image: str) -> str:
    """Return the image's name as Enroot wants it, with a `#` after the registry."""
    image = image.removeprefix("docker://")
    registry, slash, rest = image.partition("/")
    is_registry = slash and "#" not in image and registry.strip(".") and set(registry) & set(".:")
    return f"{registry}#{rest}" if is_registry else image
