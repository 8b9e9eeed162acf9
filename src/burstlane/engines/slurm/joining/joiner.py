"""This module writes the script with which a rented machine becomes a Slurm node."""

import base64
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from burstlane.engines.slurm.accounts import read_accounts
from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.isolation import prolog_script
from burstlane.engines.slurm.joining import node_config
from burstlane.engines.slurm.joining.checks import JoinChecks
from burstlane.engines.slurm.joining.cluster import ClusterConfig, read_cluster_config
from burstlane.engines.slurm.joining.munge_key import read_key
from burstlane.engines.slurm.joining.releases import accepted_by
from burstlane.engines.slurm.joining.users import user_table
from burstlane.engines.slurm.labels import GpuNames, NodeLabels
from burstlane.engines.slurm.listing import SlurmScope
from burstlane.engines.slurm.nodes import JOINING, RESTING, list_nodes
from burstlane.engines.slurm.scripts import USABLE_MEMORY, whole_cpus
from burstlane.formats.sbatch.slurm_syntax import MIB
from burstlane.model.api.doctor import CheckView
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer, Shape

# A job's `module` function calls the program that home's system has, so the node needs it too.
_MODULE_SYSTEMS = {
    "/usr/share/lmod": "lmod",
    "/usr/share/modules": "environment-modules",
    "/usr/share/Modules": "environment-modules",
}
# Unless `cred_expire` says otherwise, a requeued job may not start again for this long.
_REQUEUE_DELAY_S = 120


class _Home(NamedTuple):
    """This is what a node's script takes from the cluster."""

    cluster: ClusterConfig
    gpu_names: GpuNames
    users: str


class Joiner:
    """A joiner checks that a machine would join, and writes its script. Any thread may call it."""

    def __init__(
        self, commands: SlurmCommands, scope: SlurmScope, config: Config, *, rests: bool = False
    ) -> None:
        """With `rests`, a node that is left open drains itself."""
        self._commands, self._scope, self._config = commands, scope, config
        self._settings, self._rests = scope.settings, rests
        # A machine that is being paid for need not fail because the controller missed one call.
        self._last_home: _Home | None = None

    def check(self, offer: Offer) -> list[CheckView]:
        """Return the findings about a machine of this offer. Raises SlurmError if Slurm is away."""
        cluster = read_cluster_config(self._commands)
        return [*JoinChecks(self._commands, cluster, self._config, self._settings, offer).run()]

    def script(self, node: str, offer: Offer) -> str:
        """Return a script that starts slurmd, and registers the node as drained.

        A real cloud's machine gets its script when it enrols, so that script may hold the cluster's
        key.
        """
        settings, pool, shape = self._settings, self._config.burst_pool(offer.pool), offer.shape
        cluster, gpu_names, users = self._look_again()
        bare, labels = pool.is_real_cloud, gpu_names.labels_for(shape)
        controllers = cluster.controllers(settings.controller)
        key = read_key(settings.munge_key) if bare and settings.munge_key else b""
        networks, is_amd = settings.isolated_networks, (shape.gpu_model or "").startswith("MI")
        prologs = [f"{node_config.FOLDER}/isolate"] if networks else []
        prologs.append(node_config.own_value(settings, "Prolog"))
        open_folders = (settings.scratch, pool.cache, cluster.get("TmpFS"))
        variables = {
            "NODE": node,
            "NODE_FACTS": self._facts(shape, labels),
            "BARE": "yes" if bare else "",
            "FOLDER": node_config.FOLDER,
            "RELEASES": " ".join(accepted_by(cluster.release)),
            "PACKAGES": " ".join(settings.rented.packages),
            "NEEDS": " ".join(self._needs(cluster)),
            "CONTAINER": settings.container,
            "CONTAINER_IS_NAMED": "yes" if "container" in settings.model_fields_set else "",
            "MUNGE_KEY": base64.b64encode(key).decode(),
            "MUNGE_SOCKET": node_config.MUNGE_SOCKET,
            "SLURM_USER": node_config.SLURM_USER,
            "SLURM_UID": str(cluster.slurm_user[1]),
            "GPUS": str(shape.gpus),
            "GPU_TYPE": labels.gres_type or "",
            "GPU_DEVICES": "/dev/dri/renderD*" if is_amd else "/dev/nvidia[0-9]*",
            "GPU_FLAGS": "amd_gpu_env" if is_amd else "nvidia_gpu_env",
            "OPEN_FOLDERS": "\n".join(filter(None, open_folders)),
            "USERS": users,
            "SLURM_CONF_TEXT": node_config.slurm_conf(cluster, controllers, settings, pool),
            "CGROUP_CONF_TEXT": node_config.cgroup_conf(cluster),
            "PROLOG_TEXT": _text_of("prolog.sh"),
            "REST_TEXT": _text_of("rest.sh") if self._rests else "",
            "REST_WORDS": f"{_seconds_between_looks(cluster)} {RESTING}",
            "ISOLATION_TEXT": prolog_script(networks) if networks else "",
            "PROLOGS": "".join(f"{prolog}\n" for prolog in prologs),
        }
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return "\n".join(["#!/bin/sh", *lines, _text_of("join.sh")])

    def _look_again(self) -> _Home:
        """Read the cluster afresh or, if it does not answer, return what was read last."""
        try:
            cluster, nodes = read_cluster_config(self._commands), list_nodes(self._commands)
            gpu_names = GpuNames.of(nodes.values(), self._settings)
            self._last_home = _Home(cluster, gpu_names, user_table(self._user_names()))
        except SlurmError:
            if self._last_home is None:
                raise
        return self._last_home

    def _user_names(self) -> list[str]:
        """Return the users whose jobs may come to a node, the likeliest first."""
        names = [self._settings.user] if self._settings.user else []
        names += self._commands.run("squeue", "--all", "--noheader", "--format=%u").split()
        with suppress(SlurmError):  # Slurm runs jobs while its database is away.
            members = read_accounts(self._commands).members.values()
            names += sorted(user for users in members for user in users)
        return names

    def _facts(self, shape: Shape, labels: NodeLabels) -> str:
        """Return the node's line of slurm.conf, which it brings along as it registers."""
        names = (self._settings.burst_partition, self._scope.node_feature, *labels.features)
        gres = ":".join(filter(None, ("gpu", labels.gres_type, str(shape.gpus))))
        facts = [
            f"CPUs={whole_cpus(shape)}",
            f"RealMemory={int(shape.memory * USABLE_MEMORY) // MIB}",
            f"Feature={','.join(dict.fromkeys(names))}",
            *([f"Gres={gres}"] if shape.gpus else []),
            f"State=DRAIN Reason={JOINING}",
        ]
        return " ".join(facts)

    def _needs(self, cluster: ClusterConfig) -> list[str]:
        """Return each program or file that the node needs, with its package after a `=`."""
        needs = [f"{path}={name}" for path, name in _MODULE_SYSTEMS.items() if Path(path).is_dir()]
        needs += ["munged=munge"] if self._settings.munge_key else []
        needs += ["nft=nftables"] if self._settings.isolated_networks else []
        return needs + (["pmix_info=libpmix-dev"] if "pmix" in cluster.get("MpiDefault") else [])


def _seconds_between_looks(cluster: ClusterConfig) -> int:
    """Return how often a node looks at itself, so as to shut well before a requeued job starts."""
    stated = re.search(r"cred_expire=(\d+)", cluster.get("AuthInfo"))
    return max((int(stated[1]) if stated else _REQUEUE_DELAY_S) // 4, 1)


def _text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
