"""This module writes a rented node's own slurm.conf and cgroup.conf.

Home's files name home's scripts, folders, plug-ins and devices, and may have keys that the node's
release does not know. So the node gets only the keys on which it has to agree with the controller,
and those that decide how a job behaves.
"""

import re
from collections.abc import Sequence

from burstlane.engines.slurm.joining.cluster import ClusterConfig, SlurmController
from burstlane.model.config.pools import BurstPool
from burstlane.model.config.slurm import SlurmSettings

# Debian and Ubuntu let nothing be run from /run, and both the Prolog and batch scripts lie here.
FOLDER = "/var/spool/burstlane-slurm"
MUNGE_SOCKET = "/run/burstlane-munge/socket"
# A package makes a user `slurm` with a uid of its own choosing, so the cluster's gets this name.
SLURM_USER = "burstlane-slurm"

_AS_AT_HOME = """
    ClusterName AuthType CredType SlurmdPort SelectType GresTypes MaxNodeCount TreeWidth
    SlurmdTimeout MessageTimeout TCPTimeout BatchStartTimeout KillWait UnkillableStepTimeout
    ProctrackType TaskPlugin JobAcctGatherType JobAcctGatherFrequency LaunchParameters MpiDefault
    PropagateResourceLimits PropagateResourceLimitsExcept JobFileAppend KillOnBadExit WaitTime TmpFS
"""
# Of these lists only the items are kept that every release knows, since others would be fatal.
_ITEMS_AS_AT_HOME = {
    "PrologFlags": "Alloc|Contain|NoHold|Serial",
    "SelectTypeParameters": r"CR_\w+",
    "SlurmdParameters": "config_overrides",
}
# These run as the job's user and often set its variables, so they are kept if the node sees them.
TASK_HOOKS = ("TaskProlog", "TaskEpilog", "SrunProlog", "SrunEpilog")
_CGROUP_KEYS = """
    ConstrainCores ConstrainDevices ConstrainRAMSpace ConstrainSwapSpace AllowedRAMSpace
    AllowedSwapSpace
"""


def slurm_conf(
    cluster: ClusterConfig,
    controllers: Sequence[SlurmController],
    settings: SlurmSettings,
    pool: BurstPool,
) -> str:
    """Return the node's slurm.conf."""
    keys = {key: cluster.get(key) for key in _AS_AT_HOME.split()}
    for key, known in _ITEMS_AS_AT_HOME.items():
        items = cluster.items_of(key)
        keys[key] = ",".join(item for item in items if re.fullmatch(known, item, re.IGNORECASE))
    keys |= {key: path for key in TASK_HOOKS if (path := cluster.get(key)) and pool.sees(path)}
    if cluster.get("SrunPortRange") != "0-0":
        keys["SrunPortRange"] = cluster.get("SrunPortRange")
    if cluster.get("HashPlugin") != "hash/k12":
        keys["HashPlugin"] = cluster.get("HashPlugin")
    communication, auth = cluster.items_of("CommunicationParameters"), cluster.items_of("AuthInfo")
    if pool.is_real_cloud:
        # A cloud's name for the machine may lead to loopback, where slurmd would then listen.
        communication = [item for item in communication if item.lower() != "noinaddrany"]
    if pool.is_real_cloud and settings.munge_key:
        auth = [item for item in auth if not item.startswith(("socket=", "/"))]
        auth.append(f"socket={MUNGE_SOCKET}")
    keys |= {
        "CommunicationParameters": ",".join(communication),
        "AuthInfo": ",".join(auth),
        "SlurmUser": SLURM_USER if cluster.slurm_user[1] else "root",
        "SlurmctldPort": str(controllers[0].port),
        "SlurmdSpoolDir": f"{FOLDER}/spool",
        "SlurmdPidFile": f"{FOLDER}/slurmd.pid",
        "SlurmdLogFile": f"{FOLDER}/slurmd.log",
    }
    lines = {key.lower(): f"{key}={value}" for key, value in keys.items() if value}
    lines |= {key.lower(): f"{key}={value}" for key, value in settings.rented.conf.items()}
    lines["prolog"] = f"Prolog={FOLDER}/prolog"  # It runs the operator's own in turn.
    hosts = [
        f"SlurmctldHost={name}({address})" if address else f"SlurmctldHost={name}"
        for name, address, _ in controllers
    ]
    return "".join(f"{line}\n" for line in (*hosts, *lines.values()))


def cgroup_conf(cluster: ClusterConfig) -> str:
    """Return the node's cgroup.conf, which holds jobs to the same limits as at home."""
    keys = {key: cluster.get(key).removesuffix("%") for key in _CGROUP_KEYS.split()}
    if cluster.get("CgroupPlugin") == "disabled":
        keys["CgroupPlugin"] = "disabled"
    return "".join(f"{key}={value}\n" for key, value in keys.items() if value)


def own_value(settings: SlurmSettings, key: str) -> str:
    """Return what `slurm.rented.conf` gives for a key, whose case Slurm ignores."""
    given = settings.rented.conf.items()
    return next((value for name, value in given if name.lower() == key.lower()), "")
