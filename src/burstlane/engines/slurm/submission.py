"""This module submits an attempt with one `sbatch`, as the user who submitted its workload."""

import math
import pwd
import re

from burstlane.engines.engine import WIND_DOWN_S, Order, OrderRefusedError
from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.jobs import Mark
from burstlane.engines.slurm.listing import SlurmListing
from burstlane.engines.slurm.scripts import USABLE_MEMORY, batch_script, whole_cpus
from burstlane.formats.sbatch.slurm_syntax import MIB
from burstlane.model.config.slurm import SlurmSettings

# A workload's `timeout` starts with its command; Slurm's limit starts before code and data arrive.
_STAGING_S = 600

_REJECTED = "Batch job submission failed"
# These rejections say nothing about the job itself, or will pass with time.
_TRANSIENT = re.compile(
    r"unable to contact|timed out|zero bytes|temporar|authenticat|credential|connect|standby"
    r"|communicat|i/o error|submitjob|submissions? (?:is |are )?(?:currently )?disabled"
    r"|partition not available|invalid node name|unexpected message",
    re.IGNORECASE,
)


def unix_user(name: str | None, settings: SlurmSettings) -> pwd.struct_passwd:
    """Return the user that an attempt runs as, which is never root under any name."""
    name = settings.runs_as(name)
    if name is None:
        raise OrderRefusedError(
            "Work on Slurm runs as its submitter, and never as root. Submit it as an ordinary "
            "user on one of the cluster's hosts, or name a user in the pool's `slurm.user`."
        )
    try:
        user = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise OrderRefusedError(
            f"The cluster has no Unix user {name[:60]!r}. Submit it from an account that it has."
        ) from None
    if user.pw_uid == 0:
        raise OrderRefusedError(f"{name!r} is root by another name. Submit it as an ordinary user.")
    return user


def submit(commands: SlurmCommands, listing: SlurmListing, order: Order) -> str:
    """Submit the order and return the job's id. Raises OrderRefusedError if no retry can help."""
    scope, run = listing.scope, order.run
    user = unix_user(order.user, scope.settings)
    mark = Mark(scope.installation, scope.pool, run.key)
    suitable = set(order.among or listing.home_nodes)
    exclude = [] if run.nodes else [name for name in listing.home_nodes if name not in suitable]
    options = {
        "job-name": order.name,
        "comment": str(mark),
        "account": None if order.is_probe else scope.settings.account_of(run.team),
        "qos": None if order.is_probe else scope.settings.qos_of(run.team),
        "nodes": run.size,
        "ntasks-per-node": 1,
        "cpus-per-task": whole_cpus(order.needs),
        **_placement(listing, order, suitable),
        "export": "ALL",
        "chdir": "/",
        "output": "/dev/null",
    }
    words = [f"--{name}={value}" for name, value in options.items() if value]
    script = batch_script(order, mark, scope.settings, exclude)
    try:
        answer = commands.run_as(user, ["sbatch", "--parsable", "--no-requeue", *words], script)
    except SlurmError as error:
        if _REJECTED in str(error) and not _TRANSIENT.search(str(error)):
            said = str(error).removeprefix("sbatch: ").replace(f"{_REJECTED}: ", "")
            asked = " ".join(
                word for word in words if word.startswith(("--acc", "--qos", "--part"))
            )
            raise OrderRefusedError(
                f"Slurm refused {user.pw_name}'s job ({asked}): {said}"
            ) from None
        raise
    if found := re.search(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE):
        return found[1]
    raise SlurmError(f"sbatch gave no job id, but {answer[-200:]!r}.")


def _placement(
    listing: SlurmListing, order: Order, suitable: set[str]
) -> dict[str, str | int | None]:
    """Return the sbatch options for the order's partition, nodes, GPUs, memory and time limit."""
    settings, needs, pinned = listing.scope.settings, order.needs, order.run.nodes
    nodes = [listing.nodes[name] for name in pinned or suitable if name in listing.nodes]
    # On a rented node, memory was shared out from the offer's figure, which Slurm does not have.
    memory = needs.memory * (USABLE_MEMORY if pinned else 1)
    used = {name for node in nodes for name in node.partitions} & listing.home_partitions
    partitions = [settings.burst_partition] if pinned else sorted(used or listing.home_partitions)
    types = {node.gpu_type for node in nodes}
    kind = types.pop() if len(types) == 1 else None
    limit_s = settings.time_limit
    if order.timeout_s is not None:
        limit_s = _STAGING_S + order.timeout_s + order.grace_s + WIND_DOWN_S
    if limit_s is not None:
        most_s = max(listing.partitions[name].max_time_s or math.inf for name in partitions)
        limit_s = min(limit_s, most_s)
    return {
        "partition": ",".join(partitions),
        "nodelist": ",".join(pinned),
        "gres": needs.gpus and ":".join(filter(None, ("gpu", kind, str(needs.gpus)))),
        "mem": needs.memory and f"{max(int(memory) // MIB, 1)}M",
        "time": math.ceil((limit_s or 0) / 60),
    }
