"""The local engine runs attempts as processes on this machine, which outlive the server."""

import os
import shutil
import sys
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import psutil

from burstlane.engines.engine import Order, Run
from burstlane.engines.local_devices import declared_devices
from burstlane.engines.machine import GpuKind, cpu_count, detect_gpus
from burstlane.model.config.config import Config
from burstlane.model.config.pools import LocalPool
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer, OwnedNode, Shape
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.model.wire.nodes import StopReason
from burstlane.supervisor.host import Host, member_name
from burstlane.system.detached import python_module, reap_children


def node_folder(home: Path, pool: str, node: str) -> Path:
    """Return the node's folder, which has a folder for each member on the node."""
    return home / "nodes" / pool / node


def node_cache(home: Path, pool: str, node: str) -> Path:
    """Return the folder for what the node builds once and keeps between attempts."""
    return home / "caches" / pool / node


class LocalEngine:
    """This engine treats the machine as one or more nodes. `Engine` describes its methods."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._name, self._config, self._pool = pool, config, config.pools[pool]
        self._home, self._root = home, home / "nodes" / pool
        self._hosts: dict[str, Host] = {}

    @cached_property
    def _nodes(self) -> tuple[OwnedNode, ...]:
        """Return one node for each kind of GPU, or as many nodes as the pool declares."""
        if not isinstance(
            pool := self._pool, LocalPool
        ):  # It is the engine of a sandbox pool alone.
            return ()
        groups = self._gpu_groups(pool)
        total = sum(len(devices) for _, devices in groups)
        nodes = []
        for index, (kind, devices) in enumerate(groups):
            # Kinds of GPU share the machine. Declared nodes each have what the pool says.
            share = len(devices) / total if pool.gpus is None and total else 1
            shape = Shape(
                len(devices),
                kind.model,
                pool.gpu_memory or kind.memory,
                int((pool.cpus or cpu_count()) * 1000 * share),
                int((pool.memory or psutil.virtual_memory().total) * share),
                pool.disk or shutil.disk_usage(self._home).free,
            )
            name = f"{self._name}-{index}" if len(groups) > 1 else self._name
            nodes.append(OwnedNode(name, shape, devices))
        return tuple(nodes)

    def survey(self, runs: Collection[Run]) -> Survey:
        reap_children()
        states = {
            run.key: tuple(_state_of(*member) for member in self._members(run)) for run in runs
        }
        own = {node.id for node in self._nodes}
        # A rented node is a folder, which is not removed from under a member.
        empty = (node for node, host in self._present().items() if host.is_empty)
        rented = {node: RentedNode(True, 0) for node in empty if node not in own}
        return Survey(self._nodes, states, rented)

    def start(self, order: Order) -> None:
        places = self._members(order.run)
        first_host, first_name = places[0]
        meeting = first_host.meeting(first_name, "127.0.0.1")
        env = _environment() | order.members[0]["store_env"] | dict(order.secrets)
        members = order.members
        if self._pool.isolates_attempts:
            from burstlane.engines import bubblewrap

            env = bubblewrap.environment(env, order)
            members = [
                bubblewrap.enclosed(self._config, self._home, order, spec, host.member(name).path)
                for spec, (host, name) in zip(members, places, strict=True)
            ]
        launch = python_module(["burstlane.supervisor", "attempt"], env)
        for spec, (host, name) in zip(members, places, strict=True):
            host.start(name, spec, meeting, launch)

    def withdraw(self, run: Run) -> bool:
        """Return True only for an unknown run. There is no queue, so any other has begun."""
        return not any(host.member(name).spawned for host, name in self._members(run))

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        for host, name in self._members(run):
            host.stop(name, reason, grace_s)

    def join(self, node: str, offer: Offer) -> str:
        """Return no script, since a sandbox node is this machine already."""
        return ""

    def remove(self, node: str) -> None:
        shutil.rmtree(node_folder(self._home, self._name, node), ignore_errors=True)
        shutil.rmtree(node_cache(self._home, self._name, node), ignore_errors=True)

    def tidy(self, runs: Collection[Run]) -> None:
        live = {name for run in runs for _, name in self._members(run)}
        for host in self._present().values():
            host.tidy(live)

    def release_held(self) -> Sequence[str]:
        return ()

    def close(self) -> None:
        """It holds nothing open."""

    def _present(self) -> dict[str, Host]:
        """Return the nodes that have a folder. Each keeps its Host, which remembers its strays."""
        folders = self._root.iterdir() if self._root.exists() else ()
        self._hosts = {
            folder.name: self._hosts.get(folder.name) or Host(folder) for folder in folders
        }
        return self._hosts

    def _members(self, run: Run) -> list[tuple[Host, str]]:
        """Return the host and the name of each of the run's members, by rank."""
        return [
            (Host(self._root / node), member_name(run.key, rank))
            for rank, node in enumerate(run.nodes)
        ]

    def _gpu_groups(self, pool: LocalPool) -> list[tuple[GpuKind, tuple[int, ...]]]:
        """Return each node's kind of GPU and device numbers, as declared or else as detected."""
        none = GpuKind(None, 0)
        declared = declared_devices(self._config)
        if pool.gpus is not None:
            each, needed = pool.gpus.number, pool.gpus.number * pool.nodes
            devices = declared[self._name]
            if len(set(devices)) != needed or len(devices) != needed:
                raise InputError(f"Pool {self._name!r}: list {needed} different `devices`.")
            kind = GpuKind(pool.gpus.model, pool.gpus.memory)
            return [
                (kind, devices[index * each : (index + 1) * each]) for index in range(pool.nodes)
            ]
        detected = detect_gpus()
        left = set().union(*detected.values()).difference(*declared.values())
        allowed = declared.get(self._name, left)
        groups = [
            (kind, mine)
            for kind, found in detected.items()
            if (mine := tuple(device for device in found if device in allowed))
        ]
        if not groups:
            return [(none, ())] * pool.nodes
        local = self._config.pools_of(LocalPool)
        others = [other for name, other in local.items() if name != self._name]
        shared = pool.devices is None and any(other.gpus is None for other in others)
        if shared or pool.nodes > 1:
            raise InputError(f"Pool {self._name!r} shares this machine's GPUs. Declare its `gpus`.")
        return groups


def _state_of(host: Host, name: str) -> MemberState:
    if (reports := host.last_reports(name)) is None:
        return MemberState("running", host.path.name)
    return MemberState("ended", host.path.name, reports=tuple(reports))


def _environment() -> dict[str, str]:
    """Return the server's variables, without burstlane's own, for a supervisor."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("BURSTLANE_")}
    # Our own Python comes last, so that `python` works even where the system has only `python3`.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi numbers them in this order.
    return env
