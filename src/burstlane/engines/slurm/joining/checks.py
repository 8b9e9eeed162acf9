"""These checks say, before a machine is rented, whether it would join Slurm and run jobs."""

import ipaddress
import re
from collections.abc import Iterator

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.joining import munge_key
from burstlane.engines.slurm.joining.cluster import ClusterConfig, SlurmController, address_of
from burstlane.engines.slurm.joining.node_config import TASK_HOOKS, own_value
from burstlane.engines.slurm.joining.releases import accepted_by, package_files, release_on_node
from burstlane.model.api.doctor import CheckView, Level, finding
from burstlane.model.config.bridge import SLURMCTLD_PORT, Target, parse_target
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer

_NODE_HOOKS = ("Prolog", "Epilog", "HealthCheckProgram")
# Before this release, dynamic nodes can't pass the controller's messages on to each other.
_FIRST_WITH_FAN_OUT = "23.11"
_RESTART = "Then restart slurmctld."


class JoinChecks:
    """This class checks one offer against the cluster as it is now."""

    def __init__(
        self,
        commands: SlurmCommands,
        cluster: ClusterConfig,
        config: Config,
        settings: SlurmSettings,
        offer: Offer,
    ) -> None:
        self._commands, self._cluster, self._settings = commands, cluster, settings
        self._bridge, self._offer = config.bridge, offer
        self._pool = config.burst_pool(offer.pool)

    def run(self) -> Iterator[CheckView]:
        yield from self._slurm_conf()
        yield from self._hooks()
        if self._settings.munge_key or self._pool.is_real_cloud:
            yield self._key()
        if isinstance(self._pool, CloudPool):
            yield from self._packages()
            yield self._release(self._pool)
            yield from self._controllers()
            yield from self._container_runtime()

    def _found(self, check: str, level: Level, detail: str, fix: str = "") -> CheckView:
        return finding(check, self._offer.pool, level, detail, fix)

    @property
    def _has_stock_image(self) -> bool:
        """Return whether the machine has nothing but what the cloud and burstlane put there."""
        pool, gpu_model = self._pool, self._offer.shape.gpu_model
        is_stock = isinstance(pool, CloudPool) and pool.stock_ubuntu(gpu_model) is not None
        return is_stock and not self._bridge.setup

    def _slurm_conf(self) -> Iterator[CheckView]:
        """Check that the controller would take a new node, into the burst partition alone."""
        problems = [*self._partition_problems(), *self._setting_problems()]
        for detail, fix in problems:
            yield self._found("slurm-conf", "failure", detail, f"{fix} {_RESTART}")
        if not problems:
            detail = f"Slurm takes new nodes into partition {self._settings.burst_partition}."
            yield self._found("slurm-conf", "ok", detail)

    def _partition_problems(self) -> Iterator[tuple[str, str]]:
        burst = self._settings.burst_partition
        listing = self._commands.run("scontrol", "--all", "--oneliner", "show", "partitions")
        partitions = dict(re.findall(r"(?m)^PartitionName=(\S+)(.*)", listing))
        if burst not in partitions:
            yield (
                f"Slurm has no partition {burst!r} for rented nodes.",
                f"Add `NodeSet={burst} Feature={burst}` and `PartitionName={burst} Nodes={burst} "
                "State=DRAIN Hidden=YES MaxTime=INFINITE` to slurm.conf.",
            )
        for name, values in partitions.items():
            if name != burst and re.search(r" Node(Set)?s=ALL\b", values):
                detail = f"Anybody could use a rented node through partition {name!r}."
                yield detail, "In slurm.conf, list its nodes in place of Nodes=ALL."

    def _setting_problems(self) -> Iterator[tuple[str, str]]:
        cluster = self._cluster
        listing = self._commands.run("sinfo", "--all", "--Node", "--noheader", "--format=%N")
        nodes, most = len(set(listing.split())), int(cluster.get("MaxNodeCount") or 0)
        if cluster.get("SelectType") != "select/cons_tres":
            yield "Slurm takes new nodes only with cons_tres.", "Set SelectType=select/cons_tres."
        if most <= nodes:
            detail = f"Slurm has {nodes} nodes, and MaxNodeCount leaves room for no more."
            yield detail, "Raise it in slurm.conf by the most that you will rent at once."
        if cluster.release < _FIRST_WITH_FAN_OUT and int(cluster.get("TreeWidth") or 0) < most:
            detail = f"In Slurm {cluster.release}, new nodes can't pass messages on."
            yield detail, "Set TreeWidth=65533 in slurm.conf."
        if self._offer.shape.gpus and "gpu" not in cluster.items_of("GresTypes"):
            yield "Slurm does not count GPUs.", "Add gpu to GresTypes in slurm.conf."

    def _hooks(self) -> Iterator[CheckView]:
        """Name the scripts that run around each job at home, and would not on a rented node."""
        left_out = [
            f"{key} {path}"
            for key in (*_NODE_HOOKS, *TASK_HOOKS)
            if (path := self._cluster.get(key) or self._cluster.get(f"{key}[0]"))
            and not own_value(self._settings, key)
            and not (key in TASK_HOOKS and self._pool.sees(path))
        ]
        if left_out:
            detail = f"Rented nodes do not run the cluster's {', '.join(left_out)}."
            fix = "If jobs need one, name a script that the nodes see in `slurm.rented.conf`."
            yield self._found("slurm-hooks", "warning", detail, fix)

    def _key(self) -> CheckView:
        """Check that the node will have the secret with which the cluster's daemons sign."""
        path, auth = self._settings.munge_key, self._cluster.get("AuthType")
        fix = "Name a copy of /etc/munge/munge.key that the server can read in `slurm.munge_key`."
        if self._cluster.get("TLSType") not in ("", "tls/none"):
            detail = "The cluster uses Slurm's TLS, and burstlane gives nodes no certificate."
            return self._found("slurm-key", "failure", detail, "Use direct nodes: remove `joins`.")
        if auth != "auth/munge":
            path, fix = None, "Put its key in your `image`, as /etc/slurm/slurm.key."
        if path is None and self._has_stock_image:
            return self._found("slurm-key", "failure", f"Nodes would have no key for {auth}.", fix)
        if path is None:
            detail = f"burstlane sends no key for {auth}, so the image or `bridge.setup` has to."
            return self._found("slurm-key", "warning", detail, fix)
        try:
            in_use = munge_key.is_in_use(munge_key.read_key(path), self._settings.munge_socket)
        except InputError as error:
            return self._found("slurm-key", "failure", str(error), fix)
        if in_use is None:
            detail = f"{path} could not be compared with the cluster's MUNGE key."
            return self._found("slurm-key", "warning", detail, "Check that munged runs here.")
        if not in_use:
            return self._found(
                "slurm-key", "failure", f"{path} is not the cluster's MUNGE key.", fix
            )
        return self._found("slurm-key", "ok", f"{path} is the cluster's MUNGE key.")

    def _packages(self) -> Iterator[CheckView]:
        """Check that the node will find each package that is named by its path."""
        for path in (name for name in self._settings.rented.packages if name.startswith("/")):
            if not self._pool.sees(path):
                detail, fix = f"Nodes can't see {path}.", "Put it in a folder of the pool's `nfs`."
                yield self._found("slurm-packages", "failure", detail, fix)
            elif not package_files([path]):
                detail, fix = f"No file matches {path}.", "Correct `slurm.rented.packages`."
                yield self._found("slurm-packages", "failure", detail, fix)

    def _release(self, pool: CloudPool) -> CheckView:
        controller, shape = self._cluster.release, self._offer.shape
        accepted = accepted_by(controller)
        release = release_on_node(pool, shape.gpu_model, self._settings.rented)
        rule = f"Slurm {controller} accepts only slurmd {', '.join(accepted)}"
        if release is None:
            detail = f"{rule}, and the release in the pool's image is not known."
            return self._found("slurm-release", "failure", detail, "Set `slurm.rented.release`.")
        if release not in accepted:
            fix = (
                "Name your own slurmd packages in `slurm.rented.packages`. "
                "If the image or `bridge.setup` has another release, set `slurm.rented.release`."
            )
            detail = f"{rule}, and a {self._offer.type} would have {release}."
            return self._found("slurm-release", "failure", detail, fix)
        detail = f"Nodes get slurmd {release}, which Slurm {controller} accepts."
        return self._found("slurm-release", "ok", detail)

    def _controllers(self) -> Iterator[CheckView]:
        """Check that nodes would find each controller, and be let through to it."""
        for index, controller in enumerate(self._cluster.controllers(self._settings.controller)):
            name, address, port = controller
            # A node can do without a backup, until the primary fails.
            level: Level = "warning" if index else "failure"
            key = "`bridge.engine`" if index else "`slurm.controller`"
            if address is None or address.startswith("127."):
                detail = f"Controller {name} has no address that a node could use."
                fix = "Give its address in slurm.conf, as SlurmctldHost=NAME(ADDRESS)."
                fix = fix if index else "Set `slurm.controller` to its address at home."
                yield self._found("slurm-controller", level, detail, fix)
            elif not self._is_let_through(controller):
                detail = f"The bridge does not let nodes through to controller {name}."
                yield self._found(
                    "slurm-controller", level, detail, f"Put {address}:{port} in {key}."
                )
            else:
                yield self._found(
                    "slurm-controller", "ok", f"Nodes find {name} at {address}:{port}."
                )

    def _is_let_through(self, controller: SlurmController) -> bool:
        bridge = self._bridge
        if not (bridge.endpoint or bridge.home):
            return True
        targets = [*map(parse_target, (*bridge.engine, *bridge.allow))]
        if self._settings.controller:
            host, ports, _ = parse_target(self._settings.controller)
            targets.append(Target(host, ports or (SLURMCTLD_PORT, SLURMCTLD_PORT)))
        return any(_covers(target, controller) for target in targets)

    def _container_runtime(self) -> Iterator[CheckView]:
        """Check for Pyxis, which no distribution has. A node installs Apptainer by itself."""
        named = " ".join(self._settings.rented.packages)
        lacking = [name for name in ("pyxis", "enroot") if name not in named]
        if self._settings.container == "pyxis" and self._has_stock_image and lacking:
            detail = f"`slurm.container` is pyxis, and nodes would lack {' and '.join(lacking)}."
            fix = "Name their packages in `slurm.rented.packages`."
            yield self._found("slurm-container", "failure", detail, fix)


def _covers(target: Target, controller: SlurmController) -> bool:
    network = address_of(target.host) if target.is_named else target.host
    first, last = target.ports or (1, 65535)
    return (
        network is not None
        and target.protocol == "tcp"
        and first <= controller.port <= last
        and ipaddress.IPv4Address(controller.address) in ipaddress.IPv4Network(network)
    )
